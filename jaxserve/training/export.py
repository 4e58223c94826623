"""Writes a head in EAGLE-3's published layout."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jaxserve.models.spec import ModelSpec


def write_head(
    folder: Path,
    spec: ModelSpec,
    aux_layers: tuple[int, ...],
    tensors: Mapping[str, Any],
    vocabulary: np.ndarray,
) -> None:
    """`vocabulary` holds the target's id of each draft token, in order."""
    stored = {name: np.asarray(tensor).astype(jnp.bfloat16) for name, tensor in tensors.items()}
    stored["d2t"] = (vocabulary - np.arange(len(vocabulary))).astype(np.int64)
    stored["t2d"] = np.isin(np.arange(spec.vocab_size), vocabulary)
    scaling = spec.rope.scaling and {
        "rope_type": spec.rope.scaling.rope_type,
        **asdict(spec.rope.scaling),
    }
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "vocab_size": spec.vocab_size,
        "draft_vocab_size": len(vocabulary),
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.mlp_size,
        "num_hidden_layers": 1,
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "head_dim": spec.head_dim,
        "max_position_embeddings": spec.max_positions,
        "rms_norm_eps": spec.norm_epsilon,
        "rope_theta": spec.rope.theta,
        "rope_scaling": scaling,
        "tie_word_embeddings": False,
        "eagle_aux_hidden_state_layer_ids": aux_layers,
        "fc_norm": "fc_norm.0.weight" in tensors,
    }
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
