"""What scripts that were written for vLLM's `LLM` rely on."""

import pytest

from jaxserve import LLM, BeamSearchParams, SamplingParams, TextPrompt, TokensPrompt
from jaxserve.errors import RequestError, StartupError
from tests.research.conftest import SIZES


def test_keywords_that_mean_nothing_here_are_accepted(tiny_folder):
    idle = {"trust_remote_code": True, "enforce_eager": True, "enable_sleep_mode": True}
    idle |= {"disable_log_stats": True, "swap_space": 0, "cpu_offload_gb": 0.0}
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
