"""Records what transformers makes of prompts with images, in float32, for the small checkpoints.

Run it as `record_reference`, with Pillow installed too:

    python -m scripts.record_image_families
"""

import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.numpy import load_file

from scripts.record_reference import NUM_TOP, Case, load, write
from tests import image_families as families

NUM_TOKENS = 20  # Past the end of a block, where a test may preempt.


def saved_shapes(folder: Path, family: str) -> dict[str, Any]:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(families.CONFIGS[family]))
    config = transformers.AutoConfig.from_pretrained(folder)
    getattr(transformers, config.architectures[0])(config).save_pretrained(folder)
    return {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}


def processor_of(folder: Path, family: str) -> Any:
    images: Any
    if family == "gemma3":
        marks = dict(
            zip(("boi_token", "eoi_token", "image_token"), families.GEMMA_MARKS, strict=True)
        )
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
            folder, extra_special_tokens=marks
        )
        images = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
        length = families.CONFIGS[family]["mm_tokens_per_image"]
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=length)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    # It would insist on a processor for videos, which needs torchvision.
    with mock.patch.object(transformers.Qwen3VLProcessor, "check_argument_for_proper_class"):
        return transformers.Qwen3VLProcessor(images, tokenizer)


@torch.no_grad()
def record(model: Any, processor: Any, prompt: dict[str, Any]) -> Case:
    images = prompt["multi_modal_data"]["image"]
    inputs = processor(text=[prompt["prompt"]], images=[images], return_tensors="pt")
    ids = inputs["input_ids"][0].tolist()
    scored = model(**inputs).logits[0].double().log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=NUM_TOKENS,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    top = torch.cat(output.logits).double().log_softmax(-1).topk(NUM_TOP)
    return {
        "prompt_token_ids": ids,
        "prompt_logprobs": scored.round(decimals=4).tolist(),
        "token_ids": output.sequences[0, len(ids) :].tolist(),
        "top_token_ids": top.indices.tolist(),
        "top_logprobs": top.values.round(decimals=5).tolist(),
    }


if __name__ == "__main__":
    cases: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for family in families.CONFIGS:
            cases[family] = saved_shapes(Path(scratch, f"{family}_blank"), family)
            folder = families.write_image_family(Path(scratch, family), family, cases[family])
            model, processor = load(folder), processor_of(folder, family)
            for name in families.PROMPTS:
                prompt = families.image_prompt(family, name)
                cases[f"{family}/{name}"] = record(model, processor, prompt)
    write("images", cases)
