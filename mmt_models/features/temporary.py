"""The features of the pictures that a translation is given: from stores, or made from files."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from PIL import Image

from mmt_models.common.errors import UserError, explain_missing_extra
from mmt_models.common.files import first_few
from mmt_models.data.batches import Stores, check_listed
from mmt_models.data.store import FeatureStore
from mmt_models.engine.run import Run
from mmt_models.features.pictures import Loadable

if TYPE_CHECKING:
    from mmt_models.features.extractors import Extractor

Picture = str | Loadable  # a name in the stores, or the picture itself; "" is none


def _identity(picture: Picture) -> object:
    """An image in memory cannot be hashed, and a file is not the name that it is spelt like."""
    return id(picture) if isinstance(picture, Image.Image) else picture


class PictureSupply:
    def __init__(self, run: Run, features: Sequence[Path], device: torch.device) -> None:
        self.run, self.device = run, device
        if features:
            self.stores = run.open_stores(features)

    @cached_property
    def stores(self) -> Stores:
        """Those of training, which need to exist only once a picture is named."""
        return self.run.open_stores([])

    @cached_property
    def extractors(self) -> dict[str, "Extractor"]:
        with explain_missing_extra():
            from mmt_models.features.extractors import Method, make_extractor

            methods = {kind: Method.of(spec) for kind, spec in self.run.specs.items()}
            extractors = {kind: make_extractor(m, self.device) for kind, m in methods.items()}
        for kind, spec in self.run.specs.items():
            if extractors[kind].spec != spec:
                raise UserError(
                    f"The {kind} features would now be made as {extractors[kind].spec.origin}, but "
                    f"{self.run.folder} was trained on {spec.origin}. Give --features."
                )
        return extractors

    @contextmanager
    def provide(
        self, pictures: Sequence[Picture], allow_missing: bool
    ) -> Iterator[tuple[Stores, list[str]]]:
        """Stores that hold the pictures, and each one's name in them."""
        if not self.run.translates_with_pictures:
            yield {}, [""] * len(pictures)
            return
        named = list(dict.fromkeys(p for p in pictures if p and isinstance(p, str)))
        files = {_identity(p): p for p in pictures if not isinstance(p, str)}
        if named:
            check_listed("the input", named, self.stores, allow_missing)
        if named and not files:
            yield self.stores, list(map(str, pictures))
            return
        # Files of one name may lie in different folders, so each picture gets a number.
        numbers = {name: str(number) for number, name in enumerate([*named, *files])}
        with tempfile.TemporaryDirectory() as folder:
            stores = {k: FeatureStore(Path(folder, k), spec) for k, spec in self.run.specs.items()}
            for kind, store in stores.items():
                if files:
                    self._extract(store, {numbers[name]: file for name, file in files.items()})
                if known := [name for name in named if name in self.stores[kind]]:
                    found = self.stores[kind].lookup(known)._asdict()
                    parts = {part: found[part].numpy() for part in self.stores[kind].parts}
                    store.add([numbers[name] for name in known], **parts)
                unread = [str(file) for name, file in files.items() if numbers[name] not in store]
                if unread and not allow_missing:
                    raise UserError(
                        f"Pictures that cannot be read ({len(unread):,}): {first_few(unread)}. "
                        "Replace them, or pass --allow-missing-pictures to go on without them."
                    )
            yield stores, [numbers.get(_identity(picture), "") for picture in pictures]

    def _extract(self, store: FeatureStore, files: dict[str, Loadable]) -> None:
        extractor = self.extractors[store.spec.kind]
        from mmt_models.features.extract import fill

        fill(store, extractor, files, self.device)
