"""The whole engine against transformers in float32, however the work is batched or interrupted."""

from dataclasses import replace

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from tests.ops.backends import PALLAS_BACKENDS, cpu_kernels, require_pallas
from tests.reference import SMOLLM_CASES, TINY_CASES
from tests.tiny_model import write_tiny_model

pytestmark = pytest.mark.optimised

# How far any logprob may be from the reference's. The worst measured are 6e-5 and 0.22.
BOUNDS = {"float32": 1e-3, "bfloat16": 0.35}
TINY_BOUND = 0.15


def generate(llm, cases, scores_prompt=False, **options):
    """The likeliest 10 are asked for, so that rounding can't push the reference's 3 out."""
    params = SamplingParams(
        temperature=0,
        max_tokens=len(cases[0].token_ids),
        ignore_eos=True,
        logprobs=10,
        prompt_logprobs=0 if scores_prompt else None,
    )
    prompts = [{"prompt_token_ids": case.prompt_token_ids} for case in cases]
    outputs = llm.generate(prompts, params, use_tqdm=False, **options)
    llm._core.engine.scheduler.check()
    return outputs


def prompt_logprobs(output):
    first, *rest = output.prompt_logprobs
    assert first is None
    return [
        top[token].logprob for top, token in zip(rest, output.prompt_token_ids[1:], strict=True)
    ]


def assert_near_reference(output, case, bound, same_tokens):
    (sample,) = output.outputs
    assert len(sample.token_ids) == len(sample.logprobs) == len(case.token_ids)
    if same_tokens:
        assert sample.token_ids == case.token_ids
    for index, top in enumerate(sample.logprobs):
        logprobs = [top[token].logprob for token in case.top_token_ids[index]]
        np.testing.assert_allclose(logprobs, case.top_logprobs[index], rtol=0, atol=bound)
        assert top[sample.token_ids[index]].logprob == max(entry.logprob for entry in top.values())
        if sample.token_ids[index] != case.token_ids[index]:
            break  # Rounding broke a near tie the other way, and the texts part here.
    if output.prompt_logprobs is not None:
        np.testing.assert_allclose(
            prompt_logprobs(output), case.prompt_logprobs, rtol=0, atol=bound
        )


class Subject:
    """One engine serves every test of a type, since compiling takes most of their time."""

    def __init__(self, llm, dtype):
        self.llm, self.dtype, self.scheduler = llm, dtype, llm._core.engine.scheduler
        # Scoring a prompt computes all of it, so none of these starts from the cache.
        self.alone = {name: generate(llm, [case], True)[0] for name, case in SMOLLM_CASES.items()}

    def check(self, name, output):
        is_float32 = self.dtype == "float32"
        assert_near_reference(output, SMOLLM_CASES[name], BOUNDS[self.dtype], is_float32)
        if not is_float32:  # The CPU kernels give the same bits in any batch.
            assert output.outputs == self.alone[name].outputs
            assert output.prompt_logprobs in (None, self.alone[name].prompt_logprobs)

    def run(self, *names, scores_prompt=False, keeps_cache=False):
        assert keeps_cache or self.llm.reset_prefix_cache()
        outputs = generate(self.llm, [SMOLLM_CASES[name] for name in names], scores_prompt)
        for name, output in zip(names, outputs, strict=True):
            assert (output.prompt_logprobs is not None) == scores_prompt
            self.check(name, output)
        return outputs


@pytest.fixture(scope="module", params=["bfloat16", "float32"])
def subject(request, smollm_folder):
    """Its pool holds the prompts `shared_first` and `long` together, and not a block more."""
    if request.param == "bfloat16":
        cpu_kernels()  # Without a compiler, plain XLA would serve in their place.
    sizes = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 19, "max_model_len": 256}
    with LLM(smollm_folder, dtype=request.param, max_num_seqs=4, **sizes) as llm:
        yield Subject(llm, request.param)


@pytest.mark.parametrize("name", SMOLLM_CASES)
def test_alone(subject, name):
    assert subject.alone[name].num_cached_tokens == 0
    subject.check(name, subject.alone[name])


def test_batched(subject):
    subject.run("short", "one_token", "code", scores_prompt=True)


def test_chunked_among_decodes(subject):
    subject.run("short", "chat", "shared_second", scores_prompt=True)


def test_on_a_prefix_hit(subject):
    together = subject.run("shared_first", "shared_second")
    assert [output.num_cached_tokens for output in together] == [0, 48]
    (later,) = subject.run("shared_second", keeps_cache=True)
    assert later.num_cached_tokens == 64


@pytest.mark.parametrize(
    "names", [("long", "chat"), ("shared_first", "long")], ids=["while_decoding", "while_scoring"]
)
def test_after_preemption(subject, names):
    before = subject.scheduler.num_preemptions
    subject.run(*names, scores_prompt=True)
    assert subject.scheduler.num_preemptions > before


@pytest.mark.parametrize("subject", ["bfloat16"], indirect=True)
def test_all_prompts_whole_in_one_step(subject, smollm_folder):
    with LLM(smollm_folder, max_model_len=256, num_gpu_blocks_override=64) as llm:
        outputs = generate(llm, list(SMOLLM_CASES.values()), scores_prompt=True)
    for name, output in zip(SMOLLM_CASES, outputs, strict=True):
        subject.check(name, output)


def generate_interpreted(folder, backend, cases):
    sizes = {"max_num_batched_tokens": 64, "max_num_seqs": 2, "max_model_len": 128}
    with LLM(folder, attention_backend=backend, **sizes) as llm:
        assert llm._core.engine.runner.model.backend.attention.name == backend
        return generate(llm, cases, scores_prompt=True)


@pytest.mark.parametrize("backend", PALLAS_BACKENDS)
def test_through_a_pallas_kernel(backend, tmp_path):
    """The second prompt exceeds the budget, so its last chunk shares a step with a decode."""
    require_pallas(backend)
    cases = [TINY_CASES["length_5"], TINY_CASES["length_90"]]
    cases = [replace(case, token_ids=case.token_ids[:4]) for case in cases]
    outputs = generate_interpreted(write_tiny_model(tmp_path), backend, cases)
    for output, case in zip(outputs, cases, strict=True):
        assert_near_reference(output, case, TINY_BOUND, same_tokens=True)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("backend", PALLAS_BACKENDS)
def test_real_weights_through_every_pallas_kernel(backend, smollm_folder):
    """The cut-off's kernel runs too, since a top-k of 1 samples the greedy token."""
    require_pallas(backend)
    case = SMOLLM_CASES["short"]
    case = replace(case, token_ids=case.token_ids[:3])
    sizes = {"max_num_batched_tokens": 8, "max_num_seqs": 1, "num_gpu_blocks_override": 2}
    params = SamplingParams(top_k=1, top_p=0.9, max_tokens=3, logprobs=10, prompt_logprobs=0)
    with LLM(smollm_folder, attention_backend=backend, **sizes) as llm:
        serving = str(llm._core.engine.runner.model.backend)
        (output,) = llm.generate({"prompt_token_ids": case.prompt_token_ids}, params)
    assert serving.startswith(backend) and "triton sampling, with fused RoPE and norms" in serving
    assert_near_reference(output, case, BOUNDS["bfloat16"], same_tokens=True)
