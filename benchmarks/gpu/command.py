"""The command line that `scripts/gpu_check.py` and `python -m benchmarks.gpu` share."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from benchmarks.gpu import (
    attention,
    feature_timing,
    kv_timing,
    machine,
    matmul_check,
    model,
    offload_check,
)
from benchmarks.gpu.harness import Check, Kernel, Setup, run_checks
from jaxserve.compilation.folder import cache_dir

MODEL = Check("model", model.measure, seconds=360)
TIMINGS = [
    MODEL,
    Check("attention", attention.compare, seconds=120),
    Check("kv", kv_timing.compare, seconds=180, is_extra=True),
    Check("matmul", matmul_check.check, seconds=120, is_extra=True),
    Check("offload", offload_check.check, seconds=240, is_extra=True),
    Check("throughput", feature_timing.measure, seconds=900, is_extra=True),
]
_MACHINE = Check("machine", machine.describe, seconds=90, is_vital=True)
_SWEEP = Check("sweep", attention.sweep, seconds=300)
_SECONDS = 520


def main(checks: Sequence[Check], description: str | None) -> int:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--toy", action="store_true", help="run at toy size on the CPU, with interpreted kernels")
    add("--sweep", action="store_true", help="also time other tile sizes, in up to 5 more minutes")
    add("--all", action="store_true", help="also the checks of quantisation, LoRA and the like")
    add("--only", nargs="+", choices=[c.name for c in (*checks, _SWEEP)], help="checks to run")
    add("--kernels", nargs="+", choices=get_args(Kernel), help="default: all that suit the card")
    add("--fresh", action="store_true", help="also rerun the checks that the report has as passed")
    add("--report", type=Path, default=Path("gpu-report.json"), help="default: %(default)s")
    args = parser.parse_args()
    if args.report.is_dir() or not args.report.parent.is_dir():
        parser.error(f"--report must name a file in an existing folder, not {args.report}")

    usual = [check.name for check in checks if args.all or not check.is_extra]
    chosen = [check for check in checks if check.name in (args.only or usual)]
    seconds = _SECONDS + sum(check.seconds for check in chosen if check.is_extra)
    if args.sweep or _SWEEP.name in (args.only or ()):
        chosen.append(_SWEEP)
        seconds += _SWEEP.seconds
    _set_environment(args.toy)
    # Unwinding ends the child, which might otherwise hang on to the card.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    setup = Setup(args.toy, tuple(args.kernels or ()))
    reruns = [check.name for check in chosen if args.fresh or args.only]
    passed = run_checks([_MACHINE, *chosen], setup, args.report, seconds, reruns)
    print(f"{'Passed' if passed else 'FAILED'}. The report is {args.report}")
    return 0 if passed else 1


def _set_environment(toy: bool) -> None:
    """For the child. This process never touches the card."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir() / "xla"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if toy:
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ.setdefault("PJRT_NPROC", "8")  # With too few, Mosaic's interpreter deadlocks.
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compiling is nearly all of its time.
