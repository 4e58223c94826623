"""Runs checks in a child process, so that a hung or crashed kernel costs only its own check."""

import hashlib
import json
import multiprocessing
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxserve.compilation.fingerprint import SOURCE
from jaxserve.config import EngineConfig
from jaxserve.runner.memory import set_allocator_share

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
    """Whether its failure ends the run. If its rows differ from the report's, all else is rerun."""
    is_extra: bool = False
    """Whether it runs only if asked for, so that the usual run stays under 9 minutes."""


def run_checks(
    checks: Sequence[Check], setup: Setup, path: Path, seconds: float, reruns: Collection[str] = ()
) -> bool:
    """Whether all passed within `seconds`. The report at `path` is rewritten after every row.

    What an earlier report there has as passed, for this code and machine, is kept, except `reruns`.
    """
    deadline = time.monotonic() + seconds
    subject = {"toy": setup.toy, "kernels": list(setup.kernels), "source": _source_digest()}
    earlier = _earlier_entries(path, subject)
    entries: dict[str, Any] = {check.name: _blank_entry() for check in checks} | earlier
    report = {"passed": False, **subject, "checks": entries}

    def has_had_its_turn(check: Check) -> bool:
        """Or one that hangs would keep the later ones from every visit."""
        return entries[check.name]["status"] in ("failed", "running") and not check.is_vital

    with closing(_Worker()) as worker:
        for check in sorted(checks, key=has_had_its_turn):
            start, previous = time.monotonic(), entries[check.name]
            if previous["status"] == "passed" and not (check.is_vital or check.name in reruns):
                print(f"kept {check.name}: it passed before", flush=True)
                continue
            entries[check.name] = entry = _blank_entry()
            if start >= deadline:
                print(f"Out of time before {check.name}: run this again to go on", flush=True)
                continue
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
            if check.is_vital and failed:
                break
            if check.is_vital and entry["rows"] != previous["rows"]:
                entries |= {name: _blank_entry() for name in earlier if name != check.name}
    report["passed"] = all(entry["status"] == "passed" for entry in entries.values())
    _save(report, path)
    return all(entries[check.name]["status"] == "passed" for check in checks)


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
    set_allocator_share(EngineConfig.gpu_memory_utilization)  # As the server does.
    while True:
        rows, setup = pipe.recv()
        try:
            for row in rows(setup):
                pipe.send(row)
        except Exception as error:
            pipe.send({"name": "the rest", "fault": fault_of(error)})
        pipe.send(None)


def _blank_entry() -> dict[str, Any]:
    return {"status": "not run", "rows": []}


def _earlier_entries(path: Path, subject: dict[str, Any]) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        report = json.loads(path.read_bytes())
        if all(report[key] == value for key, value in subject.items()):
            return report["checks"]
    return {}


def _source_digest() -> str:
    own = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(SOURCE.encode() + own).hexdigest()[:16]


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
