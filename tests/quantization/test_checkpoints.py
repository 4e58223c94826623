"""What each method's tensors stand for, and what is refused."""

import json
import shutil

import numpy as np
import pytest

from jaxserve.errors import StartupError
from jaxserve.models.files import ModelFiles
from jaxserve.models.registry import read_spec
from jaxserve.ops.formats import Quantised
from jaxserve.quantization import read_scheme
from jaxserve.weights.checkpoint import Checkpoint
from tests.narrowed_families import write_family
from tests.quantization.recorded import FOLDER, load, save, with_activation_order

MATRICES = "layers.0.query", "layers.1.down"


def open_checkpoint(folder):
    return Checkpoint(folder, read_spec(ModelFiles.open(str(folder)).config_json()))


def assert_same_weights(folder, name):
    ours, theirs = open_checkpoint(folder), open_checkpoint(FOLDER / name)
    for matrix in MATRICES:
        assert isinstance(ours.read_as_stored(matrix), Quantised)
        np.testing.assert_allclose(ours.read(matrix), theirs.read(matrix), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "block", "ending"),
    [("fp8_block", [32, 32], "_inv"), ("fp8_tensor", None, "_inv"), ("fp8_tensor", None, "")],
)
def test_the_fp8_method(tmp_path, name, block, ending):
    config, tensors = load(FOLDER / name)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    tensors = {key.replace("_scale", "_scale" + ending): own for key, own in tensors.items()}
    tensors["model.layers.0.mlp.up_proj.activation_scale"] = np.array(3, np.float32)
    assert_same_weights(save(tmp_path, config, tensors), name)


@pytest.mark.parametrize(("name", "algorithm"), [("nvfp4", "NVFP4"), ("fp8_tensor", "FP8")])
def test_modelopt_with_its_scheme_in_a_file_of_its_own(tmp_path, name, algorithm):
    config, tensors = load(FOLDER / name)
    del config["quantization_config"]
    for key in [key for key in tensors if key.endswith("_global_scale")]:
        tensors[key.replace("_global_scale", "_scale_2")] = np.array(1 / tensors.pop(key)[0])
    save(tmp_path, config, {key.removesuffix("_packed"): own for key, own in tensors.items()})
    options = {"quantization": {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(options))
    assert_same_weights(tmp_path, name)


def test_gptq_version_2_with_the_empty_biases_that_some_tools_write(tmp_path):
    config, tensors = load(FOLDER / "gptq")
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    tensors |= {key: own + 0x11111111 for key, own in tensors.items() if "qzeros" in key}
    tensors["model.layers.0.self_attn.o_proj.bias"] = np.zeros(64, np.float16)
    assert_same_weights(save(tmp_path, config, tensors), "gptq")


def test_activation_order_gives_each_input_its_groups_scale(tmp_path):
    ordered, plain = map(open_checkpoint, (with_activation_order(tmp_path), FOLDER / "gptq"))
    for matrix in MATRICES:
        expected = plain.read(matrix)
        order = np.random.default_rng(0).permutation(expected.shape[1])
        np.testing.assert_array_equal(ordered.read(matrix), expected[:, order])
        assert isinstance(ordered.read_as_stored(matrix), Quantised)


def test_matrices_of_one_product_that_differ_are_held_as_floats(tmp_path):
    for folder in (with_activation_order(tmp_path, shares_order=False), FOLDER / "mixed"):
        checkpoint = open_checkpoint(folder)
        assert isinstance(checkpoint.read_as_stored("layers.1.query"), np.ndarray)
        assert isinstance(checkpoint.read_as_stored("layers.1.down"), Quantised)


def test_gpt_oss_keeps_its_experts_in_blocks(tmp_path):
    config, tensors = load(write_family(tmp_path / "floats", "gpt_oss"))
    packed, rng = dict(tensors), np.random.default_rng(0)
    magnitudes = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
        exponents = rng.integers(118, 124, codes.shape[:3], np.uint8)
        packed[name + "_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        packed[name + "_scales"] = exponents
        values = np.r_[magnitudes, -magnitudes][codes] * 2.0 ** (exponents[..., None] - 127.0)
        tensors[name] = values.reshape(experts, outputs, inputs).mT
    floats = open_checkpoint(save(tmp_path / "floats", config, tensors))
    config["quantization_config"] = {"quant_method": "mxfp4"}
    blocks = open_checkpoint(save(tmp_path / "blocks", config, packed))
    for name in ("layers.0.expert_gate", "layers.0.expert_up", "layers.1.expert_down"):
        np.testing.assert_array_equal(blocks.read(name), floats.read(name))
        some = blocks.read_as_stored(name, slice(1, 3))
        np.testing.assert_array_equal(some.dequantised(), floats.read(name)[1:3])


def test_a_spare_tensor_outlives_its_folder(tmp_path):
    files = open_checkpoint(shutil.copytree(FOLDER / "awq", tmp_path / "copy")).files
    expected = files.read(name := "model.layers.0.mlp.up_proj.weight")
    held = files.hold([name])
    shutil.rmtree(tmp_path / "copy")
    np.testing.assert_array_equal(held[name](), expected)


@pytest.mark.parametrize(
    ("options", "dropped", "message"),
    [
        ({}, "model.layers.1.mlp.up_proj.qzeros", "lacks model.layers.1.mlp.up_proj.qzeros"),
        ({"group_size": 16}, None, "where config.json implies"),
        ({"desc_act": False}, None, "g_idx reorders inputs"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_refused(tmp_path, options, dropped, message):
    config, tensors = load(with_activation_order(tmp_path))
    config["quantization_config"] |= options
    tensors.pop(dropped, None)
    with pytest.raises(StartupError, match=message):
        open_checkpoint(save(tmp_path / "changed", config, tensors))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes.*these are: awq"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"group_size": 0}, "malformed"),
        ("gptq", {"bits": 3}, "bits=3"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("int4", {"transform_config": {"config_groups": {"v": {}}}}, "transform_config"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("int4", {"config_groups": None}, "malformed"),
        ("int4", {"ignore": ["re:("]}, "malformed"),
    ],
)
def test_a_scheme_that_would_be_misread_is_refused_by_name(name, options, message):
    config, _ = load(FOLDER / name)
    with pytest.raises(StartupError, match=message):
        read_scheme(config["quantization_config"] | options)
