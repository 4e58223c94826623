"""Runs checks in a child process, so that a hung or crashed kernel costs only its own check."""

import json
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

Kernel = Literal["mosaic", "triton"]

Row = dict[str, Any]
"""One result: a `name` and its figures. A `fault` fails the run; `skipped` says why it was."""


class Setup(NamedTuple):
    toy: bool
    kernels: tuple[Kernel, ...]


@dataclass(frozen=True)
class Check:
    name: str
    rows: Callable[[Setup], Iterator[Row]]
    seconds: float
    """How long it may take before it counts as hung."""
    is_vital: bool = False
    """Whether its failure ends the run."""
    is_extra: bool = False
    """Whether it runs only if asked for, so that the usual run stays under 8 minutes."""


def run_checks(checks: Sequence[Check], setup: Setup, path: Path, seconds: float) -> bool:
    """Whether all passed within `seconds`. The report at `path` is rewritten after every row."""
    deadline = time.monotonic() + seconds
    entries: dict[str, Any] = {check.name: {"status": "not run", "rows": []} for check in checks}
    report = {"passed": False, "toy": setup.toy, "checks": entries}
    with closing(_Worker()) as worker:
        for check in checks:
            entry, start = entries[check.name], time.monotonic()
            if start >= deadline:
                print(f"Out of time before {check.name}", flush=True)
                break
            entry["status"] = "running"
            _save(report, path)
            for row in worker.run(check, setup, min(check.seconds, deadline - start)):
                entry["rows"].append(row)
                _save(report, path)
                print(_describe(check, row), flush=True)
            failed = not entry["rows"] or any("fault" in row for row in entry["rows"])
            entry["status"] = "failed" if failed else "passed"
            entry["seconds"] = round(time.monotonic() - start, 1)
            if failed:
                worker.close()  # A CUDA error spoils its process for good.
                if check.is_vital:
                    break
    report["passed"] = passed = all(entry["status"] == "passed" for entry in entries.values())
    _save(report, path)
    return passed


def fault_of(error: Exception) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


class _Worker:
    """A child that is started when needed, and kept while all goes well."""

    def __init__(self) -> None:
        self._child: multiprocessing.context.SpawnProcess | None = None

    def run(self, check: Check, setup: Setup, seconds: float) -> Iterator[Row]:
        deadline = time.monotonic() + seconds
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            self._child = context.Process(target=_serve, args=(far_end,), daemon=True)
            self._child.start()
            far_end.close()
        try:
            self._pipe.send((check.rows, setup))
            while self._pipe.poll(max(deadline - time.monotonic(), 0)):
                if (row := self._pipe.recv()) is None:
                    return
                yield row
            fault = f"not done after {seconds:.0f} s"
        except (EOFError, ConnectionError):
            self._child.join(5)
            fault = f"the process died with exit code {self._child.exitcode}"
        yield {"name": "the rest", "fault": fault}

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.join(5)
            self._pipe.close()
            self._child = None


def _serve(pipe: Connection) -> None:
    while True:
        rows, setup = pipe.recv()
        try:
            for row in rows(setup):
                pipe.send(row)
        except Exception as error:
            pipe.send({"name": "the rest", "fault": fault_of(error)})
        pipe.send(None)


def _save(report: dict[str, Any], path: Path) -> None:
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(json.dumps(report, indent=2) + "\n")
    draft.replace(path)


def _describe(check: Check, row: Row) -> str:
    verdict = "FAIL" if "fault" in row else "skip" if "skipped" in row else "ok"
    figures = ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in row.items()
        if key != "name"
    )
    return f"{verdict:4} {check.name}: {row['name']}: {figures}"
