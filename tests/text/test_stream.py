import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from jaxserve import SamplingParams
from jaxserve.chat.template import render_chat
from jaxserve.text.stream import TextStream
from jaxserve.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return Tokenizer(tiny_folder)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    vocabulary = [
        "▁",
        "a",
        "▁a",
        "\N{REPLACEMENT CHARACTER}",
        *map("<0x{:02X}>".format, range(256)),
    ]
    ids = {token: index for index, token in enumerate(vocabulary)}
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, [("▁", "a")], byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*stages, decoders.Strip(" ", 1, 0)])
    folder = tmp_path_factory.mktemp("sentencepiece")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return Tokenizer(folder)


def pieces(tokenizer, token_ids, **options):
    stream, released = TextStream(tokenizer, SamplingParams(**options)), []
    for token_id in token_ids:
        released.append(stream.push(token_id))
        if stream.stopped_by:
            break
    return [*released, stream.flush()]


def test_any_ids_stream_to_what_the_tokenizer_decodes(tokenizer):
    rng = random.Random(0)
    for skips in [True, False] * 100:
        token_ids = rng.choices(range(520), k=rng.randrange(30))
        streamed = pieces(tokenizer, token_ids, skip_special_tokens=skips)
        assert "".join(streamed) == tokenizer.decode(token_ids, skips)


def test_a_character_is_never_split(tokenizer):
    streamed = pieces(tokenizer, tokenizer.encode("🦩鑫", add_special_tokens=False))
    assert [piece for piece in streamed if piece] == ["🦩", "鑫"]


@pytest.mark.parametrize("keeps", [False, True])
def test_text_ends_at_the_stop_string_that_completes_first(tokenizer, keeps):
    rng = random.Random(1)
    for _ in range(300):
        text = "".join(rng.choices("eté ", k=20))
        stops = ["".join(rng.choices("eté ", k=rng.randint(2, 5))) for _ in range(2)]
        matches = [(text.find(s) + len(s), text.find(s)) for s in stops if s in text]
        end, start = min(matches, default=(None, None))
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        streamed = pieces(tokenizer, token_ids, stop=stops, include_stop_str_in_output=keeps)
        assert "".join(streamed) == text[: end if keeps else start]


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(sentencepiece):
    spellings = ["▁", "a", "▁a", "<0xC3>", "\N{REPLACEMENT CHARACTER}"]
    ids = [*sentencepiece.hugging_face.convert_tokens_to_ids(spellings), 9999]
    expected = [b" ", b"a", b" a", b"\xc3", b"\xef\xbf\xbd", b""]
    assert [sentencepiece.token_bytes[i] for i in ids] == expected


@pytest.mark.parametrize("style", ["tokenizer", "sentencepiece"])
def test_a_reply_continues_its_prompt_wherever_the_text_is_cut(request, style):
    tokenizer, rng = request.getfixturevalue(style), random.Random(2)
    for _ in range(20):
        text = "a" + "".join(rng.choices("aa  é🦩\n\N{REPLACEMENT CHARACTER}", k=12))
        for cut in range(1, len(text)):
            prompt, whole = (tokenizer.encode(part, False) for part in (text[:cut], text))
            if whole[: len(prompt)] == prompt:
                assert "".join(pieces(tokenizer, whole[len(prompt) :])) == text[cut:]
            stop = text[cut : cut + 3]
            written = "".join(pieces(tokenizer, whole))
            assert "".join(pieces(tokenizer, whole, stop=[stop])) == written.split(stop)[0]


@pytest.mark.parametrize(
    "messages", [[], "hi", ["hi"], [{"content": "hi"}], [{"role": "user", "content": 3}]]
)
def test_malformed_messages_are_refused_by_name(tokenizer, messages):
    with pytest.raises(ValueError, match=r"^messages"):
        render_chat(tokenizer, messages)


def test_text_parts_of_every_kind_are_joined(tokenizer):
    parts = ["a", {"type": "input_text", "text": "b"}, {"type": "refusal", "refusal": "c"}]
    joined, plain = ([{"role": "user", "content": content}] for content in (parts, "a\nb\nc"))
    assert render_chat(tokenizer, joined) == render_chat(tokenizer, plain)
