"""Progress bars, on standard error so that they never mix with results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn


def progress_line(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(label: str, total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar."""
    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    with Progress(
        *columns,
        console=Console(stderr=True),
        disable=not shown,
        refresh_per_second=2,
        redirect_stdout=False,
    ) as progress:
        yield partial(progress.advance, progress.add_task(label, total=total))
