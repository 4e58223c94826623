"""What is asked of a model that pools an input into one vector, and what comes back."""

from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from jaxserve.errors import RequestError

T = TypeVar("T")
Task = Literal["generate", "embed", "classify", "score"]

_WAYS: dict[Task, str] = {
    "generate": "generate text (/v1/chat/completions, /v1/completions, LLM.generate)",
    "embed": "embed texts (/v1/embeddings, LLM.embed)",
    "classify": "classify texts (/classify, LLM.classify)",
    "score": "score pairs of texts (/v1/rerank, /score, LLM.score)",
}


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How inputs are read, and their vectors finished. See docs/pooling.md."""

    dimensions: int | None = None
    """Keeps only so many of an embedding's first values, before normalising."""
    use_activation: bool | None = None
    """Whether an embedding is normalised, or logits become probabilities. None asks the model."""
    truncate_prompt_tokens: int | None = None
    """Cuts an input to so many tokens, or with -1 to the window. None refuses a long one."""
    truncation_side: Literal["left", "right"] = "right"
    prompt_name: str | None = None
    """Which of the model's own prompts goes before each text."""
    add_special_tokens: bool = True


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ClassificationOutput:
    probs: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    finished: bool = True


class Segments(NamedTuple):
    """Positions within one input."""

    second: int | None = None
    """Where the tokens of a pair's second type begin."""
    pooled_from: int = 0
    """Tokens before it are a prompt, which the model sees and the pooling leaves out."""


@dataclass(frozen=True, kw_only=True)
class PoolingOffer:
    """What a client must know of a pooling model."""

    width: int
    """Of its vectors."""
    labels: tuple[str, ...] = ()
    """A classifier's. An embedder has none."""
    activation: Literal["normalize", "sigmoid", "softmax", "identity"] = "normalize"
    uses_activation: bool = True
    dimensions: tuple[int, ...] = ()
    """If any are listed, the only sizes that an embedding may be cut to."""
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    lowers_case: bool = False
    is_decoder: bool = False

    @property
    def tasks(self) -> tuple[Task, ...]:
        if not self.labels:
            return "embed", "score"
        return ("classify", "score") if self.width == 1 else ("classify",)


def abilities(offer: PoolingOffer | None) -> str:
    """Without an offer, a model generates."""
    return " and ".join(_WAYS[task] for task in (offer.tasks if offer else ("generate",)))


def wrong_task(offer: PoolingOffer | None, wanted: str) -> RequestError:
    advice = "" if offer else ". To pool with it, start it with --convert embed or classify"
    return RequestError("model", f"can't {wanted}. It can {abilities(offer)}{advice}")


def require_task(offer: PoolingOffer | None, task: Task) -> None:
    if task not in (offer.tasks if offer else ("generate",)):
        raise wrong_task(offer, _WAYS[task].partition(" (")[0])
