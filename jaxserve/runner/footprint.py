"""The bytes that each part of an engine takes on one device, from shapes alone."""

import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.formats import FLOATS
from jaxserve.ops.xla.top_tokens import SPAN
from jaxserve.runner.adapters import adapted_matrices
from jaxserve.sampling.groups import GROUP_ROWS
from jaxserve.sampling.masks import mask_bytes

_HEAD_ALIGNMENT = 16  # Of the CPU kernels. The GPU kernels take only multiples of it.


def weight_bytes(spec: ModelSpec, dtype: np.dtype) -> int:
    return sum(
        (spec.weight_format if own.may_be_quantised else FLOATS).stored_bytes(own.shape, dtype)
        for own in spec.device_parameters
    )


def layer_kv_bytes(spec: ModelSpec, kv_dtype: np.dtype) -> int:
    """Of one token in one layer."""
    own = spec.device_kv
    values = own.head_dim + -own.head_dim % _HEAD_ALIGNMENT
    return 2 * own.kv_heads * (values * kv_dtype.itemsize + 4 * (kv_dtype == np.int8))


def adapter_bytes(config: EngineConfig, spec: ModelSpec, dtype: np.dtype, budget: int) -> int:
    """The slots, one more adapter on its way in, and a step's low-rank activations."""
    if not config.enable_lora:
        return 0
    matrices = adapted_matrices(spec)
    own = [sum(matrix.on_device(spec.num_shards).shape) for matrix in matrices]
    width = config.max_loras * sum(own) + 2 * sum(sum(matrix.shape) for matrix in matrices)
    activations = 4 * (3 * config.max_loras * config.max_lora_rank + 2 * max(own))
    return spec.num_layers * width * config.max_lora_rank * dtype.itemsize + budget * activations


def activation_bytes(spec: ModelSpec, dtype: np.dtype, budget: int) -> int:
    """An upper bound on what a forward pass and the sequences' rows take, beside weights and KV."""
    sizes = dtype.itemsize, spec.num_shards
    largest_block = max(
        block.attention.activation_bytes(*sizes) + block.mlp.activation_bytes(*sizes)
        for block in spec.outline.blocks
    )
    return budget * (16 * spec.hidden_size + largest_block)


def sampling_bytes(vocab_size: int, num_requests: int, num_rows: int, copies: int = 1) -> int:
    """The requests' token tables, and the masks and that many `copies` of the rows of logits."""
    tables = 8 * num_requests * vocab_size
    rows = num_rows * (4 * copies * vocab_size + mask_bytes(vocab_size))
    group = (
        24 * min(GROUP_ROWS, num_rows) * vocab_size
    )  # Its tables, and its logits as they change.
    return tables + rows + group


def more_logprobs_bytes(vocab_size: int, max_logprobs: int) -> int:
    """For one row, beyond the default's. Each top token is sought among `SPAN` candidates."""
    count = vocab_size if max_logprobs == -1 else min(max_logprobs, vocab_size)
    if count <= EngineConfig.max_logprobs:
        return 0
    return 8 * min(count * SPAN, vocab_size) + 24 * count
