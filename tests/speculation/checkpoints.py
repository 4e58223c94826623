"""Tiny drafters in their published layouts, and a MiMo-style target that suits them all."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from tests.speculation import dense
from tests.tiny_model import CONFIG, random_tensor, tiny_tensors, write_tiny_model

WIDTH, VOCABULARY, REDUCED = 128, 512, 400
PLAIN = CONFIG | {"rope_scaling": None}
WINDOWED = {"sliding_window": 8, "use_sliding_window": True}
TARGET = PLAIN | {
    "architectures": ["MiMoForCausalLM"],
    "model_type": "mimo",
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": 512,
    "max_window_layers": 4,
}


class Drafter(NamedTuple):
    setting: dict
    reference: Callable
    """From (text, drafts) to each draft's logits."""


def tensors_of(seed, shapes):
    gains = {"lm_head": 3, "embed_tokens": WIDTH**0.5}
    return {
        f"{name}.weight": random_tensor(seed + name, shape, gains.get(name, 1))
        for name, shape in shapes.items()
    }


def layer_shapes(prefix, inputs=WIDTH, head_norms=False):
    shapes = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (256, inputs),
        "self_attn.k_proj": (128, inputs),
        "self_attn.v_proj": (128, inputs),
        "self_attn.o_proj": (WIDTH, 256),
        "mlp.gate_proj": (256, WIDTH),
        "mlp.up_proj": (256, WIDTH),
        "mlp.down_proj": (WIDTH, 256),
    }
    if head_norms:
        shapes |= {"self_attn.q_norm": (64,), "self_attn.k_norm": (64,)}
    return {prefix + name: shape for name, shape in shapes.items()}


def reduced_vocabulary():
    kept = np.sort(np.random.RandomState(0).permutation(VOCABULARY)[:REDUCED])
    return {"d2t": kept - np.arange(REDUCED), "t2d": np.isin(np.arange(VOCABULARY), kept)}


def write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def write_target(folder):
    prefix = "model.mtp_layers.0."
    shapes = layer_shapes(prefix) | {f"{prefix}input_proj": (WIDTH, 2 * WIDTH)}
    shapes |= {f"{prefix}{name}_layernorm": (WIDTH,) for name in ("token", "hidden", "final")}
    tensors = tiny_tensors(TARGET) | tensors_of("mtp", shapes)
    for name, size in (("q", 256), ("k", 128), ("v", 128)):
        tensors[f"{prefix}self_attn.{name}_proj.bias"] = random_tensor(name, (size,), 1) - 1
    write(write_tiny_model(folder, tokenizer=True, **TARGET), TARGET, tensors)
    return dense.Weights(tensors)


def eagle3(folder):
    """As SafeAILab and SpecForge write it: the method is left to be guessed."""
    config = PLAIN | {
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 1,
        "draft_vocab_size": REDUCED,
    }
    shapes = layer_shapes("midlayer.", 2 * WIDTH) | {
        "midlayer.hidden_norm": (WIDTH,),
        "norm": (WIDTH,),
    }
    shapes |= {"fc": (WIDTH, 3 * WIDTH), "lm_head": (REDUCED, WIDTH)}
    tensors = tensors_of("eagle3", shapes) | reduced_vocabulary()
    return (
        {"model": write(folder, config, tensors)},
        tensors,
        partial(dense.eagle3, aux_layers=(2, 2, 1)),
    )


def eagle3_specforge(folder):
    """It counts the layers whose outputs it reads, and its `norm_output` is before the logits."""
    setting, tensors, _ = eagle3(folder)
    config = json.loads((folder / "config.json").read_text()) | {
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
        "norm_output": False,
        "sliding_window": 8,
        "use_sliding_window": False,
    }
    write(folder, config, tensors)
    return setting, tensors, partial(dense.eagle3, aux_layers=(1, 2, 3), norm_logits=False)


def eagle3_windowed(folder):
    """As speculators trains one by default."""
    setting, tensors, reference = eagle3_speculators(folder)
    config = json.loads((folder / "config.json").read_text())
    config["transformer_layer_config"] |= WINDOWED | {"layer_types": ["sliding_attention"]}
    write(folder, config, tensors)
    return setting, tensors, partial(reference, window=WINDOWED["sliding_window"])


def eagle3_speculators(folder):
    """The wrapped format, with its own embedding and every switch on."""
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "transformer_layer_config": PLAIN | {"num_hidden_layers": 1, "model_type": "qwen3"},
        "draft_vocab_size": VOCABULARY,
        "eagle_aux_hidden_state_layer_ids": [3, 1],
        **dict.fromkeys(("norm_before_fc", "fc_norm", "norm_output"), True),
    }
    shapes = layer_shapes("layers.0.", 2 * WIDTH, head_norms=True)
    shapes |= dict.fromkeys(("layers.0.hidden_norm", "norm", "fc_norm.0", "fc_norm.1"), (WIDTH,))
    shapes |= dict.fromkeys(("lm_head", "embed_tokens"), (VOCABULARY, WIDTH))
    tensors = tensors_of(
        "speculators", shapes | {"fc": (WIDTH, 2 * WIDTH), "input_norm": (2 * WIDTH,)}
    )
    reference = partial(
        dense.eagle3,
        aux_layers=(3, 1),
        prefix="layers.0.",
        norm_before_residual=True,
        norm_output=True,
    )
    return {"method": "eagle3", "model": write(folder, config, tensors)}, tensors, reference


def dflash(folder):
    options = {"mask_token_id": 7, "target_layer_ids": [0, 3]}
    config = PLAIN | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dflash_config": options,
    }
    shapes = layer_shapes("layers.0.", head_norms=True) | layer_shapes("layers.1.", head_norms=True)
    tensors = tensors_of(
        "dflash", shapes | {"fc": (WIDTH, 2 * WIDTH), "hidden_norm": (WIDTH,), "norm": (WIDTH,)}
    )
    reference = partial(dense.dflash, layer_outputs=(0, 3), mask=7)
    return {"model": write(folder, config, tensors)}, tensors, reference


def dflash_speculators(folder):
    """The wrapped format counts the layers whose inputs it reads."""
    _, tensors, reference = dflash(folder)
    config = {
        "speculators_model_type": "dflash",
        "transformer_layer_config": PLAIN | {"model_type": "qwen3"},
        "aux_hidden_state_layer_ids": [1, 4],
        "mask_token_id": 7,
        "block_size": 4,
    }
    return {"model": write(folder, config, tensors)}, tensors, reference


def dflash_windowed(folder):
    setting, tensors, reference = dflash_speculators(folder)
    config = json.loads((folder / "config.json").read_text())
    config["transformer_layer_config"] |= WINDOWED | {"layer_types": ["sliding_attention"] * 2}
    write(folder, config, tensors)
    return setting, tensors, partial(reference, window=WINDOWED["sliding_window"])


def mtp(folder):
    return {"method": "mtp"}, {}, dense.mtp


def draft_model(folder):
    """It has the target's embedding and head, so the two often agree."""
    write_tiny_model(folder, **PLAIN)
    return {"method": "draft_model", "model": str(folder)}, tiny_tensors(PLAIN), dense.draft_model


def ngram(folder):
    return {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}, {}, dense.mtp


def write_drafter(kind, folder, target):
    setting, tensors, reference = kind(folder)
    fixed = {"num_speculative_tokens": 3, "adaptive": False}
    return Drafter(fixed | setting, partial(reference, target, dense.Weights(tensors)))
