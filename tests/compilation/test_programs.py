"""A stored program saves all lowering, and is never one that the engine would not compile now."""

import json
import shutil
from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM
from jaxserve.compilation import fingerprint, programs
from jaxserve.compilation.programs import ProgramCache
from jaxserve.runner.mesh import choose_mesh
from tests.engine.helpers import completion, greedy, prompt
from tests.speculation import checkpoints as kinds
from tests.speculation.conftest import target  # noqa: F401

SIZES = {"max_num_batched_tokens": 8, "max_num_seqs": 1, "num_gpu_blocks_override": 32}
X = np.arange(3, dtype=np.float32)


@contextmanager
def lowerings():
    names = []

    def listen(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "_folder", lambda: tmp_path / "programs")
    return tmp_path / "programs"


def times(factor, facts="the same"):
    """Facts that hide the factor show which program ran."""
    return ProgramCache(choose_mesh(1), facts).jit("times", lambda x: factor * x)(X).tolist()[1]


def test_a_stored_program_runs_in_place_of_the_function(folder):
    assert (times(2), times(3), times(3, "other facts"), times(4, facts=None)) == (2, 2, 3, 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(programs, "SOURCE", "edited"),
        lambda patch: patch.setattr(fingerprint, "_library_versions", lambda: [("jaxlib", "9")]),
        lambda patch: patch.setattr(fingerprint, "cpu_features", lambda: "another chip"),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        lambda patch: patch.setitem(jax.config._value_holders, "jax_new", mock.Mock(value=1)),
    ],
    ids=["source", "jaxlib", "hardware", "XLA's flags", "JAX's options"],
)
def test_a_change_of_surroundings_compiles_anew(folder, monkeypatch, change):
    times(2)
    change(monkeypatch)
    assert times(3) == 3


def test_any_edit_changes_the_digest_of_the_source(tmp_path):
    digests = {fingerprint.source_digest(tmp_path)}
    for name in ("jaxserve/ops/new.py", "pallas_kernels/new.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        for text in ("one", "two"):
            (tmp_path / name).write_text(text)
            digests.add(fingerprint.source_digest(tmp_path))
    assert len(digests) == 5


def test_programs_of_one_text_share_an_executable_unless_they_read_other_arguments(folder):
    def pick(index, facts):
        program = ProgramCache(choose_mesh(1), facts).jit("pick", lambda *pair: pair[index] + 1)
        return program(X, -X).tolist()[2]

    assert [pick(0, "a"), pick(0, "b"), pick(1, "c")] == [3, 3, -1]
    assert len(list(folder.glob("*.executable"))) == 2


def test_a_program_that_jaxs_own_cache_holds_is_stored_with_its_code(folder):
    def wave(x):
        return jnp.sin(x) * 7

    expected = jax.jit(wave)(X).tolist()
    for _ in range(2):
        jax.clear_caches()
        assert ProgramCache(choose_mesh(1), "facts").jit("wave", wave)(X).tolist() == expected


def test_a_loaded_programs_result_can_be_differentiated(folder):
    for _ in range(2):
        jax.clear_caches()
        result = ProgramCache(choose_mesh(1), "facts").jit("new", lambda x: jnp.outer(x, x))(X)
    assert getattr(jax.typeof(result), "layout", None) == getattr(jax.typeof(X), "layout", None)
    assert jax.grad(lambda matrix: (matrix @ X).sum())(result).tolist() == 3 * [X.tolist()]


@pytest.mark.parametrize("kind", ["pointer", "executable"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", None])
def test_a_damaged_or_missing_file_is_replaced(folder, kind, damage):
    times(2)
    (file,) = folder.glob(f"*.{kind}")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert (times(2), times(3)) == (2, 2)


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.touch()
    assert (times(2), times(3)) == (2, 3)


def test_the_files_used_longest_ago_are_deleted(folder, monkeypatch):
    times(2, "old"), times(3, "new")
    monkeypatch.setattr(programs, "MOST_BYTES", sum(f.stat().st_size for f in folder.iterdir()) - 1)
    times(0, "old")
    programs._delete_oldest.__wrapped__(folder)
    assert (times(0, "old"), times(0, "new")) == (2, 0)


def logprob(model, **settings):
    with LLM(model, **SIZES | settings) as llm:
        return completion(llm, prompt(7), greedy(max_tokens=4, logprobs=0)).cumulative_logprob


def test_a_warm_start_with_a_drafter_lowers_nothing(target, tmp_path):  # noqa: F811
    setting = kinds.write_drafter(kinds.eagle3, tmp_path, None).setting
    first = logprob(target.folder, speculative_config=setting)
    jax.clear_caches()
    with lowerings() as names:
        assert logprob(target.folder, speculative_config=setting) == first
        jax.jit(lambda: 0)()
    assert names == ["jit(<lambda>)"]


def test_a_changed_setting_or_config_is_never_served_by_a_stored_program(tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    found = [logprob(model), logprob(model, logprobs_mode="processed_logprobs")]
    with LLM(model, logprobs_mode="processed_logprobs", **SIZES) as llm:
        one_choice = greedy(max_tokens=4, logprobs=0, allowed_token_ids=[7])
        assert completion(llm, prompt(7), one_choice).cumulative_logprob == 0
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert logprob(model) not in found
