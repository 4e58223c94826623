import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxserve.errors import StartupError
from jaxserve.models.registry import read_spec
from jaxserve.weights.checkpoint import Checkpoint
from tests.tiny_model import CONFIG, tiny_tensors, write_tiny_model

SPEC = read_spec(CONFIG)
TIED_SPEC = read_spec(CONFIG | {"tie_word_embeddings": True})
TENSORS = tiny_tensors()
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00003.safetensors"


def save(folder, changes, file="model.safetensors"):
    """The tiny model's tensors, less those changed to None."""
    tensors = {name: value for name, value in (TENSORS | changes).items() if value is not None}
    save_file(tensors, folder / file)
    return folder


def assert_reads_the_tiny_model(folder):
    checkpoint = Checkpoint(folder, SPEC)
    for parameter in SPEC.parameter_shapes():
        tensor = SPEC.tensor_name(SPEC.parameters[parameter].tensor)
        assert np.array_equal(checkpoint.read(parameter), TENSORS[tensor])


@pytest.mark.parametrize("shards", [1, 3])
def test_sharded_or_not(tmp_path, shards):
    assert_reads_the_tiny_model(write_tiny_model(tmp_path, shards=shards))


def test_shards_need_no_index(tmp_path):
    (write_tiny_model(tmp_path, shards=3) / INDEX).unlink()
    assert_reads_the_tiny_model(tmp_path)


def test_bfloat16(tmp_path):
    tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in TENSORS.items()}
    assert_reads_the_tiny_model(save(tmp_path, tensors))


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("other", ["consolidated.safetensors", "model.fp16.safetensors"])
def test_another_set_of_weights_in_the_folder_is_ignored(tmp_path, shards, other):
    write_tiny_model(tmp_path, shards=shards)
    assert_reads_the_tiny_model(save(tmp_path, {NORM: -TENSORS[NORM]}, other))


def test_a_single_file_wins_over_a_stale_index(tmp_path):
    (write_tiny_model(tmp_path, shards=3) / SHARD).unlink()
    assert_reads_the_tiny_model(save(tmp_path, {}))


def test_stored_rope_constants_are_ignored(tmp_path):
    constants = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32, np.float32)}
    assert_reads_the_tiny_model(save(tmp_path, constants))


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_matrix_under_either_name(tmp_path, names):
    save(tmp_path, {EMBEDDING: None, HEAD: None} | dict.fromkeys(names, TENSORS[HEAD]))
    assert np.array_equal(Checkpoint(tmp_path, TIED_SPEC).read("embedding"), TENSORS[HEAD])


def test_tied_matrices_that_differ_are_refused(tmp_path):
    with pytest.raises(StartupError, match="tie_word_embeddings"):
        Checkpoint(save(tmp_path, {}), TIED_SPEC)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({HEAD: None}, f"lacks .* {HEAD}"),
        ({"model.layers.0.self_attn.q_proj.bias": TENSORS[NORM]}, "q_proj.bias"),
        ({"model.layers.2.input_layernorm.weight": TENSORS[NORM]}, "model.layers.2"),
        ({HEAD: TENSORS[HEAD][:500]}, rf"{HEAD} has shape \(500, 128\).*\(512, 128\)"),
        ({HEAD: TENSORS[HEAD].astype(np.int8)}, f"{HEAD} has type I8"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_named(tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        Checkpoint(save(tmp_path, changes), SPEC)


def test_a_tensor_in_two_files_is_refused(tmp_path):
    for file in ("a.safetensors", "b.safetensors"):
        save(tmp_path, {}, file)
    with pytest.raises(StartupError, match=r"both .*a\.safetensors and .*b\.safetensors"):
        Checkpoint(tmp_path, SPEC)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        (SHARD, lambda path: path.unlink()),
        (SHARD, lambda path: path.write_bytes(b"")),
        (SHARD, lambda path: path.write_bytes(path.read_bytes()[:-1])),
        (SHARD, lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n")),
        (INDEX, lambda path: path.write_text("{")),
        (INDEX, lambda path: path.write_text('{"weight_map": null}')),
        (INDEX, lambda path: path.write_text('{"weight_map": {"lm_head.weight": 1}}')),
    ],
    ids=["missing", "empty", "cut_short", "lfs_pointer", "bad_json", "no_map", "bad_map"],
)
def test_a_damaged_file_is_named(tmp_path, file, damage):
    damage(write_tiny_model(tmp_path, shards=3) / file)
    with pytest.raises(StartupError, match=file):
        Checkpoint(tmp_path, SPEC)


def test_a_folder_without_weights(tmp_path):
    with pytest.raises(StartupError, match="no safetensors files"):
        Checkpoint(tmp_path, SPEC)
