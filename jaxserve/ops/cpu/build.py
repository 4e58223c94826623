"""Compiles the kernels for this CPU and this jaxlib, once."""

import fcntl
import hashlib
import os
import platform
import shlex
import signal
import subprocess
import tempfile
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import jax
import jaxlib

from jaxserve.compilation.fingerprint import cpu_features
from jaxserve.compilation.folder import cache_dir
from jaxserve.utils.container import usable_cores
from jaxserve.utils.progress import progress_bar

_SOURCES = Path(__file__).parent / "kernels"


class BuildError(RuntimeError):
    """The CPU kernels can't be built or loaded here. The message is one line."""


def build_library(portable: bool) -> Path:
    """The shared library, from the cache if it is there."""
    compiler = [*shlex.split(os.environ.get("CXX", "").strip() or "c++"), *_flags(portable)]
    folder, name = cache_dir() / "kernels", _fingerprint(compiler)
    try:
        if library := _find_whole(folder, name):
            return library
        folder.mkdir(parents=True, exist_ok=True)
        with _in_turn(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
            if library := _find_whole(folder, name):
                return library
            built = _compile(compiler, Path(scratch))
            # A rename is atomic, so no other process ever sees half a file.
            return built.replace(folder / _file_name(name, built))
    except OSError as error:
        raise BuildError(
            f"can't write the CPU kernels to {folder}: {error.strerror}; "
            "set JAXSERVE_CACHE_DIR to a writable folder"
        ) from error


def _find_whole(folder: Path, name: str) -> Path | None:
    """Loading a library that was cut short would end the process with no word."""
    found = folder.glob(f"{name}_*.so")
    return next((path for path in found if path.name == _file_name(name, path)), None)


def _file_name(name: str, library: Path) -> str:
    return f"{name}_{zlib.crc32(library.read_bytes()):08x}.so"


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
    sources, library = sorted(_SOURCES.glob("*.cc")), folder / "kernels.so"
    objects = [folder / f"{source.stem}.o" for source in sources]
    headers = "-isystem", jax.ffi.include_dir()
    pairs = zip(sources, objects, strict=True)
    with progress_bar("Building the CPU kernels", len(sources) + 1) as advance:
        _run_all([[*compiler, *headers, "-c", source, "-o", out] for source, out in pairs], advance)
        _run_all([[*compiler, "-shared", "-pthread", *objects, "-o", library]], advance)
    return library


def _run_all(commands: list[list[str | Path]], advance: Callable[[int], None]) -> None:
    """On a thread, where no signal can come between a compiler's start and our note of it."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            running = thread.submit(_run_until, stop, commands, advance)
            # A signal that another thread takes wouldn't wake this one, which must handle it.
            while not wait([running], timeout=0.1).done:
                pass
            running.result()
        finally:
            stop.set()


def _run_until(
    stop: threading.Event, commands: list[list[str | Path]], advance: Callable[[int], None]
) -> None:
    """One on each core. `stop` or a failure ends those that are running."""
    waiting, running = deque(commands), dict[subprocess.Popen, IO[str]]()
    with ExitStack() as logs:
        try:
            while (waiting or running) and not stop.wait(0.01):
                if waiting and len(running) < usable_cores():
                    log = logs.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
                    running[_start(waiting.popleft(), log)] = log
                for process in [process for process in running if process.poll() is not None]:
                    _check(process, running.pop(process))
                    advance(1)
        finally:
            for process in running:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # With the compiler's own children.
                process.wait()


def _start(command: list[str | Path], log: IO[str]) -> subprocess.Popen:
    try:
        return subprocess.Popen(command, stdout=log, stderr=log, process_group=0)
    except OSError as error:
        raise BuildError(
            f"can't run the C++ compiler '{command[0]}': {error.strerror}; "
            "install g++ or clang++, or set CXX"
        ) from error


def _check(process: subprocess.Popen, log: IO[str]) -> None:
    if process.returncode:
        log.seek(0)
        output, compiler = log.read(), cast(list[str], process.args)[0]
        lines = output.strip().splitlines() or [f"exit status {process.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        failure = BuildError(f"'{compiler}' failed to build the CPU kernels: {cause}")
        failure.add_note(output)
        raise failure
