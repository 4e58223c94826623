"""The checkpoints that `scripts/record_quantised.py` made, and others rewritten from them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

FOLDER = Path(__file__).parents[1] / "reference/quantised"
NAMES = sorted(path.name for path in FOLDER.iterdir())
_TYPES = {"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
_TYPES |= {"F32": "f4", "F16": "f2", "I64": "i8", "I32": "i4", "I8": "i1", "U8": "u1"}


def logprobs_of(name):
    return json.loads((FOLDER / name / "logprobs.json").read_text())


def load(folder):
    tensors = {
        name: np.frombuffer(own["data"], _TYPES[own["dtype"]]).reshape(own["shape"])
        for name, own in deserialize((folder / "model.safetensors").read_bytes())
    }
    return json.loads((folder / "config.json").read_text()), tensors


def save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: own.copy() for name, own in tensors.items()}, folder / "model.safetensors")
    return folder


def with_activation_order(folder, shares_order=True):
    """The GPTQ one, with each input moved, and still in its group."""
    config, tensors = load(FOLDER / "gptq")
    config["quantization_config"]["desc_act"] = True
    shifts = 4 * np.arange(8, dtype=np.int32)[:, None]
    for number, name in enumerate(sorted(n for n in tensors if n.endswith("qweight"))):
        words = tensors[name]
        codes = (words[:, None] >> shifts & 15).reshape(-1, words.shape[1])
        order = np.random.default_rng(0 if shares_order else number).permutation(len(codes))
        tensors[name] = (codes[order].reshape(len(words), 8, -1) << shifts).sum(1, dtype=np.int32)
        tensors[name.replace("qweight", "g_idx")] = (order // 32).astype(np.int32)
    return save(folder, config, tensors)
