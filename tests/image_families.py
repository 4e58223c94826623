"""Small seeded checkpoints that take images, and the prompts recorded for them.

The tensors have the names and shapes that transformers saves, as `tests/reference/images.json`
has them.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.narrowed_families import NARROWED, SIZES, seeded_tensor
from tests.tiny_families import GEMMA3
from tests.tiny_model import _write_tokenizer, random_tensor

RECORDS = Path(__file__).parent / "reference" / "images.json"
FIRST_MARK = 500
QWEN_MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
GEMMA_MARKS = ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _qwen(name, deepstack, **text):
    config = NARROWED[name]
    vision = {"depth": 3, "hidden_size": 48, "intermediate_size": 40, "num_heads": 2}
    vision |= {"out_hidden_size": 128, "patch_size": 4, "num_position_embeddings": 25}
    ids = "vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"
    return config | {
        "text_config": config["text_config"] | text,
        "vision_config": vision | {"deepstack_visual_indexes": deepstack},
        **{key: FIRST_MARK + index for index, key in enumerate(ids)},
    }


CONFIGS = {
    "qwen3_vl": _qwen("qwen3_vl", [0, 1], num_hidden_layers=3),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", [1]),
    "qwen3_5": _qwen("qwen3_5", []),
    "qwen3_5_moe": _qwen("qwen3_5_moe", []),
    "gemma3": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "tie_word_embeddings": False,
        "boi_token_index": FIRST_MARK,
        "eoi_token_index": FIRST_MARK + 1,
        "image_token_index": FIRST_MARK + 2,
        "mm_tokens_per_image": 36,  # More than its window, and than two blocks.
        "text_config": {k: v for k, v in (SIZES | GEMMA3).items() if k != "architectures"}
        | {"num_hidden_layers": 3, "head_dim": 64, "tie_word_embeddings": False},
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 48,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 48,
            "patch_size": 4,
            "vision_use_head": False,
        },
    },
}
QWEN_PREPROCESSOR = HALVES | {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 256, "longest_edge": 5120},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
}
GEMMA_PREPROCESSOR = HALVES | {
    "image_processor_type": "Gemma3ImageProcessor",
    "size": {"height": 48, "width": 48},
    "resample": 2,
    "do_pan_and_scan": None,
    "image_seq_length": 36,
}
PROMPTS = {
    "one": ("Look at this one:\n{}What is in it?", [(50, 37)]),
    "another": ("Look at this one:\n{}What is in it?", [(49, 38)]),
    "three": ("Of these, {}{} and then\n\n{}\nwhich is red?", [(9, 11), (70, 200), (64, 24)]),
}
"""By name, a text and its pictures' sizes. Qwen enlarges the least and shrinks the greatest."""


@cache
def recorded():
    return json.loads(RECORDS.read_text())["cases"]


def picture(width, height):
    noise = np.random.RandomState(width * height).randint(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.NEAREST)


def image_prompt(family, name):
    text, sizes = PROMPTS[name]
    mark = GEMMA_MARKS[0] if family == "gemma3" else "<|vision_start|><|image_pad|><|vision_end|>"
    pictures = [picture(*size) for size in sizes]
    return {"prompt": text.replace("{}", mark), "multi_modal_data": {"image": pictures}}


def write_image_family(folder, family, shapes=None):
    is_gemma = family == "gemma3"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[family]))
    preprocessor = GEMMA_PREPROCESSOR if is_gemma else QWEN_PREPROCESSOR
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    _write_tokenizer(folder, FIRST_MARK)
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(GEMMA_MARKS if is_gemma else QWEN_MARKS)
    tokenizer.add_tokens(["\n" * count for count in range(2, 6)])  # As Gemma's has.
    tokenizer.save(path)
    shapes = shapes or recorded()[family]
    tensors = {name: _tensor(family, name, tuple(shape)) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _tensor(family, name, shape):
    if "visual." in name or "vision_tower." in name:
        if len(shape) == 1:
            return random_tensor(name, shape, 1) - name.endswith("bias")
        gain = 4 if "pos" in name else 1.25
        return random_tensor(name, (shape[0], np.prod(shape[1:])), gain).reshape(shape)
    if "mm_input_projection" in name:
        return random_tensor(name, shape, 2)
    return seeded_tensor("gemma2" if family == "gemma3" else family, name, shape)
