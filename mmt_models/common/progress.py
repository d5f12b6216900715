"""Progress bars, which show at a terminal only."""

from typing import Any

from tqdm import tqdm


def progress_bar(*iterable: Any, hidden: bool = False, **options: Any) -> tqdm:
    return tqdm(*iterable, disable=hidden or None, **options)
