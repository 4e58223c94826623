"""Each reply format: found from a template, read back, and held to its tools by a grammar."""

import json
import random

import jsonschema
import numpy as np
import pytest

from jaxserve.chat.conversation import Tool, ToolChoice
from jaxserve.chat.formats import REASONING_FORMATS
from jaxserve.chat.formats.base import Thinking
from jaxserve.chat.parser import ReplyParser
from jaxserve.errors import RequestError
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.server.chat_settings import format_names
from jaxserve.server.options import ServerOptions
from jaxserve.text import grammar
from tests.chat.round_trip import ARGUMENTS, MARKERS, QUESTION, Chat, Vocabulary
from tests.chat.templates import BY_NAME, OLDER_MISTRAL, TEMPLATES
from tests.tiny_model import CHAT_TEMPLATE, EOS

CALLS = [("plan", ARGUMENTS), ("now", {})]
REQUIRED = ToolChoice("required", is_parallel=False)
THINKERS = ["hermes", "qwen3_coder", "mistral", "gemma4", "openai"]
KNOTTY = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "pattern": r"^[a-c/]\d$"},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "kind": {"enum": ["a", "a b", "1", None]},
        "maybe": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "some": {"type": ["string", "array"], "maxLength": 2, "maxItems": 2, "items": {"const": 1}},
        "day": {"type": "string", "format": "date"},
        "ratio": {"type": ["number", "null"], "minimum": 0, "maximum": 1},
        "tree": {"$ref": "#/$defs/tree"},
        "a>b=c: d": {"type": "boolean"},
    },
    "required": ["word", "kind", "some"],
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {
                "child": {"$ref": "#/$defs/tree"},
                "pair": {"prefixItems": [{"const": "x"}, {"type": "boolean"}], "items": False}
                | {"type": "array"},
            },
            "additionalProperties": False,
        }
    },
}
EVERYDAY = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "format": "path"},
        "key": {"type": "string", "pattern": r"^(?=.*\d).+$"},
        "note": {"anyOf": [{"not": {}}, {"type": "string"}]},
        "ids": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        "same": {"$ref": "#/properties/ids"},
        "when": {"type": "string", "format": "date"},
        "anything": {},
        "table": {"type": "object"},
    },
}


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    """These grammars are harmless, and a process for each would take most of the time."""
    monkeypatch.setattr(grammar, "try_grammar", lambda source, is_risky: None)


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    return [Vocabulary(tmp_path_factory.mktemp("words"), is_special) for is_special in (0, 1)]


@pytest.fixture(params=["plain", "special"])
def vocabulary(request, vocabularies):
    return vocabularies[request.param == "special"]


def random_reply(chat, rng):
    """Any that the grammar allows. Signs and markers are likelier, so that it ends."""
    matcher, tokenizer, token_ids = chat.matcher.deep_copy(), chat.tokenizer, []
    size = chat.vocabulary.compiler.vocabulary().vocab_size
    weights = np.array([1 if tokenizer.token_text(i).isalnum() else 4 for i in range(size)])
    weights[sorted(tokenizer.ids_of([*MARKERS, '"', "'"]))] = 40
    while len(token_ids) < 600:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        if mask[EOS]:
            return tokenizer.decode(token_ids)
        token_ids += rng.choices(range(size), (weights * mask[:size]).tolist())
        matcher.consume_token(token_ids[-1])
    return None


@pytest.mark.parametrize(("names", "template"), TEMPLATES.items(), ids=list(BY_NAME))
def test_a_reply_comes_back_as_its_template_wrote_it(vocabulary, names, template):
    chat = Chat(vocabulary, template)
    assert chat.names == names
    _, thought = chat.check_round_trip(CALLS[: 1 if "openai" in names else 2], reasoning="Hm.")
    assert thought == ("Hm." if names[1] else "")
    chat.check_round_trip(content="[Go] by <train>.", reasoning="Hm.")
    chat.check_wrong_calls_are_rejected()
    shown = {vocabulary.tokenizer.spelling(token_id) for token_id in chat.turn.shown_token_ids}
    assert shown >= {marker for marker in MARKERS if marker in chat.written(CALLS)}


def test_an_older_mistral_writes_a_list_of_calls(tmp_path):
    chat = Chat(Vocabulary(tmp_path, True, ["[TOOL_CALLS]"]), OLDER_MISTRAL)
    chat.check_round_trip(CALLS)
    chat.check_wrong_calls_are_rejected()


