"""A progress bar on stderr that appears only once a loop has proved slow."""

from collections.abc import Iterable
from typing import TypeVar, cast

T = TypeVar("T")
PATIENCE_SECONDS = 2.0


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    from tqdm import tqdm

    return cast(Iterable[T], tqdm(items, desc=label, total=total, delay=PATIENCE_SECONDS, leave=False))
