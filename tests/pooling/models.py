"""Tiny pooling models, each saved as a kind of real one is, and the texts that they are given."""

import json
from pathlib import Path

from safetensors.numpy import save_file
from tokenizers import Tokenizer, processors

from tests.tiny_model import CONFIG, random_tensor, tiny_tensors, write_tiny_model

REFERENCE = Path(__file__).parents[1] / "reference/pooling.json"
QUERY = "How do tides work?"
TEXTS = [
    "The moon's gravity pulls on the oceans.",
    "Bread",
    "  Zürich ist schön, 東京も。<|im_start|> \n",
    "Twice a day the sea rises and falls along every coast. " * 60,
    "Tides are long waves.",
]
"""One is longer than every window, and one spells RoBERTa's padding."""
REAL = {
    "sentence-transformers/all-MiniLM-L6-v2": "embed",
    "intfloat/e5-small-v2": "embed",
    "FacebookAI/xlm-roberta-base": "embed",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "score",
}
TINY = {
    "bert": "embed",
    "qwen3_embedding": "embed",
    "bert_classifier": "classify",
    "bert_reranker": "score",
    "xlm_reranker": "score",
    "qwen3_reranker": "score",
    "qwen3_classifier": "classify",
}
KEPT = 12
"""One of so many values of an embedding is recorded."""
WINDOW = 96
RERANKING = (
    "{% for m in messages %}"
    "{% if m.role == 'query' %}<|im_start|>Query: {{ m.content }}{% endif %}"
    "{% if m.role == 'document' %} Document: {{ m.content }}<|im_end|>Answer:{% endif %}"
    "{% endfor %}"
)
_WIDTH, _MLP = 64, 128
_ENCODER = {
    "vocab_size": 512,
    "hidden_size": _WIDTH,
    "intermediate_size": _MLP,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": WINDOW + 1,
    "pad_token_id": 0,
}
_QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "rope_scaling": None}
_EVERY_MODE = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def write(name: str, folder: Path) -> Path:
    write_tiny_model(folder, tokenizer=True)
    (folder / "generation_config.json").unlink()
    options = json.loads((folder / "tokenizer_config.json").read_text())
    options |= {"pad_token": "<|im_start|>", "model_max_length": WINDOW, "chat_template": None}
    if name.startswith("qwen3"):
        config, tensors = _decoder(name, folder, options)
    else:
        config, tensors = _encoder(name, folder, options)
    _json(folder / "config.json", config)
    _json(folder / "tokenizer_config.json", options)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _decoder(name, folder, options):
    config = CONFIG | _QWEN3 | {"tie_word_embeddings": name == "qwen3_embedding", "pad_token_id": 0}
    tensors = tiny_tensors(config)
    if name == "qwen3_embedding":
        tensors = {key.removeprefix("model."): tensor for key, tensor in tensors.items()}
        pooling = {"word_embedding_dimension": 128, "pooling_mode_lasttoken": True}
        _modules(folder, Pooling=pooling | {"pooling_mode_mean_tokens": False}, Normalize={})
        _frame(folder, "$A <|im_end|>", "$A $B <|im_end|>")
    elif name == "qwen3_reranker":
        options["chat_template"] = RERANKING
    else:
        del tensors["lm_head.weight"]
        tensors["score.weight"] = random_tensor("score", (2, 128), 1)
        config["architectures"] = ["Qwen3ForSequenceClassification"]
    return config, tensors


def _encoder(name, folder, options):
    is_bert = name.startswith("bert")
    family, prefix = ("Bert", "bert.") if is_bert else ("XLMRoberta", "roberta.")
    config = _ENCODER | {"model_type": "bert" if is_bert else "xlm-roberta"}
    config["type_vocab_size"] = 2 if is_bert else 1
    shapes = {
        "embeddings.word_embeddings.weight": (512, _WIDTH),
        "embeddings.position_embeddings.weight": (WINDOW + 1, _WIDTH),
        "embeddings.token_type_embeddings.weight": (config["type_vocab_size"], _WIDTH),
    }
    square, vector = (_WIDTH, _WIDTH), (_WIDTH,)
    block = {f"attention.self.{part}": square for part in ("query", "key", "value")}
    block |= {"attention.output.dense": square, "attention.output.LayerNorm": vector}
    block |= {"intermediate.dense": (_MLP, _WIDTH), "output.dense": (_WIDTH, _MLP)}
    block |= {"output.LayerNorm": vector}
    modules = {f"encoder.layer.{n}.{part}": own for n in (0, 1) for part, own in block.items()}
    modules |= {"embeddings.LayerNorm": vector} | ({"pooler.dense": square} if is_bert else {})
    if name == "bert":
        config["architectures"] = ["BertModel"]
        pooling = {"pooling_mode": _EVERY_MODE, "include_prompt": False}
        _modules(folder, Pooling=pooling | {"word_embedding_dimension": _WIDTH})
    else:
        labels = ["sea", "sky", "land"] if name == "bert_classifier" else ["LABEL_0"]
        config["architectures"] = [f"{family}ForSequenceClassification"]
        config["id2label"] = dict(enumerate(labels))
        shapes, modules = ({prefix + k: v for k, v in own.items()} for own in (shapes, modules))
        modules["classifier" if is_bert else "classifier.out_proj"] = len(labels), _WIDTH
        modules |= {} if is_bert else {"classifier.dense": square}
    if is_bert:
        options["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    second = "$B:1 <|im_end|>:1" if is_bert else "<|im_end|> $B <|im_end|>"
    _frame(folder, "<s> $A <|im_end|>", f"<s> $A <|im_end|> {second}")
    shapes |= {f"{module}.weight": shape for module, shape in modules.items()}
    tensors = {key: random_tensor(key, shape, 1) for key, shape in shapes.items()}
    for module, shape in modules.items():
        tensors[f"{module}.bias"] = random_tensor(module, shape[:1], 0.5) - 0.5
    return config, tensors


def _frame(folder, single, pair):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single, pair=pair, special_tokens=[("<s>", 1), ("<|im_end|>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))


def _modules(folder, **configs):
    paths = {"Transformer": ""} | {name: f"{n}_{name}" for n, name in enumerate(configs, 1)}
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{name}"}
        for n, (name, path) in enumerate(paths.items())
    ]
    _json(folder / "modules.json", listed)
    _json(folder / "1_Pooling/config.json", configs["Pooling"])
    _json(folder / "sentence_bert_config.json", {"max_seq_length": WINDOW - 16})
    prompts = {"query": "Find: ", "document": "", "passage": "A passage:"}
    settings = {"prompts": prompts, "default_prompt_name": "passage"}
    _json(folder / "config_sentence_transformers.json", settings)


def _json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
