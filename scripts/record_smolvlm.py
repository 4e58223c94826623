"""Records what transformers makes of SmolVLM's cases in float32, so that the tests need no torch.

python -m scripts.record_smolvlm
"""

import json
from pathlib import Path

import torch
import transformers

from tests.smolvlm_cases import CASES, SMOLVLM, UNSPLIT

PATH = Path(__file__).parents[1] / "tests" / "reference" / "smolvlm.json"


def main() -> None:
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(
        SMOLVLM, dtype=torch.float32
    )
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(SMOLVLM),
        transformers.AutoTokenizer.from_pretrained(SMOLVLM),
        image_seq_len=64,
    )
    recorded = {}
    for name, (text, images) in CASES.items():
        inputs = processor(text=text, images=images, return_tensors="pt", **UNSPLIT)
        result = model.generate(
            **inputs,
            max_new_tokens=10,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        recorded[name] = {
            "prompt": prompt,
            "split_prompt": processor(text=text, images=images)["input_ids"][0],
            "output": result.sequences[0, len(prompt) :].tolist(),
            "logprobs": [round(own.log_softmax(-1).max().item(), 5) for own in result.logits],
        }
    PATH.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
