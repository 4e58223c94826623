"""Grammars against vocabularies, with no engine."""

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from jaxserve import StructuredOutputsParams
from jaxserve.chat.conversation import Tool
from jaxserve.chat.formats import TOOL_FORMATS
from jaxserve.chat.tool_use import optional_calls
from jaxserve.text.constraint import Constraint, GrammarState, compute_masks
from jaxserve.text.grammar import GrammarCompiler
from jaxserve.text.tokenizer import Tokenizer
from tests.tiny_model import EOS, TAGS


@pytest.fixture(scope="module")
def tokenizer(agent_folder):
    return Tokenizer(agent_folder)


def allows(tokenizer, token_ids, vocab_size=512, **form):
    compiler = GrammarCompiler(tokenizer, vocab_size, [EOS])
    compiled = compiler.compile(StructuredOutputsParams(**form))
    state = GrammarState(Constraint(vocab_size, {}, *compiled))
    taken = []
    for token in token_ids:
        mask = compute_masks(state.advance(taken, []))[0]
        if state.failure or not np.unpackbits(mask, bitorder="little")[token]:
            return False
        taken = [token]
    return True


def test_a_tokenizer_may_be_longer_than_the_embedding(tokenizer):
    assert allows(tokenizer, [*tokenizer.encode("{}", False), EOS], 511, json_object=True)


@pytest.mark.parametrize(
    "form",
    [
        {"regex": "<think>[a-z]{3}</think>"},
        {"choice": ["<think>abc</think>", "no"]},
        {"grammar": 'start: "<think>" /[a-z]+/ "</think>"'},
        {"grammar": 'start: <think> /[a-z]+|"/ </think>  // Not "<tool_call>'},
        {"grammar": 'root ::= "<think>" [a-z]+ "</think>"'},
    ],
)
def test_a_form_may_spell_a_tag_that_is_one_token(tokenizer, form):
    token_ids = [TAGS["<think>"], *tokenizer.encode("abc", False), TAGS["</think>"], EOS]
    assert allows(tokenizer, token_ids, **form)
    assert not allows(tokenizer, [TAGS["<tool_call>"]], **form)


@pytest.mark.parametrize(
    "form",
    [
        {"regex": "((a{1000}){1000}){1000}"},
        {"grammar": 'start: C\nA: "a"~1000\nB: A~1000\nC: B~1000'},
        {"grammar": 'root ::= b{1000}\nb ::= a{1000}\na ::= "a"{1000}'},
    ],
)
def test_a_form_that_forces_a_vast_text_is_followed_a_token_at_a_time(tokenizer, form):
    assert allows(tokenizer, tokenizer.encode("a", False) * 9, **form)


def test_bare_calls_are_held_to_their_tools_beside_a_text_or_an_answer(tokenizer):
    tools = [Tool(name="f", parameters={"properties": {"a": {"const": 1}}}, is_strict=True)]
    good, bad = (f'{{"name": "f", "parameters": {{"a": {a}}}}}' for a in (1, 2))
    answer = StructuredOutputsParams(json={"const": 7})
    or_text, or_json = (
        optional_calls(tools, TOOL_FORMATS["llama3_json"], tokenizer, form).grammar
        for form in (None, answer)
    )
    for grammar, opening, other in (
        (or_text, "", '{"name": "Ada"}'),
        (or_text, "<|python_tag|>", "Hi {"),
        (or_json, "<|python_tag|>", "7"),
    ):
        texts = opening + good, f"{opening}{good}; {good}", other, opening + bad
        found = [LLMatcher(LLTokenizer("byte"), grammar, log_level=0) for _ in texts]
        ends = [
            m.consume_tokens([*t.encode()]) and m.is_accepting()
            for m, t in zip(found, texts, strict=True)
        ]
        assert ends == [True, True, True, False]
