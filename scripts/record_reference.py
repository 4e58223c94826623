"""Records what transformers computes in float32, so that the tests need no torch.

Run it from the repository's root, in an environment with torch, transformers and peft:

    python -m scripts.record_reference [NARROWED FAMILY ...]

Given some names, it records only those families.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.numpy import load_file

from tests import narrowed_families as narrowed
from tests.tiny_adapters import ADAPTERS, write_adapter
from tests.tiny_families import FAMILIES
from tests.tiny_model import CONFIG, SPECIAL_TOKENS, write_tiny_model

FOLDER = Path(__file__).parents[1] / "tests" / "reference"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_TOP = 3

LIGHTHOUSE = (
    "The lighthouse on Gull Rock was built in 1871, after three ships were lost there in a single "
    "winter. Its first keeper, Martha Quill, climbed the 112 steps every evening to light the "
    "lamp, and wrote down each vessel that passed in a green notebook."
)
HISTORY = (
    "For forty years the tower burned whale oil, and then kerosene, which came by boat twice a "
    "month when the weather allowed. A great storm in 1903 broke the lens and swept away the "
    "boathouse, the hens and most of the garden. The village raised the money for a new lens by "
    "selling smoked herring at the autumn fair, and it arrived from Paris in nineteen wooden "
    "crates. Electricity reached the rock in 1934. The last keeper left in 1987, when the light "
    "was made automatic, and the cottage stood empty until a group of teachers turned it into a "
    "museum. Today visitors cross at low tide to see the lens, the fog bell and the notebooks, "
    "which fill a whole shelf. The thing that most of them remember afterwards is"
)
TEXTS = {
    "short": "The capital of France is",
    "one_token": "Once",
    "code": "def fibonacci(n):\n    ",
    "long": f"A short history. {LIGHTHOUSE} {HISTORY}",
    "shared_first": f"{LIGHTHOUSE}\nQuestion: Who was the first keeper?\nAnswer:",
    "shared_second": f"{LIGHTHOUSE}\nQuestion: Why was it built?\nAnswer:",
}
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]

TINY_PROMPT_LENGTHS = (1, 5, 16, 37, 90)
TINY_MARGIN = 0.3
"""Least lead of each greedy token: far more than bfloat16's rounding can make up."""

NARROWED_MARGIN = 0.02
"""These are decoded in float32 alone."""

Case = dict[str, Any]


@torch.no_grad()
def record(model: Any, prompt: list[int], num_tokens: int) -> Case:
    """Decodes greedily, past any EOS. Each step reads the whole text anew: there is no KV cache."""
    token_ids, steps = list(prompt), []
    for _ in range(num_tokens):
        logits = model(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0]
        steps.append(logits.double().log_softmax(-1))
        token_ids.append(int(logits[-1].argmax()))
    scored = steps[0][range(len(prompt) - 1), prompt[1:]]
    top = torch.stack([logprobs[-1] for logprobs in steps]).topk(NUM_TOP)
    return {
        "prompt_token_ids": prompt,
        "prompt_logprobs": scored.round(decimals=6).tolist(),
        "token_ids": token_ids[len(prompt) :],
        "top_token_ids": top.indices.tolist(),
        "top_logprobs": top.values.round(decimals=6).tolist(),
    }


