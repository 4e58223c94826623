"""Compiles the kernels for this CPU and this jaxlib, once."""

import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
import jaxlib

from jaxserve.caching.fingerprint import cpu_features
from jaxserve.caching.folder import cache_dir

_SOURCES = Path(__file__).parent / "kernels"


class BuildError(RuntimeError):
    """The CPU kernels can't be built or loaded here. The message is one line."""


def build_library(portable: bool) -> Path:
    """The shared library, from the cache if it is there."""
    compiler = [*shlex.split(os.environ.get("CXX", "").strip() or "c++"), *_flags(portable)]
    library = cache_dir() / "kernels" / f"{_fingerprint(compiler)}.so"
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with (
                _in_turn(library.parent),
                tempfile.TemporaryDirectory(dir=library.parent) as folder,
            ):
                if not library.exists():
                    # A rename is atomic, so no other process ever sees half a file.
                    _compile(compiler, Path(folder)).replace(library)
    except OSError as error:
        raise BuildError(
            f"can't write the CPU kernels to {library.parent}: {error.strerror}; "
            "set JAXSERVE_CACHE_DIR to a writable folder"
        ) from error
    return library


@contextmanager
def _in_turn(folder: Path) -> Iterator[None]:
    """Processes that start together wait for one build. Where there are no locks, each builds."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _flags(portable: bool) -> list[str]:
    flags = ["-std=c++17", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
    if platform.machine() != "x86_64":
        return [*flags, "-mcpu=native"]
    drops_avx512 = portable and "avx512f" in cpu_features()
    return [*flags, "-march=native", *(["-mno-avx512f"] if drops_avx512 else [])]


def _fingerprint(compiler: list[str]) -> str:
    digest = hashlib.sha256(repr((compiler, jaxlib.__version__, cpu_features())).encode())
    for source in sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compile(compiler: list[str], folder: Path) -> Path:
    def compile_source(source: Path) -> Path:
        target = folder / f"{source.stem}.o"
        _run(*compiler, "-isystem", jax.ffi.include_dir(), "-c", source, "-o", target)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, sorted(_SOURCES.glob("*.cc"))))
    library = folder / "kernels.so"
    _run(*compiler, "-shared", "-pthread", *objects, "-o", library)
    return library


def _run(*command: str | Path) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(
            f"can't run the C++ compiler '{command[0]}': {error.strerror}; "
            "install g++ or clang++, or set CXX"
        ) from error
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        failure = BuildError(f"'{command[0]}' failed to build the CPU kernels: {cause}")
        failure.add_note(result.stderr)
        raise failure
