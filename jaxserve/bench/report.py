"""A result as a table for people, and as a file."""

import json
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from jaxserve.bench.summary import LATENCIES, Result
from jaxserve.bench.workload import BenchError
from jaxserve.utils.checks import require_local

_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Goodput (req/s)",
    "output_throughput": "Output throughput (tok/s)",
    "total_token_throughput": "Total throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "prefix_cache_hit_rate": "Prefix cache hit rate (%)",
    "spec_decode_acceptance_rate": "Draft acceptance (%)",
    "spec_decode_acceptance_length": "Tokens for each draft step",
}


def print_result(result: Result) -> None:
    totals = Table(Column(), Column(justify="right"), show_header=False, box=None)
    for key, label in _TOTALS.items():
        if (value := result.get(key)) is not None:
            totals.add_row(label, f"{value:.2f}" if isinstance(value, float) else str(value))
        elif key == "prefix_cache_hit_rate":
            totals.add_row(label, "unknown")
    names = [name for name in LATENCIES if f"mean_{name}_ms" in result]
    if not (names and result["completed"]):
        Console().print(totals)
        return
    labels = [key.split("_")[0] for key in result if key.endswith(f"_{names[0]}_ms")]
    labels = [label for label in labels if label not in ("median", "std")]
    latencies = Table("ms", *(Column(label, justify="right") for label in labels), box=None)
    for name in names:
        figures = (f"{result[f'{label}_{name}_ms']:.2f}" for label in labels)
        latencies.add_row(f"{LATENCIES[name]} ({name.upper()})", *figures)
    Console().print(totals, "", latencies)


def claim_file(path: Path) -> None:
    """Fail before a run, not after it, if its result can't be saved."""
    require_local(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise BenchError(f"can't write {path}: {error.strerror}") from error


def save_result(result: Result, path: Path) -> None:
    path.write_text(json.dumps(result) + "\n")
    print(f"Saved {path}")
