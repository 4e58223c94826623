"""Random LoRA adapters, in PEFT's format."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jaxserve.models.peft import CONFIG_FILE, WEIGHTS_FILE
from jaxserve.models.spec import ModelSpec
from jaxserve.runner.adapters import adapted_shapes


def write_random_adapter(folder: Path, spec: ModelSpec, rank: int, seed: int) -> Path:
    """On every linear layer, and small enough to leave the model's activations as large."""
    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(spec.num_layers):
        for matrix, (outputs, inputs) in adapted_shapes(spec).items():
            if matrix in spec.layer_shapes(layer):
                module = spec.family.tensor_name(f"layers.{layer}.{matrix}").removesuffix(".weight")
                for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    values = rng.standard_normal(shape, np.float32) * 0.2 * shape[1] ** -0.5
                    tensors[f"base_model.model.{module}.lora_{side}.weight"] = values
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS_FILE)
    return folder
