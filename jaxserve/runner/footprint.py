"""The bytes that each part of an engine takes on one device, from shapes alone."""

import math

import numpy as np

from jaxserve.config import EngineConfig, Limits
from jaxserve.layers.parameter import Parameter
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.pallas import padded_head_dim
from jaxserve.ops.xla.top_tokens import SPAN
from jaxserve.sampling.groups import GROUP_ROWS
from jaxserve.sampling.masks import mask_bytes
from jaxserve.vision.spec import Vision

_CPU_HEAD_ALIGNMENT = 16


def weight_bytes(spec: ModelSpec, dtype: np.dtype) -> int:
    return sum(
        spec.format_of(own).stored_bytes(own.shape, own.dtype(dtype))
        for own in spec.device_parameters
    )


def pool_token_bytes(spec: ModelSpec, kv_dtype: np.dtype, is_cpu: bool) -> int:
    """Of one token in one pool. Kernels pad a head."""
    heads, size = spec.layer_groups.kv_heads, spec.layer_groups.head_dim
    values = size + -size % _CPU_HEAD_ALIGNMENT if is_cpu else padded_head_dim(size)
    return 2 * heads * (values * kv_dtype.itemsize + 4 * (kv_dtype == np.int8))


def state_bytes(spec: ModelSpec, max_drafts: int) -> int:
    """Of one sequence's recurrent state."""
    return 4 * sum(state.size(max_drafts) for state in spec.device_states.values())


def recurrent_bytes(spec: ModelSpec, limits: Limits) -> int:
    """The rows' states, room for a snapshot on its way, and what a step's drafts would write."""
    drafted = 4 * sum(state.input_size for state in spec.device_states.values())
    states = (limits.max_num_seqs + 2) * state_bytes(spec, limits.max_drafts)
    return states + (limits.max_logits * drafted if limits.max_drafts else 0)


def adapter_bytes(config: EngineConfig, spec: ModelSpec, dtype: np.dtype, budget: int) -> int:
    """The slots, one more adapter on its way in, and a step's low-rank activations."""
    if not config.enable_lora:
        return 0

    def per_rank(matrix: Parameter) -> int:
        return math.prod(matrix.shape[:-2]) * sum(matrix.shape[-2:])

    matrices = spec.adapted_matrices
    own = [matrix.on_device(spec.num_shards) for matrix in matrices]
    width = config.max_loras * sum(map(per_rank, own)) + 2 * sum(map(per_rank, matrices))
    widest = max(sum(matrix.shape[-2:]) for matrix in own)
    activations = 4 * (3 * config.max_loras * config.max_lora_rank + 2 * widest)
    if any(matrix.has_experts for matrix in matrices):
        # Experts' tiles are then by adapter too, which can double their rows and the products.
        activations += 2 * _block_bytes(spec, dtype)
    return width * config.max_lora_rank * dtype.itemsize + budget * activations


def activation_bytes(spec: ModelSpec, dtype: np.dtype, budget: int) -> int:
    """An upper bound on what a forward pass and the sequences' rows take, beside weights and KV."""
    ends = 16 * spec.hidden_size + spec.outline.ends.activation_bytes()
    return budget * (ends + _block_bytes(spec, dtype))


def image_bytes(vision: Vision, spec: ModelSpec, dtype: np.dtype, limits: Limits) -> int:
    """The tower's working memory, the cache of its output, and what a step reads of that."""
    width = (1 + len(vision.added_layers)) * spec.hidden_size
    rows = limits.image_rows * dtype.itemsize + 8 * limits.max_num_batched_tokens
    return vision.activation_bytes(vision.sizes[-1]) + rows * width


def _block_bytes(spec: ModelSpec, dtype: np.dtype) -> int:
    blocks = spec.outline.blocks
    return max(block.activation_bytes(dtype.itemsize, spec.num_shards) for block in blocks)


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
