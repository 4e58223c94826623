"""Writes a small, seeded Llama checkpoint. It needs neither JAX nor torch, so both can read it.

Greedy output is varied and depends on the whole context. It never holds a special token, so it
runs to `max_tokens`. The two best logits are typically 0.6 apart, and bfloat16 swaps them at a few
positions in a hundred; the prompts in `tests/reference/tiny.json` are chosen to have no such place.
"""

import itertools
import json
import string
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

SPECIAL_TOKENS = ["<|im_start|>", "<s>", "<|im_end|>"]
BOS, EOS = 1, 2

CONFIG: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}

CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

TAGS = {"<think>": 508, "</think>": 509, "<tool_call>": 510, "</tool_call>": 511}
AGENT_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for document in documents or [] %}{{ document.text }}{% endfor %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "{{ '<|im_start|>' + m.role + '\n' + m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{{ reasoning_effort }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def write_tiny_model(
    folder: str | Path, *, tokenizer: bool = False, shards: int = 1, **config_overrides: Any
) -> Path:
    """The tokenizer puts BOS before a plain prompt, and its chat template writes one too."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | config_overrides
    _write_json(folder / "config.json", config)
    _write_weights(folder, tiny_tensors(config), shards)
    if tokenizer:
        _write_tokenizer(folder, config["vocab_size"])
        _write_json(folder / "generation_config.json", {"bos_token_id": BOS, "eos_token_id": EOS})
    return folder


def poison(folder: Path, token_id: int) -> None:
    """Makes one token's embedding NaN."""
    tensors = load_file(path := folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][token_id] = np.nan
    save_file(tensors, path, {"format": "pt"})


def tiny_tensors(config: dict[str, Any] = CONFIG) -> dict[str, np.ndarray]:
    """Float32 tensors by their checkpoint names. bfloat16 holds every value exactly."""
    vocab, hidden = config["vocab_size"], config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    kind, is_gemma = config["model_type"], config["model_type"] == "gemma3_text"
    attention = {
        "input_layernorm": ((hidden,), 1),
        "self_attn.q_proj": ((queries, hidden), 1.25),
        "self_attn.k_proj": ((keys, hidden), 1.25),
        "self_attn.v_proj": ((keys, hidden), 1),
        "self_attn.o_proj": ((hidden, queries), 1.5),
        "post_attention_layernorm": ((hidden,), 1),
    }
    if is_gemma or kind.startswith("qwen3"):
        attention |= {f"self_attn.{side}_norm": ((config["head_dim"],), 1) for side in "qk"}
    if is_gemma:
        attention |= {f"{when}_feedforward_layernorm": ((hidden,), 1) for when in ("pre", "post")}
    tied = config["tie_word_embeddings"]
    # A tied embedding is kept small, or each token would only predict itself.
    layout = {
        "model.embed_tokens": ((vocab, hidden), 1.5 if tied else hidden**0.5),
        "model.norm": ((hidden,), 1),
    }
    for index in range(config["num_hidden_layers"]):
        layer = attention | _mlp_layout(config, index)
        layout |= {f"model.layers.{index}.{name}": entry for name, entry in layer.items()}
    if not tied:
        layout["lm_head"] = ((vocab, hidden), 3)
    tensors = {f"{name}.weight": random_tensor(name, *entry) for name, entry in layout.items()}
    if is_gemma:  # Its norms multiply by one more than their weights.
        tensors |= {name: tensor - 1 for name, tensor in tensors.items() if tensor.ndim == 1}
    if kind in ("qwen2", "mimo"):
        for name, ((size, *_), _) in layout.items():
            if name.endswith(("q_proj", "k_proj", "v_proj")):
                tensors[f"{name}.bias"] = 2 * (random_tensor(f"{name}.bias", (size,), 1) - 1)
    tensors["model.embed_tokens.weight" if tied else "lm_head.weight"][: len(SPECIAL_TOKENS)] /= 16
    return tensors


def _mlp_layout(config: dict[str, Any], layer: int) -> dict[str, tuple]:
    hidden, size, layout, prefixes = config["hidden_size"], config["intermediate_size"], {}, ["mlp"]
    if (count := config.get("num_experts")) and layer not in config["mlp_only_layers"]:
        size, prefixes = config["moe_intermediate_size"], [f"mlp.experts.{n}" for n in range(count)]
        layout["mlp.gate"] = ((count, hidden), 2)
    for prefix in prefixes:
        layout |= {f"{prefix}.{name}_proj": ((size, hidden), 1) for name in ("gate", "up")}
        layout[f"{prefix}.down_proj"] = ((hidden, size), 1)
    return layout


def random_tensor(name: str, shape: tuple[int, ...], gain: float) -> np.ndarray:
    # NumPy promises that this generator's stream never changes, and recorded results rely on it.
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    values = gain * (1 + noise / 5 if len(shape) == 1 else noise / shape[1] ** 0.5)
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def _write_weights(folder: Path, tensors: dict[str, np.ndarray], shards: int) -> None:
    if shards == 1:
        return save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    weight_map = dict(zip(tensors, itertools.cycle(files)))
    for file in files:
        shard = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    assert vocab_size >= len(tokens), "the tokenizer needs an id for every byte"
    pairs = itertools.product("Ġetaoinshrdlucmfwypvbgkjqxz", string.ascii_lowercase)
    merges = list(itertools.islice(pairs, vocab_size - len(tokens)))
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[BOS],
        "eos_token": SPECIAL_TOKENS[EOS],
        "chat_template": CHAT_TEMPLATE,
    }
    _write_json(folder / "tokenizer_config.json", options)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2))


def write_agent_model(folder: Path) -> Path:
    """As Qwen's: tags that are tokens but not special, and a template that skips unknown roles."""
    from tokenizers import Tokenizer

    write_tiny_model(folder, tokenizer=True)
    _write_tokenizer(folder, CONFIG["vocab_size"] - len(TAGS))
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(TAGS))
    tokenizer.save(path)
    (folder / "chat_template.jinja").write_text(AGENT_TEMPLATE)
    return folder
