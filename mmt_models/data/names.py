"""A picture's name: the part that identifies it, and the folder that it claims to be in."""

import re
import unicodedata
from collections.abc import Collection

from mmt_models.common.errors import UserError

LATER_SUFFIXES = "jpe|jfif|jp2|avif|p[bgpn]m|tga"  # Stores of format 1 kept these in their keys.
PICTURE_SUFFIX = re.compile(rf"\.(jpe?g|png|webp|bmp|gif|tiff?|{LATER_SUFFIXES})$", re.IGNORECASE)


def _parts(name: str) -> list[str]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", name))
    return [" ".join(part.split()) for part in parts]


def picture_key(name: str) -> str:
    """A picture's name without its folder, its extension and MSCOCO's `#number`."""
    return PICTURE_SUFFIX.sub("", re.sub(r"#\d+$", "", _parts(name)[-1])).strip()


def picture_folder(name: str) -> str:
    return "/".join(part for part in _parts(name)[:-1] if part not in ("", ".", ".."))


def is_from(name: str, folders: Collection[str]) -> bool:
    """Whether the name's folder ends as one of these does. An unknown folder fits any."""
    claimed = f"/{picture_folder(name)}"
    known = [f"/{folder}" for folder in folders]
    fits = (claimed.endswith(folder) or folder.endswith(claimed) for folder in known)
    return claimed == "/" or not known or any(fits)


def check_folder(name: str, folders: Collection[str], owner: object) -> None:
    """Keeps `test/0.jpg` from getting the picture that came from `train/0.jpg`."""
    if not is_from(name, folders):
        raise UserError(
            f"{name} is listed, but the picture {picture_key(name)} of {owner} is from "
            f"{' and '.join(folders)}. Correct the path, or list the name alone if it is that "
            "picture."
        )