@pytest.mark.parametrize("name", BY_NAME)
def test_whatever_the_grammar_allows_is_a_valid_call(vocabulary, name):
    tools = [Tool(name='f" | /.*/ (', parameters=KNOTTY, is_strict=True)]
    budget = None if (name, None) in TEMPLATES else 2
    chat = Chat(vocabulary, BY_NAME[name], REQUIRED, tools=tools, thinking_budget=budget)
    rng = random.Random(0)
    texts = [text for _ in range(8) if (text := random_reply(chat, rng))]
    assert len(texts) > 4
    for text in texts:
        _, content, [(called, arguments)], finish_reason = chat.read(text)
        assert (content, called, finish_reason) == ("", tools[0].name, "stop"), text
        jsonschema.validate(
            json.loads(arguments), KNOTTY, format_checker=jsonschema.FormatChecker()
        )


@pytest.mark.parametrize("name", BY_NAME)
def test_an_everyday_schema_works_unless_it_is_strict(vocabularies, name):
    chat = Chat(vocabularies[0], BY_NAME[name], tools=[Tool(name="f", parameters=EVERYDAY)])
    arguments = {"path": ' a\n"b\\ \n', "key": "", "note": "null", "ids": [1, 1], "same": [-2]}
    arguments |= {"when": "2026-01-02", "anything": "[x] y", "table": {"k": [{"j": None}, 1.5]}}
    chat.check_round_trip([("f", arguments)], reasoning="Hm.")
    schema = {"properties": {"ids": EVERYDAY["properties"]["ids"]}}
    strict = [Tool(name="f", parameters=schema, is_strict=True)]
    with pytest.raises(RequestError, match="uniqueItems"):
        Chat(vocabularies[0], BY_NAME[name], tools=strict).allows("")


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 5}, 1, 6),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 1.5, -1),
        ({"type": "integer", "minimum": "0", "maximum": None, "enum": None}, 1, 1.5),
        ({"type": "integer", "$ref": "#/components/schemas/Day", "anyOf": []}, 1, 1.5),
        ({"type": "integer", "enum": ["1", "2"]}, 1, 1.5),
        ({"type": "array", "items": "string", "enum": ["x"], "maxItems": None}, ["x"], 1),
        ({"type": "object", "required": True, "additionalProperties": None}, {"k": 1}, 1),
        ({"type": "object", "required": ["gone"], "additionalProperties": False}, {}, {"k": 1}),
        ({"type": "string", "pattern": r"\Ax\z"}, "x", "xx"),
    ],
    ids=range(9),
)
def test_a_slip_in_a_schema_is_left_out_and_the_rest_holds(vocabularies, name, schema, good, bad):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    chat = Chat(vocabularies[0], BY_NAME[name], tools=[Tool(name="f", parameters=parameters)])
    assert chat.allows(chat.written([("f", {"a": good})]))
    assert not chat.allows(chat.written([("f", {"a": bad})]))


def test_arguments_are_an_object_whatever_a_loose_schema_says(vocabularies):
    tools = [Tool(name="f", parameters={"type": "array", "items": {}, "required": True})]
    chat = Chat(vocabularies[0], BY_NAME["hermes"], tools=tools)
    assert [chat.allows(chat.written([("f", given)])) for given in ({}, [1])] == [True, False]


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "lfm2"])
def test_arguments_that_are_not_json_come_in_any_order_but_once(vocabularies, name):
    chat = Chat(vocabularies[0], BY_NAME[name])
    text = chat.written([("plan", {"days": 1, "code": "a", "city": "b"})])
    assert chat.allows(text) and not chat.allows(text.replace("code", "city"))


@pytest.mark.parametrize("name", BY_NAME)
def test_a_choice_of_tools_is_kept_to(vocabularies, name):
    def allowed(choice=None, structure=None):
        chat = Chat(vocabularies[1], BY_NAME[name], choice, structure)
        assert '"plan"' in chat.turn.prompt
        replies = {"plan": [CALLS[0]], "now": [CALLS[1]], "both": CALLS}
        if name == "openai":
            del replies["both"]
        texts = {key: chat.written(calls) for key, calls in replies.items()}
        if structure and name == "llama3_json":
            texts = {key: "<|python_tag|>" + text for key, text in texts.items()}
        texts |= {"text": chat.written(content="Hi"), "json": chat.written(content="[7]")}
        called = {key for key in replies if chat.allows(texts[key]) and chat.read(texts[key])[2]}
        return called | {key for key in ("text", "json") if chat.allows(texts[key])}

    calls = {"plan", "now", "both"} - ({"both"} if name == "openai" else set())
    assert allowed(ToolChoice("required")) == calls
    assert allowed(ToolChoice("required", "now")) == {"now"}
    assert allowed(ToolChoice("required", allowed=("now",))) == {"now"}
    assert allowed(ToolChoice(allowed=("now",))) == {"now", "text", "json"}
    assert allowed(ToolChoice(is_parallel=False)) == {"plan", "now", "text", "json"}
    answer = StructuredOutputsParams(json={"const": [7]})
    assert allowed(structure=answer) == calls | {"json"}


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("tools", [{}, {"tools": ()}], ids=["tools", "none"])
def test_a_thought_is_closed_at_its_budget(vocabularies, name, tools):
    vocabulary = vocabularies[name not in ("hermes", "qwen3_coder")]  # As in those models.
    for budget in (0, 6):
        chat = Chat(vocabulary, BY_NAME[name], thinking_budget=budget, **tools)
        texts = (chat.written(content="Hi", reasoning="1" * n) for n in (0, budget, budget + 1))
        assert list(map(chat.allows, texts)) == [True, True, False]


