"""Settings of the whole process, which a command may make and a library may not."""

import os
import resource
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress

import jax

from jaxserve.compilation.folder import cache_dir
from jaxserve.config import EngineConfig
from jaxserve.runner.memory import set_allocator_share
from jaxserve.utils.logs import set_up_logging

_LAST_SECONDS = 3
_MOST_FILES = 2**16


class _Exit(SystemExit):
    """Unlike its base, it can be referred to weakly."""


def exit_on_signals() -> None:
    """Ctrl-C, SIGTERM and SIGHUP unwind the stack, so that the engine closes, and print nothing."""

    def watched_exit(number: int) -> _Exit:
        ending = _Exit(128 + number)
        threading.Thread(
            target=_see_through, args=(number, weakref.ref(ending)), daemon=True
        ).start()
        return ending

    def leave(number: int, frame: object) -> None:
        raise watched_exit(number)

    def report_unless_exit(discarded: "sys.UnraisableHookArgs") -> None:
        if discarded.exc_type is not _Exit:
            sys.__unraisablehook__(discarded)

    sys.unraisablehook = report_unless_exit
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, leave)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, leave)


def _see_through(number: int, ending: "weakref.ref[_Exit]") -> None:
    """Python discards an exception that is raised in a finalizer or in a callback of the GC."""
    main = threading.main_thread()
    while ending() and main.is_alive():
        time.sleep(0.05)
    main.join(0.2)
    if main.is_alive():
        os.kill(os.getpid(), number)
    else:
        time.sleep(_LAST_SECONDS)  # Python's own exit waits for every compile in progress.
        os._exit(128 + number)


def allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    with suppress(ValueError, OSError):  # macOS has a lower limit than it says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def set_up_jax(config: EngineConfig) -> None:
    """Call it before JAX first touches a device. The user's environment variables win."""
    for name, value in (
        ("jax_compilation_cache_dir", str(cache_dir() / "xla")),
        ("jax_persistent_cache_min_compile_time_secs", 0),
        ("jax_persistent_cache_min_entry_size_bytes", -1),
    ):
        if name.upper() not in os.environ:
            jax.config.update(name, value)
    if config.attention_backend == "mosaic":  # Its interpreter needs four of XLA's CPU threads.
        os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, 4)))
    set_allocator_share(config.gpu_memory_utilization, config.tensor_parallel_size)


def set_up_jax_for_hosts() -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It swallows SIGTERM.
    # Hosts tune a GPU program together, and would wait for one that had it in its cache.
    jax.config.update("jax_enable_compilation_cache", False)
    # On jax 0.12 a collective hangs unless its program has one fingerprint on every host. That
    # covers the Python stack that traced it, which differs by rank and by where jaxserve is.
    jax.config.update("jax_traceback_in_locations_limit", 0)


def set_up_replica(config: EngineConfig) -> None:
    set_up_logging()
    set_up_jax(config)
