"""Tries kernels in a child process, so that an abort, a hang or a wild address costs only that."""

import json
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import jax

from jaxserve.compilation.fingerprint import SOURCE, fingerprint
from jaxserve.compilation.folder import cache_dir, write_entry
from jaxserve.ops.checks.child import Errand
from jaxserve.ops.checks.faults import Kernel, Needs
from jaxserve.ops.cuda_driver import card_memory

logger = logging.getLogger(__name__)

SECONDS_EACH = 180
_CHILD = "from jaxserve.ops.checks.child import main; main()"
_AMPLE_MEMORY = 2 * 2**30  # With less free, any failure may be for want of it.
_LACK_OF_MEANS = re.compile(
    r"RESOURCE_EXHAUSTED|out.of.memory|MemoryError|bad_alloc|(cannot|to) allocate|ALLOC_FAILED"
    r"|STATUS_NOT_INITIALIZED|No space left|quota exceeded|pthread_create|LAUNCH_TIMEOUT"
    r"|temporarily unavailable|Too many open files",
    re.I,
)
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Verdict(NamedTuple):
    fault: str | None
    """What the kernel did, in words that follow "it". None if it is sound."""
    is_clear: bool = True
    """False if the cause may lie with the moment: a lack of memory, a timeout or a kill."""
    was_tried: bool = True


def judge(device: jax.Device, kernels: Sequence[Kernel], needs: Needs) -> dict[Kernel, Verdict]:
    """A clear verdict is remembered, for this source, these libraries, this card and its driver."""
    folder = cache_dir() / "verdicts"
    files = {k: folder / f"{k}-{fingerprint(device, SOURCE, needs)}.json" for k in kernels}
    verdicts: dict[Kernel, Verdict] = {}
    for kernel, file in files.items():
        with suppress(OSError, ValueError):
            fault = json.loads(file.read_bytes())
            verdicts[kernel] = Verdict(fault and f"{fault} (to try it again, delete {file})")
    while untried := [kernel for kernel in kernels if kernel not in verdicts]:
        logger.info("Checking these kernels on the card: %s", ", ".join(untried))
        for kernel, verdict in zip(untried, _ask_child(device, untried, needs), strict=False):
            verdicts[kernel] = verdict
            if verdict.is_clear:
                with suppress(OSError):  # The next start then checks again.
                    write_entry(files[kernel], json.dumps(verdict.fault).encode())
    return verdicts


def _ask_child(device: jax.Device, kernels: list[Kernel], needs: Needs) -> list[Verdict]:
    """Verdicts on the first few of `kernels`: the child stops at the first that fails."""
    memory = card_memory(device.local_hardware_id)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        card = device.local_hardware_id, device.device_kind
        status, log = _run(Errand(kernels, needs, *card, SECONDS_EACH, report))
        if not report.exists():
            fault = f"could not be checked, since the process for that {_ending(status, log)}"
            return len(kernels) * [Verdict(fault, is_clear=False, was_tried=False)]
        faults = [json.loads(line) for line in report.read_text().splitlines()]

    sound = [Verdict(None) for fault in faults if fault is None]
    if len(sound) == len(kernels):
        return sound
    has_said_why = len(faults) > len(sound)
    fault = faults[-1] if has_said_why else _ending(status, log)
    readings = memory, card_memory(device.local_hardware_id)  # A trainer may have grown meanwhile.
    is_full = any(reading and reading.free < _AMPLE_MEMORY for reading in readings)
    is_cramped = is_full or _LACK_OF_MEANS.search(fault + log)
    return [*sound, Verdict(fault, (has_said_why or -status in _CRASHES) and not is_cramped)]


def _run(errand: Errand) -> tuple[int, str]:
    """The child's exit status, and what it printed."""
    environment = {name: value for name, value in os.environ.items() if "MEM_FRACTION" not in name}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD],
            input=pickle.dumps(errand),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            timeout=(len(errand.kernels) + 2) * errand.seconds_each,  # If its own alarm fails.
        )
    except subprocess.TimeoutExpired:
        return -signal.SIGALRM, ""
    except OSError as error:
        return 1, str(error)
    return child.returncode, child.stdout.decode(errors="replace")


def _ending(status: int, log: str) -> str:
    if status == -signal.SIGALRM:
        return f"was not done after {SECONDS_EACH} s"
    cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
    return f"ended with {cause}: {' '.join(log.split())[-500:] or 'nothing was printed'}"
