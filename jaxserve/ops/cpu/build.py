"""Compiles the kernels for this CPU and this jaxlib, once."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib

from jaxserve.paths import cache_dir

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
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                # A rename is atomic, so a process that races this one never sees half a file.
                _compile(compiler, Path(folder)).replace(library)
    except OSError as error:
        raise BuildError(
            f"can't write the CPU kernels to {library.parent}: {error.strerror}; "
            "set JAXSERVE_CACHE_DIR to a writable folder"
        ) from error
    return library


def _flags(portable: bool) -> list[str]:
    flags = ["-std=c++17", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
    if platform.machine() != "x86_64":
        return [*flags, "-mcpu=native"]
    return [*flags, "-march=native", *(["-mno-avx512f"] if portable else [])]


def _fingerprint(compiler: list[str]) -> str:
    digest = hashlib.sha256(repr((compiler, jaxlib.__version__, _cpu_features())).encode())
    for source in sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _cpu_features() -> str:
    """Machines may share a cache, and one's build may use instructions that another lacks."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = (line for line in lines if line.startswith(("flags", "Features")))
    return platform.machine() + next(features, platform.node())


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
