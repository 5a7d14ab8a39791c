"""A progress bar on stderr that appears only once a loop has proved slow."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

T = TypeVar("T")
PATIENCE_SECONDS = 2.0


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    from tqdm import tqdm

    return cast(Iterable[T], tqdm(items, desc=label, total=total, delay=PATIENCE_SECONDS, leave=False))


@contextmanager
def waiting(label: str) -> Iterator[None]:
    """The time so far, for work that does not say how far it has come."""
    from tqdm import tqdm

    done = threading.Event()

    def tick() -> None:
        with tqdm(desc=label, bar_format="{desc}: {elapsed}", delay=PATIENCE_SECONDS, leave=False) as bar:
            while not done.wait(0.5):
                bar.update()

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
