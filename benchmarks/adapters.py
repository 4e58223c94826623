"""Random LoRA adapters, in PEFT's format."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jaxserve.models.spec import ModelSpec
from jaxserve.weights.peft import CONFIG_FILE, WEIGHTS_FILE


def write_random_adapter(folder: Path, spec: ModelSpec, rank: int, seed: int) -> Path:
    """On every dense product, and small enough to leave the model's activations as large."""
    rng, tensors = np.random.default_rng(seed), {}
    for matrix in spec.adapted_matrices:
        if not matrix.has_experts:
            module, (outputs, inputs) = spec.tensor_name(matrix.tensor), matrix.shape
            for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = rng.standard_normal(shape, np.float32) * 0.2 * shape[1] ** -0.5
                name = f"base_model.model.{module.removesuffix('.weight')}.lora_{side}.weight"
                tensors[name] = values
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS_FILE)
    return folder
