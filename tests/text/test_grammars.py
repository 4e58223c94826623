"""What loose schemas and structural tags allow."""

import json

import pytest

from jaxserve import StructuredOutputsParams
from jaxserve.errors import RequestError
from jaxserve.models.files import SMALL_FILES, locate
from jaxserve.text.grammar import GrammarCompiler
from jaxserve.text.loose_schema import enforceable
from jaxserve.text.tokenizer import Tokenizer

STRING = {"type": "string"}
NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
TAG = {"type": "tag", "begin": "<f=a>", "content": NUMBER, "end": "</f>"}
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f="], "tags": [TAG]}
THOUGHT = {"type": "tag", "begin": "[", "content": {"type": "any_text"}, "end": "]"}


@pytest.fixture(scope="module")
def allows():
    tokenizer = Tokenizer(locate("HuggingFaceTB/SmolLM2-135M-Instruct", SMALL_FILES))
    compiler = GrammarCompiler(tokenizer, 49152, [2])

    def allows(text, **form):
        _, matcher = compiler.compile(StructuredOutputsParams(**form))
        token_ids = tokenizer.hugging_face.encode(text)
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    return allows


@pytest.mark.parametrize(
    ("schema", "good", "bad", "named"),
    [
        (STRING | {"format": "path"}, "a/b", 1, "path"),
        (STRING | {"format": "binary", "minLength": 2}, "ab", "a", "binary"),
        ({"anyOf": [{"not": {}}, STRING]}, "a", 1, "not"),
        (STRING | {"pattern": "^(?!a).*$"}, "b", 1, "look-around"),
        ({"items": STRING | {"pattern": "^a+$"}, "uniqueItems": True}, ["aa"], ["b"], "uniqueI"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, "a", "oneOf"),
        (STRING | {"nullable": True, "if": {}}, None, 1, "if"),
        ({"type": "float", "minimum": 1}, 1.5, 0, "float"),
        ({"$ref": "#/$defs/day"}, "2026-01-31", "soon", "contains"),
    ],
)
def test_a_loose_schema_keeps_all_that_can_be_enforced(allows, schema, good, bad, named):
    day = STRING | {"format": "date", "contains": {}}
    whole = {"type": "object", "properties": {"pattern": schema}, "$defs": {"day": day}}
    with pytest.raises(RequestError, match=named):
        allows("", json=whole)
    assert allows(json.dumps({"pattern": good}), json=enforceable(whole))
    assert not allows(json.dumps({"pattern": bad}), json=enforceable(whole))


@pytest.mark.parametrize(
    ("format", "good", "bad"),
    [
        (TRIGGERED, ["Hi", "Hi <f=a>1</f> and <f=a>2</f>."], ["<f=b>1</f>", "x <f=a>y</f>"]),
        (TRIGGERED | {"at_least_one": True}, ["<f=a>1</f> x"], ["Hi", "x <f=a>1</f>"]),
        (TRIGGERED | {"stop_after_first": True}, ["Hi", "x<f=a>1</f>"], ["<f=a>1</f> x"]),
        (
            TRIGGERED | {"triggers": ["<|im_start|>"], "tags": [TAG | {"begin": "<|im_start|>é"}]},
            ["x<|im_start|>é1</f>"],
            ["x<|im_start|>e1</f>"],
        ),
        (
            {"type": "tags_with_separator", "tags": [TAG], "separator": ",", "at_least_one": True},
            ["<f=a>1</f>,<f=a>2</f>"],
            ["", "<f=a>1</f>,"],
        ),
        (
            {"type": "sequence", "elements": [THOUGHT, {"type": "regex", "pattern": "a/+"}]},
            ["[x y]a//"],
            ["[x]b]a/"],
        ),
        (
            {"type": "or", "elements": [NUMBER, {"type": "const_string", "value": '"\n'}]},
            ["1", '"\n'],
            ["x"],
        ),
    ],
)
def test_structural_tags(allows, format, good, bad):
    tag = json.dumps({"type": "structural_tag", "format": format})
    assert [text for text in good + bad if allows(text, structural_tag=tag)] == good


def test_a_structural_tag_as_a_list_of_structures(allows):
    structure = {"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}
    tag = json.dumps({"structures": [structure], "triggers": ["<f"]})
    assert allows("So <f=a>1</f>", structural_tag=tag)
    assert not allows("So <f=a>x</f>", structural_tag=tag)


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ([], "format to be an object"),
        ({"format": {"type": "qwen_xml_parameter"}}, "qwen_xml_parameter"),
        ({"format": TRIGGERED | {"triggers": ["<g"]}}, "exactly one of the triggers"),
        ({"structures": [1], "triggers": ["a"]}, "schema to be"),
    ],
)
def test_a_malformed_structural_tag_is_refused_with_its_cause(allows, tag, cause):
    with pytest.raises(RequestError, match=cause):
        allows("", structural_tag=json.dumps(tag))
