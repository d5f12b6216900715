"""The stores that a model reads, one of each kind, and what happens when a picture is missing."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmt_models.common.errors import UserError
from mmt_models.common.files import StrPath, first_few
from mmt_models.data.names import check_folder
from mmt_models.data.store import Features, FeatureSpec, FeatureStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FeatureSet:
    """Without stores, it says of every sentence that it has no picture."""

    specs: Mapping[str, FeatureSpec]
    stores: Mapping[str, FeatureStore] = field(default_factory=dict)
    allow_missing: bool = False

    @classmethod
    def open(cls, paths: Iterable[StrPath], allow_missing: bool = False) -> "FeatureSet":
        stores: dict[str, FeatureStore] = {}
        for store in (FeatureStore(Path(path)) for path in paths):
            if (other := stores.setdefault(store.spec.kind, store)) is not store:
                raise UserError(
                    f"{other.folder} and {store.folder} both hold {store.spec.kind} features. Give "
                    "one store of each kind; `mmt features` adds pictures to an existing store."
                )
        return cls({kind: store.spec for kind, store in stores.items()}, stores, allow_missing)

    def __contains__(self, picture: Any) -> bool:
        return bool(picture and self.stores) and all(picture in s for s in self.stores.values())

    def lookup(self, pictures: Sequence[str]) -> dict[str, Features]:
        return {
            kind: self.stores[kind].lookup(pictures) if self.stores else Features.empty(spec)
            for kind, spec in self.specs.items()
        }

    def check_listed(self, name: str, pictures: Iterable[str]) -> None:
        listed = dict.fromkeys(filter(None, pictures))
        for store in self.stores.values():
            for picture in listed:
                check_folder(picture, store.folders(picture), store.folder)
            if not self.allow_missing and (missing := [p for p in listed if p not in store]):
                raise UserError(
                    f"{store.folder} lacks {len(missing):,} of the pictures that {name} lists: "
                    f"{first_few(missing)}. Add them with `mmt features`, or pass "
                    "--allow-missing-pictures to go on without them."
                )

    def check_coverage(self, name: str, pictures: Sequence[str]) -> int:
        """Reports how many sentences have a picture in every store, and returns that number."""
        self.check_listed(name, pictures)
        covered = sum(picture in self for picture in pictures)
        if self.stores:
            report_coverage(name, covered, sum(map(bool, pictures)), len(pictures))
        return covered


def report_coverage(name: str, covered: int, listed: int, sentences: int) -> None:
    """A warning if some name a picture and have none, so that a Python caller sees it too."""
    share = covered / max(sentences, 1)
    log.log(
        logging.WARNING if covered < listed else logging.INFO,
        f"{name}: {covered:,} of {sentences:,} sentences have a picture ({share:.0%})"
        + (f"; without one: {sentences - covered:,}" if covered < sentences else ""),
    )
