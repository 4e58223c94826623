"""Which of Hugging Face's tensors hold each canonical parameter."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.models.family import GATE_AND_UP
from jaxserve.models.spec import ModelSpec, Shapes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Half:
    """The gates or the ups of a layer's experts, left joined so that they are copied only once."""

    both: Any
    index: int = field(metadata={"static": True})


class Layout:
    """The Hub's names, or those of transformers 5's modules where they are `present`."""

    def __init__(self, spec: ModelSpec, present: Container[str] = ()) -> None:
        self.names: dict[str, str | list[str]] = {}
        """Each parameter's tensor, or each of its experts'."""
        self.shapes: Shapes = {}
        """By tensor."""
        for parameter, shape in spec.parameter_shapes().items():
            self.names[parameter] = name = spec.family.tensor_name(parameter, present)
            if "{expert}" in name:
                self.names[parameter] = each = [name.format(expert=n) for n in range(shape[0])]
                self.shapes |= dict.fromkeys(each, shape[1:])
            elif name.endswith(GATE_AND_UP):
                self.shapes[name] = shape[0], 2 * shape[1], shape[2]
            else:
                self.shapes[name] = shape

    def take(self, parameter: str, tensor: Callable[[str], Any]) -> Any:
        """A pytree of the tensors as they are, for `whole`."""
        if isinstance(name := self.names[parameter], list):
            return list(map(tensor, name))
        if name.endswith(GATE_AND_UP):
            return _Half(tensor(name), int(parameter.endswith("expert_up")))
        return tensor(name)


def whole(taken: Any, numpy: ModuleType = jnp) -> Any:
    """A parameter as one array."""
    if isinstance(taken, _Half):
        return numpy.split(taken.both, 2, axis=1)[taken.index]
    return numpy.stack(taken) if isinstance(taken, list) else taken
