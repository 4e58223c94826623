"""SmolVLM's real weights, against transformers."""

import json
from pathlib import Path

import pytest

from jaxserve import LLM, SamplingParams
from tests.smolvlm_cases import CASES, SMOLVLM, TWO_TILES

RECORDED = Path(__file__).parents[1] / "reference" / "smolvlm.json"


@pytest.mark.slow
@pytest.mark.optimised
def test_prompts_and_greedy_output_equal_those_of_transformers():
    sizes = {"max_model_len": 512, "max_num_batched_tokens": 128, "max_num_seqs": 2}
    llm = LLM(SMOLVLM, dtype="float32", mm_processor_kwargs=TWO_TILES, **sizes)
    prompts = [{"prompt": text, "multi_modal_data": {"image": own}} for text, own in CASES.values()]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=10, logprobs=0))
    llm.close()
    for output, expected in zip(outputs, json.loads(RECORDED.read_text()).values(), strict=True):
        (reply,) = output.outputs
        assert list(output.prompt_token_ids) == expected["prompt"]
        assert list(reply.token_ids) == expected["output"]
        found = [top[n].logprob for top, n in zip(reply.logprobs, reply.token_ids, strict=True)]
        assert found == pytest.approx(expected["logprobs"], abs=1e-3)
    assert "red" in outputs[0].outputs[0].text.lower()
