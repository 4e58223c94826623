"""A request's use of its engine's hooks, checked and made into arrays off the step loop."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxserve.errors import RequestError
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.utils.checks import brief

Arguments = dict[str, np.ndarray]

_FITTING_KINDS = {"b": "b", "i": "iu", "f": "iuf"}


class HookChoice(NamedTuple):
    arguments: dict[str, Arguments]
    """For each logits processor that it uses."""
    steering: np.ndarray | None  # float32[the engine's steering layers, width]
    steering_digest: bytes | None
    reply_layers: dict[int, int]
    """For each layer as the request numbers it, its place among the engine's activation layers."""
    prompt_layers: dict[int, int]


NO_HOOKS = HookChoice({}, None, None, {}, {})


@dataclass(frozen=True, eq=False, kw_only=True)
class HookOffer:
    """An engine's hooks, as its clients know them. No layer's number here is negative."""

    defaults: dict[str, Arguments] = field(default_factory=dict)
    """By logits processor."""
    activation_layers: tuple[int, ...] = ()
    steering_layers: tuple[int, ...] = ()
    num_layers: int = 0
    width: int = 0

    def choose(self, params: SamplingParams) -> HookChoice:
        steering, chosen = self._steering(params.steering or {}), params.extra_args or {}

        def places(field: str) -> dict[int, int]:
            asked = getattr(params, field) or ()
            return {layer: self._place(field, layer, "activation_layers") for layer in asked}

        return HookChoice(
            arguments={name: self._arguments(name, given) for name, given in chosen.items()},
            steering=steering,
            steering_digest=None if steering is None else hashlib.sha256(steering.data).digest(),
            reply_layers=places("activations"),
            prompt_layers=places("prompt_activations"),
        )

    def _place(self, field: str, layer: int, setting: str) -> int:
        offered = getattr(self, setting)
        number = layer + self.num_layers + 1 if layer < 0 else layer
        if number not in offered:
            problem = f"names layer {layer}, and the hooks' {setting} are {list(offered)}"
            raise RequestError(field, problem)
        return offered.index(number)

    def _steering(self, vectors: Mapping[int, Any]) -> np.ndarray | None:
        if not vectors:
            return None
        stacked = np.zeros((len(self.steering_layers), self.width), np.float32)
        for layer, vector in vectors.items():
            place = self._place("steering", layer, "steering_layers")
            if len(vector) != self.width:
                problem = f"needs vectors of the model's width, {self.width}, not {len(vector)}"
                raise RequestError("steering", problem)
            stacked[place] += vector
        return stacked

    def _arguments(self, name: str, given: Any) -> Arguments:
        if name not in self.defaults:
            known = f"the hooks' logits_processors are {list(self.defaults)}"
            raise RequestError("extra_args", f"names {brief(name)}, and {known}")
        defaults = self.defaults[name]
        if not isinstance(given, Mapping) or any(key not in defaults for key in given):
            expected = f"a dict with keys among {list(defaults)}"
            raise RequestError("extra_args", f"must give {name!r} {expected}, not {brief(given)}")
        arguments = dict(defaults)
        for key, value in given.items():
            like, array = defaults[key], as_argument(value, defaults[key].dtype)
            if array is None or array.shape != like.shape:
                expected = f"{key} as {like.dtype}{list(like.shape)}"
                raise RequestError(
                    "extra_args", f"must give {name!r} {expected}, not {brief(value)}"
                )
            arguments[key] = array
        return arguments


def as_argument(value: Any, dtype: np.dtype | None = None) -> np.ndarray | None:
    """A copy in bool, int32 or float32. None if that would lose more than a float's last digits."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    kind = array.dtype.kind
    if dtype is None:
        dtype = np.dtype({"b": "bool", "f": "float32"}.get(kind, "int32"))
    if kind not in _FITTING_KINDS[dtype.kind]:
        return None
    with np.errstate(over="ignore"):
        cast = array.astype(dtype)
    is_kept = np.isfinite(cast) == np.isfinite(array) if dtype.kind == "f" else cast == array
    return cast if is_kept.all() else None
