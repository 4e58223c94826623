#!/usr/bin/env python3
"""Check and time the GPU path on this machine's card: offline, in under 9 minutes."""

import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # It runs without being installed.

from benchmarks.gpu import (
    engine_check,
    feature_check,
    fused_check,
    invariance,
    kernel_check,
    recurrence_check,
    trainer_check,
    verify_check,
)
from benchmarks.gpu.command import MODEL, TIMINGS, main
from benchmarks.gpu.harness import Check

# In the order of their value, since a visit to a card may end before they do.
CHECKS = [
    Check("mosaic", partial(kernel_check.check, "mosaic"), seconds=150),
    MODEL,
    Check("engine", engine_check.check, seconds=180),
    Check("verify", verify_check.check, seconds=90),
    Check("fused", fused_check.check, seconds=60),
    Check("recurrence", recurrence_check.check, seconds=120),
    Check("triton", partial(kernel_check.check, "triton"), seconds=120),
    *(check for check in TIMINGS if check is not MODEL),
    Check("features", feature_check.check, seconds=240, is_extra=True),
    Check("trainer", trainer_check.check, seconds=90, is_extra=True),
    Check("invariance", invariance.measure, seconds=180, is_extra=True),
]

if __name__ == "__main__":
    sys.exit(main(CHECKS, __doc__))
