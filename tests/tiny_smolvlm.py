"""The tiny Llama behind a tiny tower, as a checkpoint of SmolVLM. A tile is 16 tokens."""

import json
from pathlib import Path

from safetensors.numpy import save_file
from tokenizers import Tokenizer

from jaxserve.models.registry import read_spec
from jaxserve.vision.smolvlm import SmolVLMVision
from tests.tiny_model import CONFIG, _write_tokenizer, random_tensor, tiny_tensors

TAGS = ["<fake_token_around_image>", "<global-img>", "<image>"]
TAGS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
FIRST_TAG = CONFIG["vocab_size"] - len(TAGS)
IMAGE = FIRST_TAG + TAGS.index("<image>")
TILE_TOKENS = 16

SMOLVLM_CONFIG = {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "model_type": "idefics3",
    "image_token_id": IMAGE,
    "scale_factor": 2,
    "text_config": CONFIG,
    "vision_config": {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 4,
    },
}
PROCESSOR = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_tiny_smolvlm(folder: Path, has_tower: bool = True, seed: str = "", **text: int) -> Path:
    """`seed` changes the tower alone, and `text` the decoder's config."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SMOLVLM_CONFIG | {"text_config": CONFIG | text}))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    tensors = {
        n.replace("model.", "model.text_model."): t for n, t in tiny_tensors(CONFIG | text).items()
    }
    vision = SmolVLMVision.read(SMOLVLM_CONFIG, PROCESSOR, read_spec(SMOLVLM_CONFIG))
    for name, own in vision.parameters.items() if has_tower else ():
        gain = 0.1 if name.endswith("bias") else 1
        tensors[f"model.{name}"] = random_tensor(seed + name, own.shape, gain)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _write_tokenizer(folder, FIRST_TAG)
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TAGS)
    tokenizer.save(path)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
