"""Quantises a tiny random model with the tools that publishers use, for `tests/quantization`.

Beside each checkpoint go the logprobs that transformers gives with the tool's own dequantised
weights. It needs an environment of its own, with torch and llmcompressor:

    python scripts/record_quantised.py [NAME ...]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from auto_round import AutoRound
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier

FOLDER = Path(__file__).parents[1] / "tests/reference/quantised"
TOKEN_IDS = [(7 * n * n + 3) % 64 for n in range(24)]
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

_LINEAR = ["Linear"]
COMPRESSED: dict[str, dict[str, list[str]]] = {
    "fp8_tensor": {"FP8": _LINEAR},
    "fp8_channel": {"FP8_DYNAMIC": _LINEAR},
    "fp8_block": {"FP8_BLOCK": _LINEAR},
    "int8": {"W8A8": _LINEAR},
    "int4": {"W4A16": _LINEAR},
    "int4_asymmetric": {"W4A16_ASYM": _LINEAR},
    "nvfp4": {"NVFP4A16": _LINEAR},
    "mxfp4": {"MXFP4A16": _LINEAR},
    "mixed": {"W8A16": ["re:.*down_proj", "re:.*1.self_attn.k_proj"], "W4A16": _LINEAR},
    "experts": {"W4A16": _LINEAR},
}
ROUNDED: dict[str, tuple[str, bool]] = {"awq": ("auto_awq", False), "gptq": ("auto_gptq", True)}


def new_model(name: str) -> Any:
    torch.manual_seed(0)
    family, more = ("qwen3_moe", EXPERTS) if name == "experts" else ("llama", {})
    config = transformers.AutoConfig.for_model(family, initializer_range=0.12, **SIZES, **more)
    config.architectures = None
    return transformers.AutoModelForCausalLM.from_config(config)


def compress(name: str, source: str, folder: Path) -> Any:
    groups = {}
    for preset, targets in COMPRESSED[name].items():
        groups[preset] = scheme = preset_name_to_scheme(preset, targets)
        if scheme.weights.group_size == 128:
            scheme.weights.group_size = 32
        if scheme.weights.block_structure:
            scheme.weights.block_structure = [32, 32]
        if scheme.input_activations and scheme.input_activations.dynamic is not True:
            scheme.input_activations = None  # Their scales would need data.
    ignore = ["lm_head", "re:.*mlp.gate$"] + ["model.layers.0.self_attn.o_proj"] * (name == "mixed")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    recipe = QuantizationModifier(config_groups=groups, ignore=ignore)
    oneshot(model=model, processor=tokenizer(), recipe=recipe)
    model.save_pretrained(folder, save_compressed=True)

    options = transformers.CompressedTensorsConfig(run_compressed=False)
    dequantised = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=options
    )
    plain = new_model(name)  # One that rounds no activations.
    plain.load_state_dict({key: dequantised.state_dict()[key] for key in plain.state_dict()})
    return plain


def round_weights(name: str, source: str, folder: Path) -> Any:
    form, is_symmetric = ROUNDED[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "amp": False}
    rounder = AutoRound(
        model, tokenizer(), scheme="W4A16", group_size=32, sym=is_symmetric, **options
    )
    plain = new_model(name)
    plain.load_state_dict(rounder.quantize()[0].state_dict(), strict=False)
    with tempfile.TemporaryDirectory() as saved:
        rounder.save_quantized(saved, format=form)
        [config] = Path(saved).rglob("config.json")
        shutil.copytree(config.parent, folder)
    return plain


def tokenizer() -> Any:
    """The tools ask for one, and use it only on data."""
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def record(name: str) -> None:
    shutil.rmtree(folder := FOLDER / name, ignore_errors=True)
    with tempfile.TemporaryDirectory() as source:
        new_model(name).save_pretrained(source)
        model = (round_weights if name in ROUNDED else compress)(name, source, folder)
    for path in folder.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            path.unlink()
    ids = torch.tensor(TOKEN_IDS)
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    recorded = {"token_ids": TOKEN_IDS, "logprobs": [round(x, 6) for x in logprobs.tolist()]}
    (folder / "logprobs.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    for each in sys.argv[1:] or [*COMPRESSED, *ROUNDED]:
        record(each)
