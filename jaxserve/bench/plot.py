"""Latency against load, from saved results."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from jaxserve.bench.summary import LATENCIES, Result
from jaxserve.bench.workload import BenchError
from jaxserve.utils.checks import is_number

_SHOWN = ("ttft", "tpot")
_LINES = {"median": "-", "p99": "--"}
NEEDED = ["output_throughput", *(f"{line}_{name}_ms" for line in _LINES for name in _SHOWN)]


def check_plottable(result: Result, place: str) -> None:
    if missing := [key for key in NEEDED if not is_number(result.get(key))]:
        raise BenchError(f"{place} has no {missing[0]}: is it a result of `bench serve`?")
    if result.get("completed") == 0:
        raise BenchError(f"{place} has no latencies, since every request of that run failed")


def plot_latency(results: Sequence[Result], path: Path) -> None:
    """One line for each label, through its runs in order of the load that was offered."""
    from matplotlib.figure import Figure  # It is slow to import.

    series = defaultdict(list)
    for result in sorted(results, key=_offered_load):
        series[str(result.get("label") or result.get("model_id"))].append(result)

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(_SHOWN)), _SHOWN, strict=True):
        for index, (label, runs) in enumerate(series.items()):
            loads = [run["output_throughput"] for run in runs]
            for line, style in _LINES.items():
                latencies = [run[f"{line}_{name}_ms"] for run in runs]
                legend = f"{line}, {label}".replace("$", r"\$")  # Not mathematics.
                axes.plot(loads, latencies, f"C{index % 10}o{style}", label=legend)
        axes.set(xlabel="Output tokens a second", ylabel="ms", yscale="log", title=LATENCIES[name])
        axes.grid(alpha=0.3, which="both")
    axes.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise BenchError(f"can't write {path}: {error}") from error


def _offered_load(result: Result) -> tuple[float, float]:
    return float(result.get("request_rate") or "inf"), float(result.get("max_concurrency") or "inf")
