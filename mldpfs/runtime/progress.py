"""Progress bars, shown on stderr if it is a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def track_progress(enabled: bool, title: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    """Show a progress bar if `enabled`, and yield a thread-safe function that advances it by an amount."""
    if not (enabled and sys.stderr.isatty()):
        yield lambda amount: None
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(desc=title, total=total, unit=unit, unit_scale=True, leave=False) as bar:

        def advance(amount: int) -> None:
            with lock:
                bar.update(amount)

        yield advance
