"""The implementations of attention that are timed. Each is named outright, so none falls back."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

import pallas_kernels
from benchmarks.gpu.harness import Kernel
from benchmarks.gpu.timing import Launch
from benchmarks.gpu.workloads import Operands, Workload
from jaxserve.ops.backend import gpu_backend
from jaxserve.ops.interface import AttentionOptions, RaggedBatch
from jaxserve.ops.pages import Pages
from jaxserve.ops.xla.attention import XlaPages


class Contender(NamedTuple):
    launch: Launch
    """Gives a result for each layer."""
    to_numpy: Callable[[Any], np.ndarray] = np.asarray


def pallas(kernel: Kernel, tuning: Any, work: Workload, operands: Operands, toy: bool) -> Contender:
    function = getattr(pallas_kernels, f"{kernel}_attention")
    function = partial(function, tuning=tuning, interpret=toy)

    def attend(queries: Array, kv: Pages, batch: RaggedBatch, options: AttentionOptions) -> Array:
        return function(queries, kv.keys, kv.values, *batch, kv.scales, **options._asdict())

    return _paged(attend, work, operands)


def xla(work: Workload, operands: Operands) -> Contender:
    """As the engine sets it up on a GPU."""

    def attend(queries: Array, kv: Pages, batch: RaggedBatch, options: AttentionOptions) -> Array:
        return gpu_backend(kernels=()).attention.attend(
            queries, XlaPages(kv, work.page), batch, options
        )

    return _paged(attend, work, operands)


def cudnn(work: Workload, operands: Operands, toy: bool) -> Contender:
    """The CPU has no cuDNN, so the toy makes the same call with JAX's own implementation."""
    attend = partial(
        jax.nn.dot_product_attention,
        is_causal=not work.is_decode,
        implementation="xla" if toy else "cudnn",
    )
    return Contender(Launch.of(lambda layers: [attend(*layer) for layer in layers], operands.dense))


def torch_flash(work: Workload, operands: Operands, toy: bool) -> Contender:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    dense = jax.block_until_ready(operands.dense)
    layers = [[torch.from_dlpack(x).transpose(1, 2) for x in layer] for layer in dense]

    def start() -> list[Any]:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return [
                scaled_dot_product_attention(q, k, v, is_causal=not work.is_decode, enable_gqa=True)
                for q, k, v in layers
            ]

    synchronize = torch.cpu.synchronize if toy else torch.cuda.synchronize
    return Contender(
        Launch(start, wait=lambda results: synchronize()),
        lambda result: result.transpose(1, 2).float().cpu().numpy(),
    )


def _paged(attend: Callable[..., Array], work: Workload, operands: Operands) -> Contender:
    options = AttentionOptions(work.page.head_dim**-0.5, work.window)

    def run(layers: list[tuple[Array, Pages]], batch: RaggedBatch) -> list[Array]:
        return [attend(*layer, batch, options) for layer in layers]

    return Contender(Launch.of(run, operands.paged, operands.batch))
