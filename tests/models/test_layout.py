"""The names and shapes in a `state_dict` of transformers 5, where they are not the Hub's."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxserve.models.registry import read_spec
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.layout import whole
from jaxserve.weights.params import check_params
from tests.tiny_families import GEMMA3, QWEN3_MOE
from tests.tiny_model import CONFIG, tiny_tensors, write_tiny_model


def stacked(config):
    tensors = tiny_tensors(config)
    for start in ("model.layers.0.mlp.experts", "model.layers.2.mlp.experts"):
        gate, up, down = (
            np.stack([tensors.pop(f"{start}.{n}.{matrix}_proj.weight") for n in range(6)])
            for matrix in ("gate", "up", "down")
        )
        tensors[f"{start}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{start}.down_proj"] = down
    return config, tensors


def multimodal(config):
    tensors = {
        name.replace("model.", "model.language_model."): tensor
        for name, tensor in tiny_tensors(config).items()
    }
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"]
    tensors["model.vision_tower.head.probe"] = np.ones(3)
    return config | {"model_type": "gemma3", "architectures": None}, tensors


@pytest.mark.parametrize(("family", "rewrite"), [(QWEN3_MOE, stacked), (GEMMA3, multimodal)])
def test_a_state_dict_is_read_from_a_file_and_from_arrays(tmp_path, family, rewrite):
    on_hub = Checkpoint(write_tiny_model(tmp_path / "hub", **family), read_spec(CONFIG | family))
    config, tensors = rewrite(CONFIG | family)
    save_file(tensors, tmp_path / "model.safetensors")
    spec = read_spec(config)
    checkpoint, flat = Checkpoint(tmp_path, spec), check_params(tensors, spec)
    for parameter in spec.parameter_shapes():
        np.testing.assert_array_equal(checkpoint.read(parameter), on_hub.read(parameter))
        np.testing.assert_array_equal(whole(flat[parameter], np), on_hub.read(parameter))
