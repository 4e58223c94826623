"""Ratios from interleaved runs. A shared machine's speed drifts, and this cancels the drift."""

import statistics
from collections.abc import Callable


def compare(work: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> None:
    """Prints each side's median, and the median and range of the rounds' ratios."""
    pairs = []
    for index in range(rounds):
        order = (theirs, ours) if index % 2 else (ours, theirs)
        figures = {side: side() for side in order}
        pairs.append((figures[ours], figures[theirs]))
    first, second = map(statistics.median, zip(*pairs, strict=True))
    ratios = [a / b for a, b in pairs]
    ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {work} | {first:.4g} | {second:.4g} | {ratio} |", flush=True)


def print_header(ours: str, theirs: str) -> None:
    print(f"\n| Work | {ours} | {theirs} | Ratio |\n|---|---|---|---|", flush=True)
