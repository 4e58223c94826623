"""Canonical parameters, under the names that Hugging Face checkpoints give them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxserve.errors import StartupError
from jaxserve.models.spec import ModelSpec
from jaxserve.models.tensor_files import TensorFiles

Reader = Callable[[str], np.ndarray]
"""Gives a canonical parameter by name."""

LAYER_TENSORS = {
    "attention_norm": "input_layernorm.weight",
    "query": "self_attn.q_proj.weight",
    "key": "self_attn.k_proj.weight",
    "value": "self_attn.v_proj.weight",
    "query_bias": "self_attn.q_proj.bias",
    "key_bias": "self_attn.k_proj.bias",
    "value_bias": "self_attn.v_proj.bias",
    "query_norm": "self_attn.q_norm.weight",
    "key_norm": "self_attn.k_norm.weight",
    "output": "self_attn.o_proj.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "gate": "mlp.gate_proj.weight",
    "up": "mlp.up_proj.weight",
    "down": "mlp.down_proj.weight",
}
MTP_PREFIX = "model.mtp_layers."
_OUTER_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}


def tensor_name(parameter: str) -> str:
    layer, _, name = parameter.rpartition(".")
    return f"model.{layer}.{LAYER_TENSORS[name]}" if layer else _OUTER_TENSORS[name]


class Checkpoint:
    """Checks every name, shape and type against the spec before any tensor is read."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        files, shapes = TensorFiles(folder), spec.parameter_shapes()
        self._files, self._names = (
            files,
            {parameter: tensor_name(parameter) for parameter in shapes},
        )
        embedding, head = tensor_name("embedding"), tensor_name("head")
        has_spare_head = spec.tied_embeddings and head in files  # Writers keep either, or both.
        if has_spare_head and embedding not in files:
            self._names["embedding"] = head
        expected = {self._names[parameter]: shape for parameter, shape in shapes.items()}
        files.check(
            expected | ({head: shapes["embedding"]} if has_spare_head else {}), (MTP_PREFIX,)
        )
        if has_spare_head and not np.array_equal(files.read(head), self.read("embedding")):
            raise StartupError(
                f"config.json sets tie_word_embeddings, but {head} differs from {embedding}"
            )

    def read(self, parameter: str) -> np.ndarray:
        return self._files.read(self._names[parameter])
