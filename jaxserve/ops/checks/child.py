"""The process in which kernels are tried. Any of them may be its last."""

import json
import pickle
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import jax

from jaxserve.ops.checks import faults
from jaxserve.ops.checks.faults import Kernel, Needs


class Errand(NamedTuple):
    kernels: list[Kernel]
    needs: Needs
    ordinal: int
    device_kind: str
    seconds_each: int
    report: Path
    """It is made once the card is reached, and gains a line of JSON for each kernel."""


def main() -> None:
    errand: Errand = pickle.load(sys.stdin.buffer)
    # With no handler, an alarm ends the process even inside the driver.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(errand.seconds_each)
    jax.config.update("jax_cuda_visible_devices", str(errand.ordinal))
    # A CUDA that fails to start leaves JAX on the CPU, where every kernel would seem faulty.
    (device,) = jax.device_put(0).block_until_ready().devices()
    if device.device_kind != errand.device_kind:
        sys.exit(f"JAX found {device.device_kind}, and not {errand.device_kind}")
    with errand.report.open("w") as report:
        for kernel in errand.kernels:
            signal.alarm(errand.seconds_each)
            fault = faults.find_fault(kernel, errand.needs)
            print(json.dumps(fault), file=report, flush=True)
            if fault:
                return  # A CUDA error spoils its process for good.
