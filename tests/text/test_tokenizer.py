import json
import random

import pytest
import sentencepiece

from jaxserve.text import long_text
from jaxserve.text.tokenizer import Tokenizer
from tests.tiny_model import write_tiny_model

SCRAPS = ["the ", "cat", "  ", "\n", "1", "é", "🦩", "鑫", "<|im_end|>", "<s>", "'s", "-" * 40]


@pytest.fixture(scope="module")
def only_sentencepiece(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sentencepiece"), random.Random(0)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=("".join(rng.choices(SCRAPS[:5], k=9)) for _ in range(200)),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=280,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    return folder


def test_a_folder_with_only_a_sentencepiece_model_loads(only_sentencepiece):
    own = sentencepiece.SentencePieceProcessor(str(only_sentencepiece / "tokenizer.model"))
    assert Tokenizer(only_sentencepiece).encode("the cat é", False) == own.encode("the cat é")


@pytest.mark.parametrize("folder", ["smollm_folder", "tiny_folder", "only_sentencepiece"])
def test_a_long_text_has_the_same_tokens_in_windows_as_whole(folder, request, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 2000)
    monkeypatch.setattr(long_text, "_OVERLAP", 600)
    tokenizer, rng = Tokenizer(request.getfixturevalue(folder)), random.Random(0)
    texts = ["".join(rng.choices(SCRAPS, k=4000)) for _ in range(3)]
    for text in [*texts, "a" * 9000, " " * 9000, "1 " * 9000]:
        whole = tokenizer.hugging_face.encode(text)
        assert tokenizer.encode(text) == whole
        assert tokenizer.encode_end(text, True, 9) == whole[-9:]


def test_tokenising_stops_soon_after_a_limit(tiny_folder):
    found = Tokenizer(tiny_folder).encode("1 " * 5_000_000, most=10)
    assert 10 < len(found) <= long_text.WINDOW


def test_a_template_that_only_processors_read_is_found(tmp_path):
    path = write_tiny_model(tmp_path, tokenizer=True) / "tokenizer_config.json"
    options = json.loads(path.read_text())
    template = {"chat_template": options.pop("chat_template")}
    path.write_text(json.dumps(options))
    (tmp_path / "chat_template.json").write_text(json.dumps(template))
    assert Tokenizer(tmp_path).hugging_face.chat_template == template["chat_template"]
