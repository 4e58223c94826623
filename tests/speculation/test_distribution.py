"""Sampled output follows the target's distribution, whatever was drafted."""

from collections import Counter

import numpy as np

from jaxserve import SamplingParams
from jaxserve.ops.cpu import CpuChoice
from tests.engine.helpers import generate, prompt
from tests.speculation import checkpoints as kinds
from tests.speculation import dense

TOP_K, TEMPERATURE, SAMPLES = 3, 3, 1000
CRITICAL = 61  # Of chi-squared with 26 degrees of freedom, at 1 in 10,000.


def chances(target, text, length):
    """Of every continuation, by the dense model."""
    if length == 0:
        return {(): 1}
    logits = dense.draft_model(None, target.weights, text, [None])[0]
    best = np.argsort(-logits)[:TOP_K].tolist()
    weights = np.exp(logits[best] / TEMPERATURE)
    return {
        (token, *rest): share * chance
        for token, share in zip(best, weights / weights.sum(), strict=True)
        for rest, chance in chances(target, [*text, token], length - 1).items()
    }


def chi_squared(target, folder):
    """The first token comes from the prefill, and the next two are checked against drafts."""
    params = SamplingParams(n=SAMPLES, seed=0, top_k=TOP_K, temperature=TEMPERATURE, max_tokens=4)
    with target.engine(kinds.write_drafter(kinds.draft_model, folder, None).setting) as llm:
        [output] = generate(llm, prompt(3, seed=1), params)
    assert sum(accepted for _, accepted in llm.outcomes) > SAMPLES / 10
    counts = Counter(tuple(sample.token_ids[:3]) for sample in output.outputs)
    expected = chances(target, output.prompt_token_ids, 3)
    return sum((counts[text] - SAMPLES * p) ** 2 / (SAMPLES * p) for text, p in expected.items())


def test_samples_follow_the_target(target, tmp_path):
    assert chi_squared(target, tmp_path) < CRITICAL


def test_a_bias_toward_the_drafts_would_show(target, tmp_path, monkeypatch, nothing_stored):
    verify = CpuChoice.verify

    def lenient(self, logits, temperature, cutoff, keys, drafts, live):
        bonus = (np.arange(logits.shape[1])[None] == drafts[:, None]) * (logits >= cutoff[:, None])
        return verify(self, logits + TEMPERATURE * bonus, temperature, cutoff, keys, drafts, live)

    monkeypatch.setattr(CpuChoice, "verify", lenient)
    assert chi_squared(target, tmp_path) > CRITICAL