def record_smollm() -> dict[str, Case]:
    model, tokenizer = load(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    return {
        name: {"prompt": text} | record(model, tokenizer.encode(text, add_special_tokens=False), 20)
        for name, text in (TEXTS | {"chat": chat}).items()
    }


def record_tiny(
    model: Any, lengths: tuple[int, ...], prefix: str = "", margin: float = TINY_MARGIN
) -> dict[str, Case]:
    cases, rng = {}, random.Random(0)
    for length in lengths:
        while (name := f"{prefix}length_{length}") not in cases:
            prompt = rng.choices(range(len(SPECIAL_TOKENS), CONFIG["vocab_size"]), k=length)
            case = record(model, prompt, 8)
            if all(best - second > margin for best, second, *_ in case["top_logprobs"]):
                cases[name] = case
    return cases


def record_families(folder: Path) -> tuple[dict[str, Case], dict[str, Any]]:
    """Also each family's config, as transformers 5 writes it."""
    cases, configs = dict[str, Case](), {}
    for name, options in FAMILIES.items():
        model = load(write_tiny_model(folder / name, **options))
        cases |= record_tiny(model, (20, 90), f"{name}/")
        configs[name] = json.loads(model.config.to_json_string())
    return cases, configs


def record_narrowed(folder: Path, name: str) -> None:
    """First the shapes that transformers and PEFT save, and then the results of seeded values."""

    def shapes(path: Path) -> dict[str, Any]:
        return {key: tensor.shape for key, tensor in load_file(path).items()}

    (folder := folder / name).mkdir()
    (folder / "config.json").write_text(json.dumps(narrowed.NARROWED[name]))
    config = transformers.AutoConfig.from_pretrained(folder)
    blank = getattr(transformers, config.architectures[0])(config)
    blank.save_pretrained(folder / "blank")
    tensors: dict[str, Any] = {name: shapes(folder / "blank" / "model.safetensors")}
    if name in narrowed.ADAPTED:
        peft.get_peft_model(blank, _on_every_product(blank)).save_pretrained(folder / "blank")
        lora = json.loads((folder / "blank" / "adapter_config.json").read_text())
        saved = shapes(folder / "blank" / "adapter_model.safetensors")
        tensors[f"{name}/lora"] = [{key: value for key, value in lora.items() if value}, saved]
    update("tensors", tensors)
    narrowed.recorded.cache_clear()

    model = load(narrowed.write_family(folder, name))
    cases = record_tiny(model, (20, 90), f"{name}/", NARROWED_MARGIN)
    update("family_configs", {name: json.loads(model.config.to_json_string())})
    if name in narrowed.ADAPTED:
        path = narrowed.write_family_adapter(folder / "adapter", name)
        adapted = peft.PeftModel.from_pretrained(model, path)
        cases |= record_tiny(adapted, (37,), f"{name}+lora/", NARROWED_MARGIN)
    update("families", cases)


def _on_every_product(model: Any) -> Any:
    inside = {name: module for name, module in model.named_modules() if ".layers." in name}
    linear = {name for name, module in inside.items() if isinstance(module, torch.nn.Linear)}
    stacks = {name for name, parameter in model.named_parameters() if parameter.ndim == 3}
    modules = {name.rpartition(".")[2] for name in linear if "router" not in name}
    if model.config.model_type == "nemotron_h":  # PEFT refuses it, as Mamba's kernels skip it.
        modules.discard("out_proj")
    experts = {"experts." + name.rpartition(".")[2] for name in stacks if ".experts." in name}
    targets = {"target_modules": sorted(modules), "target_parameters": sorted(experts) or None}
    return peft.LoraConfig(r=4, lora_alpha=3, task_type="CAUSAL_LM", **targets)


def record_adapters(folder: Path) -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for name in ADAPTERS:
        base, path = load(write_tiny_model(folder / "base")), write_adapter(folder / name, name)
        cases |= record_tiny(peft.PeftModel.from_pretrained(base, path), (37,), f"{name}/")
    return cases


def load(name: str | Path) -> Any:
    [architecture] = transformers.AutoConfig.from_pretrained(name).architectures
    model, faults = getattr(transformers, architecture).from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(faults.values()), faults
    return model


def write(name: str, cases: dict[str, Case]) -> None:
    """One case a line, so that a diff shows which of them changed."""
    source = f"transformers {transformers.__version__}, torch {torch.__version__}, float32"
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(case)}" for key, case in cases.items())
    (FOLDER / f"{name}.json").write_text(f'{{"source": "{source}", "cases": {{\n{lines}\n}}}}\n')


def update(name: str, cases: dict[str, Any]) -> None:
    path = FOLDER / f"{name}.json"
    write(name, (json.loads(path.read_text())["cases"] if path.exists() else {}) | cases)


def record_tiny_ones(folder: Path) -> None:
    write("tiny", record_tiny(load(write_tiny_model(folder)), TINY_PROMPT_LENGTHS))
    family_cases, family_configs = record_families(folder)
    write("families", family_cases)
    write("family_configs", family_configs)
    write("adapters", record_adapters(folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if not sys.argv[1:]:
            record_tiny_ones(Path(scratch))
            write("smollm", record_smollm())
        for family in sys.argv[1:] or narrowed.NARROWED:
            record_narrowed(Path(scratch), family)
