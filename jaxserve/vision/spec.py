"""What a family that takes images must say of its tower."""

from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from flax import nnx
from jax import Array

from jaxserve.layers.parameter import Parameter, declared
from jaxserve.models.config_json import Options
from jaxserve.models.spec import ModelSpec
from jaxserve.vision.preprocessor import Preprocessor


class Tower(nnx.Module):
    """The encoder, with its projection to the decoder's width. Every device has all of it.

    A tile may be too much for a step, so a tower can stop after any block, and go on later.
    """

    def begin(self, *inputs: Array) -> Array:
        """The float32 carry, of `Vision.carry_shape`, before the first block."""
        raise NotImplementedError

    def advance(self, carry: Array, first: Array, end: Array, *inputs: Array) -> Array:
        """Runs the blocks from `first` to before `end`."""
        raise NotImplementedError

    def finish(self, carry: Array) -> Array:
        """`[num_tokens(size), 1 + len(added_layers), H]`.

        Index 0 of the second axis replaces the embedding, after `input_scale`.
        """
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Vision(ABC):
    """One tower's sizes, with no arrays. Each family is a subclass."""

    model_types: ClassVar[tuple[str, ...]]
    attends_both_ways: ClassVar[bool] = False
    """Whether a tile's tokens all see each other in the decoder. No chunk then ends among them."""
    has_positions: ClassVar[bool] = False
    """Whether its preprocessor gives `positions`."""

    preprocessor: Preprocessor
    sizes: tuple[int, ...]
    """The encoder's buckets, in patches, smallest first."""
    added_layers: tuple[int, ...] = ()
    """The decoder's blocks to whose inputs the encoder's further outputs are added."""
    num_stages: int
    """How many blocks it has."""

    @classmethod
    @abstractmethod
    def read(cls, config_json: Options, settings: Options, spec: ModelSpec) -> Self:
        """`settings` are those of `preprocessor_config.json`, with `mm_processor_kwargs`."""

    @abstractmethod
    def tower(self) -> Tower:
        """A new one, with no arrays yet."""

    @abstractmethod
    def blank_inputs(self, size: int) -> tuple[np.ndarray, ...]:
        """Those of a tile of that size, to compile against."""

    @abstractmethod
    def num_tokens(self, size: int) -> int:
        """The most that a tile of that size gives."""

    @abstractmethod
    def activation_bytes(self, size: int) -> int:
        """An upper bound on the encoder's working memory."""

    @abstractmethod
    def carry_shape(self, size: int) -> tuple[int, ...]:
        """Of what one stage leaves for the next. Its first axis is `size`."""

    def tensor_names(self, tensor: str) -> tuple[str, ...]:
        """What a checkpoint may call a declared tensor. The Hub's name is first."""
        return tensor, f"model.{tensor}"

    def tensor_name(self, tensor: str, present: Container[str]) -> str:
        names = self.tensor_names(tensor)
        return next((name for name in names if name in present), names[0])

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in declared(self.tower())}

    @property
    def num_parameters(self) -> int:
        return sum(own.size for own in self.parameters.values())
