"""Records what sentence-transformers gives in float32: python -m scripts.record_pooling"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.pooling.models import KEPT, QUERY, REAL, REFERENCE, TEXTS, TINY, write


def embed(source: str) -> list:
    model = SentenceTransformer(source, model_kwargs={"dtype": torch.float32})
    vectors = [*model.encode(TEXTS), model.encode_query(QUERY)]
    return [vector[::KEPT].tolist() for vector in vectors]


def score(source: str) -> list:
    model = CrossEncoder(source, model_kwargs={"dtype": torch.float32})
    pairs = [*((QUERY, text) for text in TEXTS), (TEXTS[3], QUERY)]
    return model.predict(pairs).tolist()


def classify(source: str) -> list:
    model = AutoModelForSequenceClassification.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    each = (tokenizer(text, truncation=True, return_tensors="pt") for text in TEXTS)
    return [model(**inputs).logits[0].softmax(0).tolist() for inputs in each]


def score_by_answers(source: str) -> list:
    """As the card of Qwen3-Reranker says to."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer, scores = AutoTokenizer.from_pretrained(source), []
    for text in TEXTS[:2]:
        messages = [{"role": "query", "content": QUERY}, {"role": "document", "content": text}]
        inputs: Any = tokenizer.apply_chat_template(messages, return_tensors="pt")
        logits = model(**inputs).logits[0, -1]
        scores.append(logits[tokenizer.convert_tokens_to_ids(["n", "y"])].softmax(0)[1].item())
    return scores


if __name__ == "__main__":
    tasks, results = {"embed": embed, "score": score, "classify": classify}, {}
    for name, task in (TINY | REAL).items():
        with tempfile.TemporaryDirectory() as folder:
            source = str(write(name, Path(folder))) if name in TINY else name
            found = (score_by_answers if name == "qwen3_reranker" else tasks[task])(source)
        results[name] = json.loads(json.dumps(found), parse_float=lambda x: round(float(x), 5))
    REFERENCE.write_text(json.dumps(results) + "\n")
