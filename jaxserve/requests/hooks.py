"""What a user has an engine compile into its step. See docs/hooks.md."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class LogitsProcessor:
    """Pure JAX functions that change the logits of one sequence.

    Args:
        name: a request chooses it with `extra_args={name: arguments}`.
        apply: `(state, logits) -> logits`, on float32 `[vocabulary]`.
        arguments: each one's default, which also fixes its shape and type.
        init: `arguments -> state`, a tree of arrays. By default, the state is the arguments.
        update: `(state, token_id) -> state`, for each token of the reply.
    """

    name: str
    apply: Callable[[Any, Any], Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    init: Callable[[dict[str, Any]], Any] = lambda arguments: arguments
    update: Callable[[Any, Any], Any] = lambda state, token_id: state


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """All that an engine's requests may use. Layers are numbered as in `LLM.forward`."""

    logits_processors: Sequence[LogitsProcessor] = ()
    activation_layers: Sequence[int] = ()
    steering_layers: Sequence[int] = ()
