"""Time the attention kernels and a Llama-3.1-8B-shaped model on this machine's card."""

import sys

from benchmarks.gpu.command import TIMINGS, main

if __name__ == "__main__":
    sys.exit(main(TIMINGS, __doc__))
