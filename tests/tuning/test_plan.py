import json
import random
import shlex

import jax
import pytest

from benchmarks.gpu.model import LLAMA_8B
from jaxserve import LLM
from tests.ops.backends import cpu_kernels
from tests.speculation import checkpoints
from tests.tiny_families import GEMMA3, QWEN3_MOE
from tests.tiny_model import write_tiny_model


@pytest.fixture
def plan(jaxserve):
    def run(*arguments):
        status, printed, errors = jaxserve("plan", *arguments, "--json")
        assert status == 0, errors
        return json.loads(printed)

    return run


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return tmp_path


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def size_of(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ({}, {"kv_cache_dtype": "int8_per_token_head"}),
        (GEMMA3, {"dtype": "float32", "max_num_batched_tokens": 32}),
        (QWEN3_MOE, {"quantization": "int8", "attention_backend": "xla", "dtype": "bfloat16"}),
    ],
)
def test_the_plan_is_what_the_engine_allocates(plan, tmp_path, family, settings):
    cpu_kernels()
    folder = write_tiny_model(tmp_path / "model", **family)
    drafter = checkpoints.write_drafter(checkpoints.draft_model, tmp_path / "drafter", None).setting
    settings = settings | {
        "kv_cache_memory_bytes": 10**7,
        "speculative_config": json.dumps(drafter),
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    planned = plan(folder, "--input-len", 90, "--output-len", 6, *flags)
    with LLM(folder, **settings) as llm:
        state, limits = llm._core.engine.runner.executor.state, llm._core.started.limits
        assert planned["bytes"]["weights"] == size_of(state.weights)
        assert planned["bytes"]["drafter"] == size_of(state.draft_weights)
        assert planned["bytes"]["kv_cache"] == size_of([state.kv, state.draft_kv])
    assert planned["kv_cache_tokens"] == limits.pool_tokens
    assert planned["requests_that_fit"]["max"] == limits.num_blocks // limits.blocks_at_peak(96) > 1


def test_an_8b_model_on_an_h100(plan, jaxserve, llama, served):
    records = [{"input_length": 100 * n, "output_length": 48} for n in range(1, 102)]
    arguments = llama, "--trace", write_lines(llama / "activations", records), "--device", "H100"
    planned = plan(*arguments, "--concurrency", 60)
    assert planned["input_length"] == {"p50": 5100, "p95": 9600, "max": 10100}
    assert (planned["kv_bytes_per_token"], planned["bytes"]["weights"]) == (
        2**17,
        2 * 8_030_261_248,
    )
    assert sum(planned["bytes"].values()) == pytest.approx(
        0.92 * planned["device"]["bytes"], rel=1e-4
    )
    assert planned["requests_that_fit"]["p95"] == planned["kv_cache_tokens"] // 9648 < 60
    int8, *_, two, _, _ = planned["alternatives"]
    assert int8["kv_cache_tokens"] / planned["kv_cache_tokens"] == pytest.approx(
        256 / 132, rel=1e-3
    )
    assert two["cards"] == 2 and two["kv_cache_tokens"] > 2 * planned["kv_cache_tokens"]
    engine, _ = served(planned["flags"])
    assert (engine.kv_cache_dtype, engine.max_model_len) == ("int8_per_token_head", 10240)
    printed = jaxserve("plan", *arguments)[1]
    assert "It fits" in printed and f"{planned['kv_cache_tokens']:,}" in printed
    assert shlex.split(printed.splitlines()[-1])[2:] == [str(llama), "--max-model-len", "10240"]


def test_what_does_not_fit_is_told_with_what_would(plan, jaxserve, llama):
    planned = plan(llama, "--device", "rtx4090", "--dtype", "float32")
    assert not planned["fits"] and "too little memory" in planned["problem"]
    assert planned["settings"]["quantization"] == "int8"
    planned = plan(llama, "--device", "h200", "--input-len", 200_000)
    assert "longest request has 200,256" in planned["problem"] and planned["flags"] is None
    status, _, errors = jaxserve("plan", llama, "--device", "h999")
    assert status == 1 and "h100" in errors
    assert "needs 8 devices" in jaxserve("plan", llama, "-tp", 8)[2]


def test_quantising_and_more_cards_are_combined(plan, tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    shape |= {"num_attention_heads": 64}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | shape))
    arguments = tmp_path, "--device", "h100", "--input-len", 4000, "--output-len", 608
    assert plan(*arguments, "--concurrency", 9)["flags"].startswith(
        "--tensor-parallel-size 2 --quantization int8 --max"
    )
    planned = plan(*arguments, "-tp", 4, "--concurrency", 300)
    change = {"tensor_parallel_size": 8, "kv_cache_dtype": "int8_per_token_head"}
    assert planned["meets_concurrency"] and planned["settings"] == change | {"max_model_len": 4608}
    assert planned["alternatives"][-1]["change"] == change


@pytest.mark.parametrize(
    ("varying", "kind"),
    [
        (lambda rng: f"2026-12-26 10:{rng.randrange(60):02}:{rng.randrange(60):02}", "a timestamp"),
        (lambda rng: f"{rng.getrandbits(64):016x}", "an id"),
        (lambda rng: "the same", None),
    ],
)
def test_it_finds_what_spoils_a_prefix_and_what_mending_gains(
    plan, smollm_folder, tmp_path, varying, kind
):
    rng = random.Random(0)
    rules = " ".join(
        rng.choices(["always", "never", "answer", "briefly", "and", "in", "French"], k=600)
    )
    fields = [varying(rng) for _ in range(40)]

    def planned(form):
        prompts = [form.format(field, rules, n) for n, field in enumerate(fields)]
        records = [{"prompt": prompt} for prompt in (*prompts, "Another prompt altogether")]
        return plan(smollm_folder, "--trace", write_lines(tmp_path / "activations", records))

    spoilt = planned("You are helpful. Now: {}\n{}\nQuestion {}")
    if kind is None:
        assert spoilt["spoilers"] == [] and spoilt["prefix_hit_rate"] > 0.9
        return
    (found,), mended = spoilt["spoilers"], planned("You are helpful.\n{1}\nQuestion {2} {0}")
    assert (found["prompts"], found["kind"]) == (40, kind) and 600 <= found["shared_tokens"] <= 610
    assert found["hit_rate_before"] == spoilt["prefix_hit_rate"] < 0.05
    assert found["hit_rate_after"] == pytest.approx(mended["prefix_hit_rate"], abs=0.03)
    assert found["message"].startswith(
        f"these 40 prompts part at token {found['parts_at']}, at {kind}"
    )
    assert 6 <= found["parts_at"] <= 22


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "INT3"}}, "INT3"),
        ("generation_config.json", {"num_beams": 2}, "num_beams"),
        ("model.safetensors", {}, "model.safetensors"),
    ],
)
def test_what_serve_refuses_is_refused(jaxserve, llama, name, content, cause):
    (llama / name).write_text(json.dumps(content))
    status, _, errors = jaxserve("plan", llama, "--device", "h100")
    assert status == 1 and cause in errors


def test_no_limit_is_suggested_from_lengths_that_were_assumed(plan, llama):
    assert "max-model-len" not in plan(llama, "--device", "h100")["flags"]
    lengths = "--input-len", 900, "--output-len", 100
    assert "--max-model-len 1024" in plan(llama, "--device", "h100", *lengths)["flags"]
