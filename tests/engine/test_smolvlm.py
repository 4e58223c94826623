"""SmolVLM's real weights, against transformers."""

import json
from pathlib import Path

import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config import EngineConfig
from jaxserve.engine.image_inputs import expand_placeholders
from jaxserve.engine.startup import describe_model
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.vision.registry import read_vision
from tests.smolvlm_cases import CASES, SMOLVLM, UNSPLIT

RECORDED = Path(__file__).parents[1] / "reference" / "smolvlm.json"


def test_a_picture_is_split_as_transformers_splits_it():
    files, config_json, spec = describe_model(config := EngineConfig(model=SMOLVLM))
    vision, tokenizer = (
        read_vision(config, files.folder, config_json, spec),
        Tokenizer(files.folder),
    )
    for name, (text, images) in CASES.items():
        prompt, _ = expand_placeholders(
            vision.preprocessor, tokenizer, tokenizer.encode(text), images, lambda count: None
        )
        assert prompt == json.loads(RECORDED.read_text())[name]["split_prompt"]


@pytest.mark.slow
@pytest.mark.optimised
def test_prompts_and_greedy_output_equal_those_of_transformers():
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 32, "max_num_seqs": 2}
    llm = LLM(SMOLVLM, dtype="float32", mm_processor_kwargs=UNSPLIT, **sizes)
    prompts = [{"prompt": text, "multi_modal_data": {"image": own}} for text, own in CASES.values()]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=10, logprobs=0))
    llm.close()
    for output, expected in zip(outputs, json.loads(RECORDED.read_text()).values(), strict=True):
        (reply,) = output.outputs
        assert list(output.prompt_token_ids) == expected["prompt"]
        assert list(reply.token_ids) == expected["output"]
        found = [top[n].logprob for top, n in zip(reply.logprobs, reply.token_ids, strict=True)]
        assert found == pytest.approx(expected["logprobs"], abs=1e-3)
