"""XLA's options for a step on a GPU: one CUDA graph, with few launches in it."""

import os
import re

from jax._src.lib import xla_client

from jaxserve.ops.backend import Backend

_GRAPH_KINDS = "xla_gpu_enable_command_buffer"


def gpu_options(backend: Backend) -> dict[str, str | int]:
    """An option that the user's `XLA_FLAGS` names is left to them."""
    kinds = {*_default_graph_kinds(), "COLLECTIVES"}
    # Outside a graph, a loop makes the host wait for the card. But XLA's own sampling has loops
    # within branches, which XLA doesn't put in graphs by default.
    if backend.choice.name != "xla":
        kinds.add("WHILE")
    options: dict[str, str | int] = {
        _GRAPH_KINDS: ",".join(sorted(kinds)),
        # XLA would split a product of few rows by its inputs, and add the parts in a launch of
        # their own. Whole, it is still autotuned against cuBLAS, which splits where that pays.
        "xla_gpu_experimental_force_split_k": 1,
    }
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in flags}


def _default_graph_kinds() -> list[str]:
    """An option replaces XLA's list, which only the text of its options gives away."""
    options = xla_client.CompileOptions()  # Its parts are valid only while it is held.
    return re.findall(
        rf"{_GRAPH_KINDS}: (\w+)", repr(options.executable_build_options.debug_options)
    )
