"""Seeded LoRA adapters for the tiny model, as PEFT saves them."""

import json
from pathlib import Path

from safetensors.numpy import save_file

from tests.tiny_model import CONFIG, random_tensor, tiny_tensors

EVERY = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTERS: dict[str, dict] = {
    "every": {"r": 16, "lora_alpha": 8, "target_modules": EVERY},
    "rank_stabilised": {"r": 3, "lora_alpha": 2, "use_rslora": True}
    | {"target_modules": ["q_proj", "v_proj"]},
    "patterned": {"r": 4, "lora_alpha": 4, "target_modules": ["up_proj", "o_proj"]}
    | {"rank_pattern": {"o_proj": 8}, "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 1}},
}


def adapter_tensors(name: str, model: dict = CONFIG) -> dict:
    options, tensors = ADAPTERS[name], {}
    for key, matrix in tiny_tensors(model).items():
        module = key.removesuffix(".weight")
        if (kind := module.rpartition(".")[2]) in options["target_modules"]:
            rank = options.get("rank_pattern", {}).get(kind, options["r"])
            for side, shape in (("A", (rank, matrix.shape[1])), ("B", (len(matrix), rank))):
                path = f"base_model.model.{module}.lora_{side}.weight"
                tensors[path] = random_tensor(name + path, shape, 0.75)
    return tensors


def write_adapter(
    folder: Path, name: str, model: dict = CONFIG, tensors: dict | None = None, **options: object
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM"} | ADAPTERS[name] | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors or adapter_tensors(name, model), folder / "adapter_model.safetensors")
    return folder
