"""Settings of the whole process, which a command may make and a library may not."""

import logging
import os
import signal
import sys

import jax

from jaxserve.caching.folder import cache_dir
from jaxserve.config import EngineConfig
from jaxserve.ops.cuda_driver import card_memory
from jaxserve.runner.memory import allocator_share


def set_up_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    # Not on the root: JAX and the Hub's client have handlers already, and would print twice.
    for name, level in (("jaxserve", logging.INFO), ("uvicorn", logging.WARNING)):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).propagate = False  # Ray Serve gives the root a handler.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That PyTorch is absent.


def exit_on_signals() -> None:
    """Ctrl-C and SIGTERM unwind the stack, so that the engine closes, and print nothing."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: sys.exit(128 + received))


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
    # It has two names, and JAX refuses to have both.
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        cards = map(card_memory, range(config.tensor_parallel_size))
        share = min(allocator_share(config.gpu_memory_utilization, card) for card in cards)
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.4g}"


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
