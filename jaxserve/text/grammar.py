"""Compiles structured output with llguidance. This runs on the caller's thread, not the loop's."""

import json
import threading
from collections.abc import Collection
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from jaxserve.errors import RequestError
from jaxserve.structured_outputs import StructuredOutputsParams
from jaxserve.text.grammar_trial import try_grammar
from jaxserve.text.json_grammar import json_rule
from jaxserve.text.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from jaxserve.text.tokenizer import Tokenizer

# An optional property takes four items of a row. A verbose error quotes the reply so far.
_LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, sorted(eos_ids)
        self._indexing = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def compile(self, form: StructuredOutputsParams, thinking: Thinking) -> LLMatcher:
        try:
            grammars = [{"name": "answer", "lark_grammar": _lark(form)}]
            if thinking is not Thinking.NEVER:
                grammars.insert(0, {"lark_grammar": self._thought_then_answer(thinking)})
            source = json.dumps({"grammars": grammars})
            try_grammar(source)
            matcher = LLMatcher(self.vocabulary(), source, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # A grammar that allows no text fails only here.
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except (ValueError, RecursionError) as error:
            cause = " ".join(str(error).split())[:300]
            raise RequestError("structured_outputs", f"can't be compiled: {cause}") from error
        return matcher

    def vocabulary(self) -> LLTokenizer:
        """Indexing it takes about a second, once."""
        with self._indexing:
            if self._vocabulary is None:
                if not self._eos_ids:
                    raise ValueError("the model has no end-of-text token")
                source = self._tokenizer.as_json()
                self._vocabulary = LLTokenizer(source, self._vocab_size, self._eos_ids)
            return self._vocabulary

    def _thought_then_answer(self, thinking: Thinking) -> str:
        opening, closing = self._marker(THINK_OPEN), self._marker(THINK_CLOSE)
        # llguidance matches a marker's own token apart from text, and text only lazily.
        thought = "thought" if closing.startswith("<[") else "thought[lazy]"
        before = f"({opening} thought SPACE?)?" if thinking is Thinking.MAY else "thought SPACE?"
        return "\n".join(
            [
                f"start: {before} @answer",
                f"{thought}: TEXT {closing}",
                r"TEXT: /(?s:.*)/",
                r"SPACE: /\s{1,4}/",
            ]
        )

    def _marker(self, text: str) -> str:
        vocabulary = self.vocabulary()
        match vocabulary.tokenize_str(text, parse_special=True):
            case [token_id] if vocabulary.is_special_token(token_id):
                return f"<[{token_id}]>"
        return json.dumps(text)


def _lark(form: StructuredOutputsParams) -> str:
    if form.choice is not None:
        strings = (json.dumps(text, ensure_ascii=False) for text in form.choice)
        return "start: " + " | ".join(strings).replace("\x7f", r"\u007f")
    if form.regex is not None:
        return json.loads(grammar_from("regex", form.regex))["grammars"][0]["lark_grammar"]
    if form.grammar is not None:
        return grammar_from("grammar", form.grammar)
    schema: Any = {"type": "object"} if form.json is None else form.json
    if isinstance(schema, str) and not isinstance(schema := json.loads(schema), dict):
        raise ValueError("a schema must be a JSON object")
    return f"start: {json_rule(schema, form.whitespace_pattern, form.disable_any_whitespace)}"
