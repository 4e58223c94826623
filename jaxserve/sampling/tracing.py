"""Checks a user's logits processor, and traces it once. Programs are built from that trace."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxserve.errors import StartupError
from jaxserve.requests.hook_choices import Arguments, as_argument
from jaxserve.requests.hooks import LogitsProcessor
from jaxserve.utils.checks import brief

State = list[Array]
"""The leaves of a user's tree."""

_CALLBACK = re.compile(r"custom_call @\w*callback")


class Processor(NamedTuple):
    name: str
    defaults: Arguments
    shapes: list[ShapeDtypeStruct]
    """Of one sequence's `State`."""
    init: Callable[[Arguments], State]
    apply: Callable[[State, Array], Array]
    update: Callable[[State, Array], State]

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.shapes)


class _Trace(NamedTuple):
    call: Callable[..., State]
    result: Any
    """As a tree of shapes."""
    text: str


def trace_processor(given: LogitsProcessor, vocab_size: int) -> Processor:
    def refusal(problem: str) -> StartupError:
        return StartupError(f"logits processor {given.name!r}: {problem}")

    def trace(part: str, *operands: Any, must_give: Any = None) -> _Trace:
        try:
            traced = _trace(getattr(given, part), *operands)
        except Exception as error:
            raise refusal(f"{part} raised {type(error).__name__}: {error}") from error
        if _CALLBACK.search(traced.text):
            raise refusal(f"{part} calls back into Python, which a step can't")
        if must_give is not None and _described(traced.result) != _described(must_give):
            expected, found = _described(must_give), _described(traced.result)
            raise refusal(f"{part} must give {expected}, not {found}")
        return traced

    if not isinstance(given.arguments, Mapping):
        raise refusal(f"arguments must be a dict of defaults, not {brief(given.arguments)}")
    defaults = {}
    for key, value in given.arguments.items():
        if not isinstance(key, str) or (default := as_argument(value)) is None:
            raise refusal(f"argument {key!r} must be a number or an array, not {brief(value)}")
        defaults[key] = default
    init = trace("init", _shapes(defaults))
    state, logits = _shapes(init.result), ShapeDtypeStruct((vocab_size,), jnp.float32)
    if any(map(_is_key, leaves := jax.tree.leaves(state))):
        raise refusal("its state holds a random key: keep jax.random.key_data of it")
    apply = trace("apply", state, logits, must_give=logits)
    update = trace("update", state, ShapeDtypeStruct((), jnp.int32), must_give=state)
    return Processor(
        name=given.name,
        defaults=defaults,
        shapes=leaves,
        init=init.call,
        apply=lambda state, logits: apply.call(state, logits)[0],
        update=update.call,
    )


def _trace(function: Callable, *operands: Any) -> _Trace:
    # JAX keeps a function's traces, so each engine gives it a new function.
    closed, result = jax.make_jaxpr(lambda *own: function(*own), return_shape=True)(*operands)
    # Copies, which the user can't edit and which belong to no device.
    constants = [own if _is_key(own) else np.array(own) for own in closed.consts]

    def call(*own: Any) -> State:
        results = jax.core.eval_jaxpr(closed.jaxpr, constants, *jax.tree.leaves(own))
        return list(map(jnp.asarray, results))

    rows = [ShapeDtypeStruct((2, *leaf.shape), leaf.dtype) for leaf in jax.tree.leaves(operands)]
    on_rows = jax.jit(jax.vmap(call, axis_size=2), keep_unused=True)
    return _Trace(call, result, on_rows.lower(rows).as_text())


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _described(tree: Any) -> str:
    return str(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)).replace("'", "")
