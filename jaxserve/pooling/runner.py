"""Packs inputs into a few fixed shapes, and launches the program."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jaxserve.config import EngineConfig
from jaxserve.ops.backend import choose_backend
from jaxserve.ops.checks.faults import AttentionNeeds, Needs
from jaxserve.ops.interface import PageShape
from jaxserve.pooling.description import PoolingModel
from jaxserve.pooling.encoder import EncoderSpec
from jaxserve.pooling.forward import Inputs, forward
from jaxserve.pooling.loading import load_weights
from jaxserve.requests.pooling import Segments
from jaxserve.runner.buckets import Buckets, powers
from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.mesh import choose_mesh
from jaxserve.runner.state import DeviceState
from jaxserve.text.tokenizer import Tokenizer


class PoolingRunner:
    def __init__(
        self, config: EngineConfig, model: PoolingModel, tokenizer: Tokenizer | None
    ) -> None:
        mesh = choose_mesh(1, 1)
        device = mesh.local_devices[0]
        backend = choose_backend(
            device, config.dtype, config.attention_backend, _needs(model, config.block_size)
        )
        self.limits = limits = model.limits(config, device.platform == "cpu")
        seed = (config.seed or 0) if config.load_format == "dummy" else None
        leaves, structure = jax.tree.flatten(load_weights(model, backend, mesh, tokenizer, seed))
        facts = model.spec, model.modes, limits, backend
        self.executor = executor = Executor(mesh, None if backend.is_interpreted else facts)
        leaves = jax.device_put(leaves, executor.sharding_of("weights"))
        executor.state = executor.state._replace(weights=leaves)

        def run(size: int, inputs: Inputs, state: DeviceState) -> tuple[DeviceState, Array]:
            weights = jax.tree.unflatten(structure, state.weights)
            return state, forward(model, backend, limits, weights, inputs)

        budget = limits.max_num_batched_tokens
        sizes = sorted({budget, *powers(4 if backend.skips_padding else 2, start=32)})
        self._buckets = Buckets.up_to(max(budget, limits.max_model_len), sizes)
        idle = {size: self._blank(size) for size in self._buckets.sizes}
        self._launch = executor.add("pool", Program(run, idle, reads=("weights",)))

    def launch(self, batch: Sequence[tuple[Sequence[int], Segments]]) -> Array:
        """Their vectors are the first rows of the result, which is not waited for."""
        token_ids = np.concatenate([ids for ids, _ in batch])
        inputs = self._blank(size := self._buckets.fit(len(token_ids)))
        inputs.token_ids[: len(token_ids)] = token_ids
        for row, (ids, segments) in enumerate(batch):
            inputs.lengths[row], inputs.seconds[row] = len(ids), segments.second or len(ids)
            inputs.pooled_from[row] = min(segments.pooled_from, len(ids) - 1)
        return self._launch(size, inputs)

    def _blank(self, size: int) -> Inputs:
        rows = min(size, self.limits.max_num_seqs)
        return Inputs(np.zeros(size, np.int32), *np.zeros((3, rows), np.int32))


def _needs(model: PoolingModel, block_size: int) -> Needs:
    spec = model.spec
    layers = tuple(
        AttentionNeeds(
            own.query_heads,
            PageShape(block_size, own.kv_heads, own.head_dim),
            own.window,
            own.soft_cap,
            own.has_sinks,
            1 if isinstance(spec, EncoderSpec) else spec.rope.share,
        )
        for own in model.attention
    )
    multiplies = not isinstance(spec, EncoderSpec) and spec.needs_matmul_kernel
    return Needs(layers, None, multiplies, spec.hidden_size, ())
