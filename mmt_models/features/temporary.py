"""The features of picture files that a translation is given, in stores that last as long as it."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from mmt_models.common.errors import UserError, explain_missing_extra
from mmt_models.common.files import first_few
from mmt_models.data.feature_set import FeatureSet
from mmt_models.data.store import FeatureSpec, FeatureStore
from mmt_models.features.pictures import Loadable

Picture = str | Loadable  # a name in the stores, or the picture itself; "" is none
Fill = Callable[[FeatureStore, Mapping[str, Loadable]], None]


def load_extractor(spec: FeatureSpec, device: torch.device) -> Fill:
    """A function that adds pictures to a store in the way that `spec` records."""
    with explain_missing_extra():
        from mmt_models.features.extract import fill
        from mmt_models.features.extractors import Method, make_extractor

        extractor = make_extractor(Method.of(spec), device)
    if extractor.spec != spec:
        raise UserError(
            f"The {spec.kind} features would now be made as {extractor.spec.origin}, but the run "
            f"was trained on {spec.origin}. Give --features."
        )
    return partial(fill, extractor=extractor, device=device)


def _identity(picture: Picture) -> object:
    """An image in memory cannot be hashed, and a file is not the name that it is spelt like."""
    return id(picture) if isinstance(picture, Image.Image) else picture


@contextmanager
def with_files(
    features: FeatureSet, pictures: Sequence[Picture], extractors: Callable[[], Mapping[str, Fill]]
) -> Iterator[tuple[FeatureSet, list[str]]]:
    """Features that hold the pictures, named or given as files, and each one's name in them."""
    named = list(dict.fromkeys(p for p in pictures if p and isinstance(p, str)))
    files = {_identity(p): p for p in pictures if not isinstance(p, str)}
    features.check_listed("the input", named)
    if not files:
        yield features, list(map(str, pictures))
        return
    # Files of one name may lie in different folders, so each picture gets a number.
    numbers = {name: str(number) for number, name in enumerate([*named, *files])}
    with tempfile.TemporaryDirectory() as folder:
        stores = {k: FeatureStore(Path(folder, k), spec) for k, spec in features.specs.items()}
        for kind, store in stores.items():
            extractors()[kind](store, {numbers[name]: file for name, file in files.items()})
            if known := [name for name in named if name in features.stores[kind]]:
                found = features.stores[kind].lookup(known)._asdict()
                parts = {part: found[part].numpy() for part in features.stores[kind].parts}
                store.add([numbers[name] for name in known], **parts)
            unread = [str(file) for name, file in files.items() if numbers[name] not in store]
            if unread and not features.allow_missing:
                raise UserError(
                    f"Pictures that cannot be read ({len(unread):,}): {first_few(unread)}. "
                    "Replace them, or pass --allow-missing-pictures to go on without them."
                )
        yield replace(features, stores=stores), [numbers.get(_identity(p), "") for p in pictures]
