"""Loads the compiled kernels, and calls them from JAX."""

import ctypes
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax import Array

from jaxserve.ops.cpu.build import BuildError, build_library
from jaxserve.utils.container import usable_cores

_HANDLERS = (
    *("pack", "embed", "rms_norm", "rotate"),
    *("linear", "gated_linear", "add_linear", "add_experts", "logits"),
    *("allocate_kv", "write_kv", "attend", "convolve", "scan", "copy_state"),
    *("cutoff", "draw", "log_normalizer"),
)
_TAKE_STACKS = ("pack",)  # So they can be vmapped.
_loading = threading.Lock()
_loaded: dict[str, "Kernels"] = {}


@dataclass(frozen=True)
class Kernels:
    """One build, registered with XLA under names of its own."""

    prefix: str

    def call(
        self, name: str, results: Any, *operands: Array, in_place: int = 0, **attributes: Any
    ) -> Any:
        """`results` has the shapes and types wanted. The first `in_place` overwrite operands."""
        aliases = {index: index for index in range(in_place)}
        batching = "broadcast_all" if name in _TAKE_STACKS else None
        kernel = jax.ffi.ffi_call(
            self.prefix + name, results, input_output_aliases=aliases, vmap_method=batching
        )
        return kernel(*operands, **attributes)


def load_kernels(portable: bool = False) -> Kernels:
    """Builds them on first use. `portable` leaves out AVX-512, as on a CPU without it."""
    with _loading:
        path = build_library(portable)
        if path.name not in _loaded:
            _loaded[path.name] = _register(path)
        return _loaded[path.name]


def check_shape(name: str, array: Array, *shape: int) -> None:
    """The kernels trust their operands' shapes."""
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")


def _register(path: Path) -> Kernels:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"can't load the CPU kernels (delete to rebuild): {error}") from error
    library.jaxserve_set_cores(usable_cores())
    kernels = Kernels(f"jaxserve_{path.stem}_")
    for name in _HANDLERS:
        handler = jax.ffi.pycapsule(library[f"jaxserve_{name}"])
        jax.ffi.register_ffi_target(kernels.prefix + name, handler, platform="cpu")
    return kernels
