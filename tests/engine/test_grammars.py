"""Grammars against vocabularies, with no engine."""

import numpy as np
import pytest

from jaxserve import StructuredOutputsParams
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
