"""A hook for MkDocs, which brings the README and the files that pages link to into the site."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"\[([^][]*)\]\((?![a-z]+:|#)([^)#\s]+)(#[^)]*)?\)")


def place_in_site(path: Path) -> str:
    name = path.relative_to(ROOT).as_posix()
    return "index.md" if name == "README.md" else name.removeprefix("docs/")


def target(page: Path, link: str) -> Path:
    """A link to a folder leads to its README, if it has one."""
    path = (page.parent / link).resolve()
    return path / "README.md" if (path / "README.md").is_file() else path


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting, seen = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")], set()
    while waiting:
        if (path := waiting.pop()) in seen or not path.is_file():
            continue
        seen.add(path)
        if place_in_site(path) not in files.src_uris:
            file = File(place_in_site(path), None, config.site_dir, config.use_directory_urls)
            file.abs_src_path, file.inclusion = str(path), InclusionLevel.INCLUDED
            files.append(file)
        if path.suffix == ".md":
            waiting += [target(path, x[2]) for x in LINK.finditer(path.read_text("utf-8"))]
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def relink(link: re.Match[str]) -> str:
        if (path := target(Path(str(page.file.abs_src_path)), link[2])).is_dir():
            return link[1]  # A site cannot show a folder.
        place = os.path.relpath(place_in_site(path), Path(page.file.src_uri).parent)
        return f"[{link[1]}]({Path(place).as_posix()}{link[3] or ''})"

    return LINK.sub(relink, markdown)
