"""Measures this machine's memory bandwidth and arithmetic, on all its cores."""

import ctypes
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0))
_BYTES = 2**30  # Far more than any cache holds.


class Ceilings:
    def __init__(self) -> None:
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        compiler = [os.environ.get("CXX", "c++"), "-O2", native, "-shared", "-fPIC"]
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cc"), f"{folder}/ceilings.so"
            subprocess.run([*compiler, source, "-o", library], check=True)
            self._library = ctypes.CDLL(library)
        self._library.read_memory.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t
        self._library.multiply.argtypes = (ctypes.c_size_t,)
        self._library.multiply.restype = ctypes.c_double
        self._memory = np.ones((CORES, _BYTES // CORES), np.uint8)

    def bytes_per_second(self) -> float:
        def read(core: int, streams: int) -> float:
            own = self._memory[core]
            self._library.read_memory(own.ctypes.data, own.nbytes, streams)
            return own.nbytes

        return max(_rate(read, streams) for streams in (1, 2, 4, 8) for _ in range(2))

    def flops_per_second(self) -> float:
        def multiply(core: int, rounds: int) -> float:
            return self._library.multiply(rounds)

        return max(_rate(multiply, 10**7) for _ in range(3))


def _rate(work: Callable[[int, int], float], argument: int) -> float:
    with ThreadPoolExecutor(CORES) as pool:
        start = time.perf_counter()
        return sum(pool.map(work, range(CORES), [argument] * CORES)) / (time.perf_counter() - start)
