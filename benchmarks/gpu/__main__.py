"""Time the kernels, and the engine on dummy weights, on this machine's card."""

import sys

from benchmarks.gpu.command import TIMINGS, main

if __name__ == "__main__":
    sys.exit(main(TIMINGS, __doc__))
