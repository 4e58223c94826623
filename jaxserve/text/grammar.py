"""Compiles structured output with llguidance. This runs on the caller's thread, not the loop's."""

import json
import re
import threading
from collections.abc import Collection
from functools import cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.numpy import fill_next_token_bitmask_par

from jaxserve.errors import RequestError
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.text.grammar_trial import may_force_much, try_grammar
from jaxserve.text.json_grammar import structure_rule
from jaxserve.text.structural_tag import structural_tag_grammar
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.container import usable_cores

# An optional property takes four items of a row. A verbose error quotes the reply so far.
_LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)
_MOST_THREADS = 16
_TAG = re.compile(r"<[^<>\s]{1,80}>")
# A comment, a string, a regex, or a tag outside those.
_LARK_PART = re.compile(
    rf"""(?:#|//).*|"(?:\\.|[^"\\])*+"|/(?:\\.|[^/\\\n])++/|(?P<tag>{_TAG.pattern})"""
)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, sorted(eos_ids)
        self._indexing = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def compile(
        self, structure: StructuredOutputsParams, preamble: str | None = None
    ) -> tuple[str, LLMatcher]:
        """Checks a structure, and compiles it.

        Args:
            structure: what the answer must be.
            preamble: a Lark grammar for the whole reply, in which `@answer` stands for that.

        Returns:
            The source, from which `matcher` compiles it again, and its matcher.
        """
        try:
            lark = _LARK_PART.sub(self._tag_by_id, _lark(structure, self._tokenizer))
            grammars = [{"name": "answer", "lark_grammar": lark}]
            if preamble:
                grammars.insert(0, {"lark_grammar": preamble})
            is_risky = may_force_much(lark)
            # llguidance writes out all the text that is forced, and would split a tag's token.
            if is_risky or self._spells_a_tag(lark):
                for grammar in grammars:
                    grammar["lark_grammar"] += '\n%llguidance {"no_forcing": true}'
            source = json.dumps({"grammars": grammars})
            try_grammar(source, is_risky)
            return source, self.matcher(source)
        except (ValueError, RecursionError) as error:
            cause = " ".join(str(error).split())[:300]
            raise RequestError("structured_outputs", f"can't be compiled: {cause}") from error

    def matcher(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary(), source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # A grammar that allows no text fails only here.
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def vocabulary(self) -> LLTokenizer:
        """Indexing it takes about a second, once."""
        with self._indexing:
            if self._vocabulary is None:
                if not self._eos_ids:
                    raise ValueError("the model has no end-of-text token")
                source, size = _with_added_tokens_as_text(self._tokenizer.as_json())
                self._vocabulary = LLTokenizer(source, max(size, self._vocab_size), self._eos_ids)
            return self._vocabulary

    def _tag_by_id(self, part: re.Match[str]) -> str:
        """Lark names a token by its bare spelling, but llguidance takes these for text here."""
        if part["tag"] and (found := self._tokenizer.ids_of([part["tag"]])):
            return f"<[{min(found)}]>"
        return part[0]

    def _spells_a_tag(self, lark: str) -> bool:
        tags = self._tokenizer.ids_of(_TAG.findall(lark.replace("\\", "")))
        return bool(tags - self._tokenizer.special_ids)


def fill_masks(matchers: list[tuple[LLMatcher, int]], masks: np.ndarray) -> None:
    """Writes each matcher's next mask into its row, on several cores."""
    fill_next_token_bitmask_par(_executor(), matchers, masks)


@cache
def _executor() -> LLExecutor:
    return LLExecutor(min(usable_cores(), _MOST_THREADS))


def _with_added_tokens_as_text(source: str) -> tuple[str, int]:
    """A tokenizer's JSON, and its size, which may exceed the model's vocabulary.

    llguidance takes any added token in angle brackets for a special one, which no text matches.
    """
    tokenizer = json.loads(source)
    added, vocabulary = tokenizer["added_tokens"], tokenizer["model"]["vocab"]
    size = max([len(vocabulary), *(token["id"] + 1 for token in added)])
    tags = {t["id"] for t in added if not t["special"] and _TAG.fullmatch(t["content"])}
    if tags and isinstance(vocabulary, dict):
        # All go into the vocabulary, since an added token outside it takes the next free id.
        vocabulary |= {token["content"]: token["id"] for token in added}
        tokenizer["added_tokens"] = [token for token in added if token["id"] not in tags]
        source = json.dumps(tokenizer)
    return source, size


def _lark(structure: StructuredOutputsParams, tokenizer: Tokenizer) -> str:
    if structure.structural_tag is not None:
        return structural_tag_grammar(structure.structural_tag, tokenizer)
    if structure.choice is not None:
        strings = (json.dumps(text, ensure_ascii=False) for text in structure.choice)
        return "start: CHOICE\nCHOICE: " + " | ".join(strings).replace("\x7f", r"\u007f")
    if structure.regex is not None:
        return json.loads(grammar_from("regex", structure.regex))["grammars"][0]["lark_grammar"]
    if structure.grammar is not None:
        return grammar_from("grammar", structure.grammar)
    return f"start: {structure_rule(structure)}"
