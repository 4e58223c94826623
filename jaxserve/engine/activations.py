"""A completion's activations, from the steps that capture them to its outputs."""

from typing import NamedTuple

import numpy as np

from jaxserve.requests.hook_choices import HookChoice

ByLayer = dict[int, np.ndarray]
"""Each is float32 `[tokens, width]`."""


class NewActivations(NamedTuple):
    reply: ByLayer
    prompt: ByLayer | None


class PendingActivations:
    """Those that no update has carried yet."""

    def __init__(self, hooks: HookChoice, reports_prompt: bool) -> None:
        self._hooks = hooks
        self._prompt: list[np.ndarray] | None = [] if reports_prompt else None
        self._sampled: np.ndarray | None = None

    def add(self, rows: np.ndarray, is_sampled: bool) -> None:
        if is_sampled:
            self._sampled = rows
        elif self._prompt is not None:
            self._prompt.append(rows)

    def take(self, num_tokens: int) -> NewActivations | None:
        """The rows past `num_tokens` are of drafts that were wrong, or that came after the end."""
        sampled, self._sampled = self._sampled, None
        if sampled is None:
            return None
        prompt = None
        if self._prompt is not None:  # Its last token is the first that is drawn from.
            rows, self._prompt = np.concatenate([*self._prompt, sampled[:1]]), None
            prompt = _by_layer(rows, self._hooks.prompt_layers)
        return NewActivations(_by_layer(sampled[:num_tokens], self._hooks.reply_layers), prompt)


def joined(parts: list[ByLayer]) -> ByLayer | None:
    if not parts:
        return None
    return {layer: np.concatenate([part[layer] for part in parts]) for layer in parts[0]}


def _by_layer(rows: np.ndarray, places: dict[int, int]) -> ByLayer:
    return {layer: rows[:, place].copy() for layer, place in places.items()}
