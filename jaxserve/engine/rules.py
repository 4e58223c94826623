"""From a request's `structured_outputs` and `bad_words` to the rules that guide its samples."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.text.constraint import Constraint
from jaxserve.text.reasoning import Thinking
from jaxserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxserve.text.grammar import GrammarCompiler


class RuleMaker:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids

    @cached_property
    def compiler(self) -> "GrammarCompiler":
        from jaxserve.text.grammar import GrammarCompiler  # The rest works without llguidance.

        return GrammarCompiler(self._tokenizer, self._vocab_size, self._eos_ids)

    def constraint(self, params: SamplingParams, thinking: Thinking) -> Constraint:
        form = params.structured_outputs
        matcher = self.compiler.compile(form, thinking) if form else None
        return Constraint(self._vocab_size, matcher, self._banned(params.bad_words or ()))

    def _banned(self, words: Sequence[str]) -> dict[tuple[int, ...], list[int]]:
        banned = defaultdict(list)
        for word in map(str.lstrip, words):
            for spelling in (word, " " + word):
                ids = self._tokenizer.encode(spelling, add_special_tokens=False, field="bad_words")
                if ids and ids[-1] < self._vocab_size:
                    banned[tuple(ids[:-1])].append(ids[-1])
        return dict(banned)
