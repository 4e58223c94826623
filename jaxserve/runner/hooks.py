"""An engine's hooks, checked against its model, and the device state that they add."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxserve.config import Limits
from jaxserve.errors import StartupError
from jaxserve.models.spec import ModelSpec
from jaxserve.requests.hook_choices import HookOffer
from jaxserve.requests.hooks import Hooks, LogitsProcessor
from jaxserve.runner.state import Part
from jaxserve.sampling.groups import GROUP_ROWS
from jaxserve.sampling.processors import ProcessorRows
from jaxserve.sampling.tracing import Processor, trace_processor
from jaxserve.utils.checks import brief, is_integer


@dataclass(frozen=True, eq=False)
class StepHooks:
    """A kind of hook that the engine lacks has no state, and no place in any program."""

    processors: tuple[Processor, ...] = ()
    activation_layers: tuple[int, ...] = ()
    steering_layers: tuple[int, ...] = ()

    @staticmethod
    def of(hooks: Hooks | None, spec: ModelSpec) -> "StepHooks":
        if hooks is None:
            return StepHooks()
        if not isinstance(hooks, Hooks):
            raise StartupError(f"hooks must be jaxserve.Hooks, not {brief(hooks)}")
        return StepHooks(
            _processors(hooks.logits_processors, spec.vocab_size),
            _layers("activation_layers", hooks.activation_layers, spec, spec.num_layers),
            _layers("steering_layers", hooks.steering_layers, spec, spec.num_layers - 1),
        )

    @property
    def facts(self) -> object:
        """All that programs depend on, but for those that run the processors' own code."""
        return [own.shapes for own in self.processors], self.activation_layers, self.steering_layers

    def offer(self, spec: ModelSpec) -> HookOffer:
        return HookOffer(
            defaults={own.name: own.defaults for own in self.processors},
            activation_layers=self.activation_layers,
            steering_layers=self.steering_layers,
            num_layers=spec.num_layers,
            width=spec.hidden_size,
        )

    def parts(self, *names: Part) -> tuple[Part, ...]:
        """Those of them that the engine has."""
        uses = {
            "processors": self.processors,
            "steering": self.steering_layers,
            "captured": self.activation_layers,
        }
        return tuple(name for name in names if uses[name])

    def blank_state(self, limits: Limits, width: int) -> dict[Part, Any]:
        num_rows, budget = limits.max_num_seqs, limits.max_num_batched_tokens
        state: dict[Part, Any] = {}
        if self.processors:
            state["processors"] = ProcessorRows.blank(self.processors, num_rows)
        if self.steering_layers:
            state["steering"] = jnp.zeros((num_rows, len(self.steering_layers), width), jnp.float32)
        if self.activation_layers:
            state["captured"] = jnp.zeros((budget, len(self.activation_layers), width), jnp.float32)
        return state

    def device_bytes(self, limits: Limits, width: int) -> int:
        """Their state, with a step's copies of it and two steps' activations in flight."""
        num_rows, budget = limits.max_num_seqs, limits.max_num_batched_tokens
        states = (num_rows + 2 * GROUP_ROWS) * sum(own.state_bytes for own in self.processors)
        vectors = (num_rows + budget) * len(self.steering_layers)
        return states + 4 * width * (vectors + 4 * budget * len(self.activation_layers))


def _processors(given: Any, vocab_size: int) -> tuple[Processor, ...]:
    if not isinstance(given, list | tuple) or not all(
        isinstance(own, LogitsProcessor) and isinstance(own.name, str) for own in given
    ):
        expected = "a list of jaxserve.LogitsProcessor, each with a name"
        raise StartupError(f"logits_processors must be {expected}, not {brief(given)}")
    names = [own.name for own in given]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise StartupError(f"two logits processors have the name {repeated[0]!r}")
    return tuple(trace_processor(own, vocab_size) for own in given)


def _layers(setting: str, given: Any, spec: ModelSpec, last: int) -> tuple[int, ...]:
    count = spec.num_layers + 1
    layers: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    if not all(is_integer(n) and -count <= n < count and n % count <= last for n in layers):
        expected = f"a list of numbers from 0 to {last}, or from {-count} to {last - count}"
        raise StartupError(f"{setting} must be {expected}, not {brief(given)}")
    return tuple(sorted({int(layer) % count for layer in layers}))
