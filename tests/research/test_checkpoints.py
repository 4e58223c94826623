import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import LLM
from jaxserve.weights import saving
from jaxserve.weights.params import flatten
from tests.cli.conftest import jaxserve  # noqa: F401
from tests.research.conftest import SIZES, changed, result, run
from tests.speculation.checkpoints import write_target
from tests.tiny_model import tiny_tensors

VERSION_1 = Path(__file__).with_name("checkpoint_v1")


def test_the_first_format_still_opens_whole():
    """Never write this fixture again: it stands for what users have stored."""
    expected = tiny_tensors(json.loads((VERSION_1 / "config.json").read_text()))
    with LLM(VERSION_1, dtype="float32") as llm:
        flat, spec = flatten(llm.params), llm._core.engine.runner.model.spec
        assert llm.get_tokenizer().chat_template and llm.get_tokenizer().encode("a") == [1, 67]
        assert llm.get_default_sampling_params().top_k == 7
    tensors = {name: spec.tensor_name(own.tensor) for name, own in spec.parameters.items()}
    np.testing.assert_equal({tensors[name]: np.asarray(a) for name, a in flat.items()}, expected)


def test_a_saved_engine_loads_as_it_was_with_its_mtp_head(tmp_path):
    write_target(source := tmp_path / "source")
    with LLM(source, hf_overrides={"rope_theta": 500.0}, **SIZES) as llm:
        llm.update_weights(changed(llm.params))
        llm.save_checkpoint(tmp_path / "new" / "saved")
        with pytest.raises(ValueError, match="exists already"):
            llm.save_checkpoint(source)
        before = run(llm)
    shutil.rmtree(source)
    mtp = {"method": "mtp", "num_speculative_tokens": 2}
    with LLM(tmp_path / "new" / "saved", speculative_config=mtp, **SIZES) as loaded:
        after = run(loaded)
    assert (result(after), after.outputs[0].text) == (result(before), before.outputs[0].text)


def test_an_engine_is_saved_whole_after_its_source_is_deleted(tmp_path):
    write_target(source := tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    with LLM(source, **SIZES) as llm:
        shutil.rmtree(source)
        llm.save_checkpoint(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved" / "jaxserve.json").read_text())["tensors"]
    assert saved.keys() == tensors.keys()


def test_a_save_that_fails_leaves_nothing(llm, tmp_path, monkeypatch):
    def fail(folder, tensors):
        raise OSError("No space left on device")

    monkeypatch.setattr(saving, "write_orbax_files", fail)
    with pytest.raises(ValueError, match="No space left"):
        llm.save_checkpoint(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_converting_there_and_back_loses_nothing(jaxserve, tmp_path):  # noqa: F811
    write_target(first := tmp_path / "first")
    tensors, types = load_file(first / "model.safetensors"), ("f2", ml_dtypes.bfloat16, "f4", "f8")
    tensors = {name: t.astype(types[i % 4]) for i, (name, t) in enumerate(tensors.items())}
    save_file(
        tensors | {"model.rotary_emb.inv_freq": np.arange(3)},
        first / "model.safetensors",
        {"format": "pt"},
    )
    (first / "LICENSE").write_text("terms")
    for source, target, kind in (("first", "orbax", "Orbax"), ("orbax", "last", "safetensors")):
        status, printed, _ = jaxserve("convert", tmp_path / source, tmp_path / target)
        assert status == 0 and printed.endswith(f"in {kind}\n")
    contents = [{f.name: f.read_bytes() for f in d.iterdir()} for d in (first, tmp_path / "last")]
    assert contents[0] == contents[1]
    assert not list((tmp_path / "orbax").glob("*.safetensors"))


def largest(folder):
    return max(filter(Path.is_file, (folder / "orbax").rglob("*")), key=lambda f: f.stat().st_size)


def edit_manifest(folder, **entries):
    path = folder / "jaxserve.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def flip_bits(folder):
    content = bytearray(largest(folder).read_bytes())
    content[len(content) // 4] ^= 1
    largest(folder).write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_manifest(folder, format_version=2), "version 2.*upgrade"),
        (lambda folder: edit_manifest(folder, format_version="1"), "damaged"),
        (lambda folder: edit_manifest(folder, tensors={"a": 1}), "damaged"),
        (lambda folder: (folder / "jaxserve.json").unlink(), r"can't read .*jaxserve\.json"),
        (lambda folder: shutil.rmtree(folder / "orbax"), "damaged"),
        (lambda folder: largest(folder).write_bytes(b"cut"), "damaged"),
        (flip_bits, "damaged.*checksum"),
    ],
)
def test_damage_or_a_later_version_is_a_clear_error(tmp_path, damage, cause):
    damage(folder := shutil.copytree(VERSION_1, tmp_path / "copy"))
    with pytest.raises(ValueError, match=cause) as refusal:
        LLM(folder, dtype="float32")
    assert "\n" not in str(refusal.value)
