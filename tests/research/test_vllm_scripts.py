"""What scripts that were written for vLLM's `LLM` rely on."""

from contextlib import closing
from dataclasses import asdict

import pytest

from jaxserve import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    BeamSearchParams,
    EngineArgs,
    FlexibleArgumentParser,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)
from jaxserve.errors import RequestError, StartupError
from tests.research.conftest import SIZES, result, run


def test_keywords_that_mean_nothing_here_are_accepted(tiny_folder):
    idle = {"trust_remote_code": True, "enforce_eager": True, "enable_sleep_mode": True}
    idle |= {"disable_log_stats": True, "swap_space": 0, "cpu_offload_gb": 0.0}
    idle |= {"model_impl": "vllm", "enable_extensible_kv_cache": False}
    with LLM(tiny_folder, **SIZES, **idle) as llm:
        assert not llm.is_sleeping
    with pytest.raises(StartupError, match="pipeline_parallel_size 2 is not supported"):
        LLM(tiny_folder, pipeline_parallel_size=2)
    with pytest.raises(StartupError, match="kv_transfer_config is not implemented"):
        LLM(tiny_folder, kv_transfer_config={"kv_role": "kv_both"})


def test_a_reply_that_would_pass_the_window_ends_there(llm):
    window, params = llm._inputs.max_model_len, SamplingParams(max_tokens=10**6, ignore_eos=True)
    [output] = llm.generate(TokensPrompt(prompt_token_ids=[5] * (window - 3)), params)
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (3, "length")
    with pytest.raises(RequestError, match="prompt is too long"):
        llm.generate(TokensPrompt(prompt_token_ids=[5] * window), params)


def test_beams_are_the_best_continuations_of_the_best_beginnings(llm):
    def likeliest(ids):
        [output] = llm.generate([ids], SamplingParams(temperature=0, max_tokens=1, logprobs=3))
        return [(own.logprob, token) for token, own in output.outputs[0].logprobs[0].items()]

    prompts = [TokensPrompt(prompt_token_ids=[5, 6, 7]), TextPrompt(prompt="Hi")]
    first, second = llm.beam_search(prompts, BeamSearchParams(3, 2, ignore_eos=True))
    paths = [
        (one + two, [5, 6, 7, token, after])
        for one, token in likeliest([5, 6, 7])
        for two, after in likeliest([5, 6, 7, token])
    ]
    totals, tokens = zip(*sorted(paths, reverse=True)[:3], strict=True)
    assert [beam.tokens for beam in first.sequences] == list(tokens)
    assert [beam.cum_logprob for beam in first.sequences] == pytest.approx(totals, abs=1e-3)
    assert ["Hi" in beam.text for beam in second.sequences] == [True] * 3


def test_a_beam_that_ends_is_kept_and_not_continued(llm, monkeypatch):
    [output] = llm.generate([[5, 6, 7]], SamplingParams(temperature=0, max_tokens=1))
    monkeypatch.setattr(
        llm._inputs, "eos_token_ids", frozenset(ending := output.outputs[0].token_ids)
    )
    [found] = llm.beam_search([[5, 6, 7]], BeamSearchParams(2, 4, length_penalty=0))
    assert (found.sequences[0].tokens[3:], found.sequences[0].finish_reason) == (ending, "stop")


def test_a_scripts_own_parser_gives_the_engines_settings(tiny_folder):
    parser = FlexibleArgumentParser()
    group = EngineArgs.add_cli_args(parser.add_argument_group("engine"))
    group.set_defaults(model=str(tiny_folder))
    flags = [f"--{name}={value}" for name, value in SIZES.items()]
    flags += ["--max-model-len", "0.1k", "--enforce-eager", "--no-enable-prefix-caching"]
    given = parser.parse_args(flags)
    with LLM(**vars(given)) as llm:
        assert llm.llm_engine.model_config.max_model_len == 100
    given.own_flag = 1
    expected = EngineArgs(str(tiny_folder), max_model_len=100, enable_prefix_caching=False, **SIZES)
    assert EngineArgs.from_cli_args(given) == expected == EngineArgs(**asdict(expected))


def test_an_engine_is_made_from_its_arguments(tiny_folder):
    arguments = AsyncEngineArgs(model=tiny_folder, enforce_eager=True, max_model_len=64, **SIZES)
    with closing(AsyncLLM.from_engine_args(arguments)) as llm:
        assert llm.llm_engine.model_config.max_model_len == 64


def test_a_trainer_wakes_the_weights_then_writes_them_then_wakes_the_pool(llm):
    params, before = llm.params, result(run(llm))
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.update_weights(params)
    assert llm.is_sleeping
    with pytest.raises(RequestError, match="tags"):
        llm.wake_up(tags=["all"])
    llm.wake_up(tags=["kv_cache"])
    assert result(run(llm)) == before