def test_a_thought_may_mention_a_call_or_end_with_one(vocabularies):
    chat = Chat(vocabularies[0], BY_NAME["qwen3_coder"])
    assert chat.allows("Use <tool_call> tags.</think>Hi")
    early = chat.written(CALLS, reasoning="Hm.").replace("</think>", "")
    assert chat.allows(early) and len(chat.read(early)[2]) == 2
    assert not chat.allows(early.replace("plan", "plot"))
    assert chat.read(early, finish_reason="length")[:3] == (early, "", [])


def test_harmony_is_read_in_a_plain_chat_and_holds_only_its_answer(vocabularies):
    vocabulary = vocabularies[1]
    remark = "<|channel|>commentary<|message|>So. <|end|><|start|>assistant"
    chat = Chat(vocabulary, BY_NAME["openai"], tools=())
    text = chat.written(content="Hi", reasoning="Hm.")
    assert chat.read(*text)[:2] == ("Hm.", "Hi") and chat.read(*remark, text)[1] == "So. Hi"
    choice = StructuredOutputsParams(choice=["Hi"])
    chat = Chat(vocabulary, BY_NAME["openai"], structure=choice, tools=())
    assert chat.allows(text) and not chat.allows(text + "!") and not chat.allows("Hi")


def test_parallel_calls_are_shown_one_by_one_to_a_template_that_takes_one(vocabularies):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("f1", "f2")]
    results = [{"role": "tool", "tool_call_id": f"f{n}", "content": f"r{n}"} for n in (2, 1)]
    messages = [*QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    prompt = Chat(vocabularies[0], BY_NAME["openai"], messages=messages).turn.prompt
    places = [prompt.index(part) for part in ("functions.f1", "r1", "functions.f2", "r2")]
    assert places == sorted(places)


def test_a_thought_may_be_left_in_the_content():
    read = REASONING_FORMATS["minimax_m2_append_think"].read
    events = ReplyParser([lambda reply: read(Thinking.BEGUN, None, reply)]).feed("a</think>b")
    assert "".join(event.text for event in events) == "<think>a</think>b"


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("pythonic", {"thinking_budget": 5}, "thinking_token_budget needs a model that thinks"),
        ("hermes", {"thinking_budget": -1}, "at least 0"),
        ("hermes", {"choice": ToolChoice(allowed=("other",))}, "'other'"),
        (
            "gemma4",
            {"tools": [Tool(name="f", parameters={"properties": 5}, is_strict=True)]},
            "schema",
        ),
        (
            "glm45",
            {"tools": [Tool(name="f", parameters={"$ref": "#"}, is_strict=True)]},
            "references",
        ),
    ],
)
def test_what_cannot_be_done_is_refused(vocabularies, name, fields, cause):
    with pytest.raises(RequestError, match=cause):
        Chat(vocabularies[0], BY_NAME[name], **fields)


@pytest.mark.parametrize(
    ("template", "flags", "expected"),
    [
        (CHAT_TEMPLATE, (None, None), ("none", "none")),
        ("<tool_call><invoke>", (None, None), ("none", "none")),
        (BY_NAME["hermes"], (None, None), ("hermes", "qwen3")),
        (BY_NAME["hermes"], ("pythonic", "none"), ("pythonic", "none")),
        (BY_NAME["openai"], (None, "none"), ("none", "none")),
        (BY_NAME["openai"], ("openai", "none"), ("openai", "openai_gptoss")),
    ],
    ids=range(6),
)
def test_a_flag_wins_over_the_template(template, flags, expected):
    options = ServerOptions(tool_call_parser=flags[0], reasoning_parser=flags[1])
    assert format_names(options, template) == expected
