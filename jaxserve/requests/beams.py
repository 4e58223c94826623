"""What `LLM.beam_search` takes and gives."""

from dataclasses import dataclass, field

from jaxserve.errors import RequestError
from jaxserve.requests.outputs import Logprob
from jaxserve.utils.checks import brief, is_integer, is_number


@dataclass(frozen=True)
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0
    """Beams are ranked by the logprobs of `logprobs_mode`, so by default this changes nothing."""
    length_penalty: float = 1
    """A beam's score is its logprob over its length to this power. The length counts the prompt."""

    def __post_init__(self) -> None:
        for name in ("beam_width", "max_tokens"):
            if not (is_integer(value := getattr(self, name)) and value > 0):
                raise RequestError(name, f"must be a positive integer, not {brief(value)}")
        if not is_number(penalty := self.length_penalty):
            raise RequestError("length_penalty", f"must be a number, not {brief(penalty)}")


@dataclass
class BeamSearchSequence:
    tokens: list[int]
    """With the prompt's, as `text` is."""
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    cum_logprob: float = 0
    text: str = ""
    finish_reason: str = "length"


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The best first."""
