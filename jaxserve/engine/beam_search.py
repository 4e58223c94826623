"""Beam search, a token at a time. The prefix cache spares each beam most of its past."""

from collections.abc import Collection, Iterable

from jaxserve.requests.beams import BeamSearchParams, BeamSearchSequence
from jaxserve.requests.outputs import Logprob


class BeamSearch:
    """One prompt's."""

    def __init__(
        self, prompt: list[int], params: BeamSearchParams, eos_ids: Collection[int], max_len: int
    ) -> None:
        self._params, self._eos_ids = params, () if params.ignore_eos else eos_ids
        self._max_len = min(len(prompt) + params.max_tokens, max_len)
        self._finished: list[BeamSearchSequence] = []
        self.beams = [BeamSearchSequence(prompt)]
        """Those that need their next token's logprobs."""

    def extend(self, next_logprobs: Iterable[dict[int, Logprob]]) -> None:
        """With the likeliest tokens after each of `beams`."""
        longer = []
        for beam, top in zip(self.beams, next_logprobs, strict=True):
            for token, own in top.items():
                total = beam.cum_logprob + own.logprob
                sequence = BeamSearchSequence([*beam.tokens, token], [*beam.logprobs, top], total)
                if token in self._eos_ids:
                    sequence.finish_reason = "stop"
                    self._finished.append(sequence)
                else:
                    longer.append(sequence)
        self.beams = self._best(longer)
        if self.beams and len(self.beams[0].tokens) == self._max_len:
            self._finished += self.beams
            self.beams = []

    def result(self) -> list[BeamSearchSequence]:
        return self._best(self._finished)

    def _best(self, sequences: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        def score(sequence: BeamSearchSequence) -> float:
            length = len(sequence.tokens) - (sequence.finish_reason == "stop")
            return sequence.cum_logprob / length**self._params.length_penalty

        return sorted(sequences, key=score, reverse=True)[: self._params.beam_width]
