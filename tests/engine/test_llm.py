import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import jax
import numpy as np
import pytest

from jaxserve import LLM, EngineStoppedError, SamplingParams
from tests.engine.helpers import completion, generate, greedy, on_engine, prompt, token_ids
from tests.tiny_model import BOS, CONFIG, write_tiny_model


@pytest.mark.parametrize(
    ("asked", "options", "field"),
    [
        *[
            ({"prompt_token_ids": [5, bad]}, {}, "prompt")
            for bad in (-1, 512, 2**32 + 5, 1.0, True)
        ],
        ({"prompt_token_ids": []}, {}, "prompt"),
        ({"prompt_token_ids": "12"}, {}, "prompt_token_ids"),
        ({"prompt": "a", "colour": 1}, {}, "prompt"),
        ({"prompt": "a", "cache_salt": 3}, {}, "cache_salt"),
        ("a\ud800", {}, "prompt"),
        (prompt(513), {"max_tokens": 0, "prompt_logprobs": 0}, "prompt"),
        (prompt(512), {"max_tokens": None}, "prompt"),
        (prompt(500), {"max_tokens": 20, "min_tokens": 13}, "min_tokens"),
        (prompt(500), {"max_tokens": None, "min_tokens": 13}, "min_tokens"),
        ("a", {"logit_bias": {512: 1}}, "logit_bias"),
        ("a", {"stop_token_ids": [-1]}, "stop_token_ids"),
        ("a", {"allowed_token_ids": [2**32 + 5]}, "allowed_token_ids"),
        ("a", {"allowed_token_ids": [2], "min_tokens": 1}, "min_tokens"),
        ("a", {"logprobs": 21}, "logprobs"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_nothing_runs(tiny_llm, asked, options, field):
    with pytest.raises(ValueError, match=f"^{field} "):
        generate(tiny_llm, ["fine", asked], [greedy(), greedy(**options)])
    assert not on_engine(tiny_llm, lambda engine: engine._unfinished)


def test_params_edited_after_they_were_made_are_checked_again(tiny_llm):
    params = greedy()
    params.temperature = float("nan")
    with pytest.raises(ValueError, match=r"^temperature"):
        generate(tiny_llm, "a", params)


def test_any_kind_of_number_will_do(tiny_llm):
    params = SamplingParams(
        logit_bias={5: Fraction(199, 2)}, top_p=Fraction(1, 2), min_p=np.float16(0)
    )
    assert completion(tiny_llm, "a", params).token_ids == [5] * 16


def test_using_the_tokenizer_leaves_prompts_alone(tiny_llm):
    tiny_llm.get_tokenizer()("a b c", truncation=True, max_length=2)
    assert len(generate(tiny_llm, "zzzzz", greedy())[0].prompt_token_ids) == 6


@pytest.mark.parametrize("prompts", [None, 5, b"", [[[1, 2]]], [[]], [0.5]])
def test_what_is_no_prompt_is_refused_by_name(tiny_llm, prompts):
    with pytest.raises(ValueError, match=r"^prompt "):
        generate(tiny_llm, prompts, greedy())


def test_the_window_can_be_filled_to_its_last_token(tiny_llm):
    assert len(completion(tiny_llm, prompt(509), greedy(max_tokens=None)).token_ids) == 3
    [scored] = generate(tiny_llm, prompt(512), greedy(max_tokens=0, prompt_logprobs=0))
    assert len(scored.prompt_logprobs) == 512


def test_token_ids_may_be_an_array(tiny_llm):
    as_array = {"prompt_token_ids": np.array(prompt(7)["prompt_token_ids"])}
    first, second = token_ids(generate(tiny_llm, [prompt(7), as_array], greedy()))
    assert first == second


def test_a_chat_has_one_bos_as_a_plain_prompt_has(tiny_llm):
    conversation = [{"role": "user", "content": "hi"}]
    outputs = tiny_llm.chat([conversation, conversation], greedy(), use_tqdm=False)
    for output in [*outputs, *generate(tiny_llm, "hi", greedy())]:
        assert output.prompt_token_ids[0] == BOS
        assert output.prompt_token_ids.count(BOS) == 1


def test_salts_and_resets_keep_prefixes_apart(tiny_llm):
    def cached(**extra):
        return generate(tiny_llm, prompt(40, seed=17) | extra, greedy())[0].num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 32, 0, 32]
    assert tiny_llm.reset_prefix_cache()
    assert cached() == 0


def test_threads_share_an_engine(tiny_llm):
    prompts = [prompt(10 + seed, seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        apart = pool.map(lambda one: generate(tiny_llm, one, greedy())[0], prompts)
    assert token_ids(apart) == token_ids(generate(tiny_llm, prompts, greedy()))


def test_closing_frees_every_array_and_refuses_further_work(tiny_folder):
    before = len(jax.live_arrays())
    with LLM(tiny_folder) as llm:
        generate(llm, "a", greedy())
        assert len(jax.live_arrays()) > before
    assert len(jax.live_arrays()) == before
    with pytest.raises(EngineStoppedError):
        generate(llm, "a", greedy())


def test_a_failed_step_reaches_the_caller(tiny_folder, monkeypatch):
    with LLM(tiny_folder) as llm:
        monkeypatch.setattr(llm._core.engine.runner, "launch", lambda plan: 1 / 0)
        with pytest.raises(EngineStoppedError, match="ZeroDivisionError"):
            generate(llm, "a", greedy())


def test_dummy_weights_need_only_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with LLM(tmp_path, load_format="dummy") as llm:
        assert len(completion(llm, prompt(3), greedy(ignore_eos=True)).token_ids) == 16
        with pytest.raises(ValueError, match="tokenizer"):
            generate(llm, "text", greedy())


def test_the_generation_config_supplies_defaults_and_stop_ids(tmp_path):
    options = {"temperature": 0.3, "top_k": 7, "max_new_tokens": 5, "eos_token_id": [2, 9]}
    (write_tiny_model(tmp_path) / "generation_config.json").write_text(json.dumps(options))
    with LLM(tmp_path) as llm:
        expected = SamplingParams(temperature=0.3, top_k=7, max_tokens=5)
        assert llm.get_default_sampling_params() == expected
    with LLM(tmp_path, generation_config="vllm") as llm:
        assert llm.get_default_sampling_params() == SamplingParams()
        assert completion(llm, prompt(3), greedy(logit_bias={9: 100})).token_ids == [9]


def test_the_seed_setting_decides_unseeded_requests(tiny_folder):
    def run(seed):
        with LLM(tiny_folder, seed=seed) as llm:
            return token_ids(generate(llm, ["a", "a"], SamplingParams()))

    first = run(1)
    assert first[0] != first[1]
    assert first == run(1) != run(2)


def test_without_a_compiler_one_line_says_so_and_xla_serves(tiny_folder, tmp_path):
    script = f"from jaxserve import LLM; print(LLM({str(tiny_folder)!r})._core.engine.runner.model)"
    environment = {"CXX": "no-such-compiler", "JAXSERVE_CACHE_DIR": str(tmp_path)}
    result = run_python(script, environment)
    assert result.stderr.count("Serving on plain XLA") == 1
    assert "XlaAttention" in result.stdout


def test_importing_creates_no_array_and_loads_no_web_framework():
    run_python(
        "import sys, jax, jaxserve\n"
        "assert not jax._src.xla_bridge.backends_are_initialized()\n"
        "assert not {'fastapi', 'pydantic', 'transformers'} & set(sys.modules)"
    )


def run_python(script, environment=None):
    command = [sys.executable, "-c", script]
    environment = os.environ | (environment or {})
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result
