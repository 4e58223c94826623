import json
import re

import jsonschema
import pytest
import tokenizers

from jaxserve import LLM, SamplingParams
from jaxserve import StructuredOutputsParams as Form
from jaxserve.chat.formats.base import Thinking
from jaxserve.chat.formats.think_tags import ThinkTags
from jaxserve.text import grammar_trial
from jaxserve.text.grammar import GrammarCompiler
from jaxserve.text.tokenizer import Tokenizer
from tests.engine.helpers import completion, generate, greedy, prompt
from tests.tiny_model import EOS, write_tiny_model

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "age": {"$ref": "#/$defs/age"}},
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 0, "maximum": 99}},
}
OVERLAPPING = {"oneOf": [{"type": "integer", "minimum": 1, "maximum": n} for n in (1, 2)]}


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder, max_num_seqs=64, max_num_batched_tokens=64) as llm:
        yield llm


def samples(llm, form, n=4, **options):
    options |= {"n": n, "temperature": 4, "seed": 0, "max_tokens": 400}
    outputs = generate(llm, "Hi", SamplingParams(structured_outputs=form, **options))[0].outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


def ids_of(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)])
def test_every_sample_fits_the_schema(llm, schema):
    for text in samples(llm, Form(json=schema), n=40):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        (Form(regex=r"[0-9]{3}/🦩"), r"[0-9]{3}/🦩"),
        (Form(choice=['say "a"', "b|c\n", "🦩"]), r'say "a"|b\|c\n|🦩'),
        (Form(choice=["\x7f\x00"]), "\x7f\x00"),
        (Form(json=OVERLAPPING | {"x-guidance": {"coerce_one_of": True}}), r"\s*[12]\s*"),
        (Form(grammar='root ::= "a" digit digit\ndigit ::= [1-3]'), "a[1-3]{2}"),
        (Form(grammar='start: "(" start ")" | "x"'), r"\(*x\)*"),
        (Form(json=SCHEMA, disable_any_whitespace=True), r'\{"name": ".*", "age": \d+\}'),
    ],
)
def test_every_sample_fits_its_form(llm, form, pattern):
    assert all(re.fullmatch(pattern, text) for text in samples(llm, form))


def chain_of_references(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return Form(json={"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"const": 7}}})


def test_a_chain_that_would_overflow_the_stack_is_refused(llm):
    rules = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(20_000))
    for form in (chain_of_references(5000), Form(grammar=f'start: r0\n{rules}r20000: "b"')):
        with pytest.raises(ValueError, match="too long a chain"):
            samples(llm, form)
    assert samples(llm, chain_of_references(100), n=1) == ["7"]


def test_a_grammar_that_is_slow_to_compile_is_refused(llm, monkeypatch):
    monkeypatch.setattr(grammar_trial, "_SECONDS", 0.001)
    with pytest.raises(ValueError, match="takes more than"):
        samples(llm, Form(regex="a?" * 50_000))


def test_a_wide_schema_is_followed(llm):
    properties = {f"p{i}": {"const": i} for i in range(600)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    [text] = samples(llm, Form(json=schema), n=1, logit_bias={ids_of(llm, '"')[0]: 20})
    jsonschema.validate(json.loads(text), schema)


def test_a_model_that_loves_spaces_still_ends_its_json(llm):
    bias = {ids_of(llm, " ")[0]: 100, ids_of(llm, "}")[0]: 50}
    assert samples(llm, Form(json_object=True), n=1, logit_bias=bias) == ["{" + " " * 24 + "}"]


@pytest.mark.parametrize("options", [{"min_tokens": 9}, {"allowed_token_ids": [7]}])
def test_the_grammar_wins_where_other_options_leave_nothing(llm, options):
    assert set(samples(llm, Form(choice=["yes"]), **options)) == {"yes"}


def test_logprobs_are_the_models_own_and_batch_mates_are_untouched(llm):
    plain = greedy(logprobs=3, max_tokens=4)
    guided = greedy(logprobs=3, structured_outputs=Form(regex="[0-9]{4}"))
    first, second = (output.outputs[0] for output in generate(llm, ["Hi"] * 2, [guided, plain]))
    assert second == completion(llm, "Hi", plain)
    assert second.logprobs[0].items() < first.logprobs[0].items()


def test_a_bad_word_is_never_completed(llm):
    [a], [b] = ids_of(llm, "1"), ids_of(llm, "2")
    options = {"logit_bias": {a: 100, b: 50}, "max_tokens": 6}
    assert completion(llm, prompt(3), greedy(bad_words=["111"], **options)).text == "112112"
    assert completion(llm, prompt(3), greedy(bad_words=["1"], **options)).text == "222222"


@pytest.mark.parametrize("markers_are_tokens", [False, True])
def test_a_grammar_waits_for_the_end_of_the_thought(tmp_path, markers_are_tokens):
    path = write_tiny_model(tmp_path, tokenizer=True) / "tokenizer.json"
    if markers_are_tokens:
        backend = tokenizers.Tokenizer.from_file(str(path))
        backend.add_tokens(["<think>", "</think>"])
        backend.save(str(path))
    tokenizer = Tokenizer(tmp_path)
    compiler = GrammarCompiler(tokenizer, 520, [EOS])

    def allows(thinking, text):
        ids = [*tokenizer.encode(text, add_special_tokens=False), EOS]
        preamble = None if thinking is Thinking.NEVER else ThinkTags().preamble(thinking, tokenizer)
        _, matcher = compiler.compile(Form(regex="[0-9]"), preamble)
        return matcher.validate_tokens(ids) == len(ids)

    assert allows(Thinking.MAY, "<think>a\n<b></think>\n\n7") and allows(Thinking.MAY, "7")
    assert allows(Thinking.BEGUN, "a</think>7") and not allows(Thinking.BEGUN, "7")
    assert not allows(Thinking.MAY, "<think>a</think>b")
    assert not allows(Thinking.NEVER, "<think>a</think>7")
