"""Loads a vision tower. It stays in floats, and every device has all of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxserve.errors import StartupError
from jaxserve.layers.parameter import Loader, load
from jaxserve.ops.interface import DenseOps
from jaxserve.vision.spec import Tower, Vision
from jaxserve.weights.layout import ALL
from jaxserve.weights.loading import load_whole
from jaxserve.weights.tensor_files import TensorFiles


def has_tower(files: TensorFiles, vision: Vision) -> bool:
    """Whether it has any of the tower's tensors. If so, it must have them all."""
    shapes = {vision.tensor_name(p.tensor, files): p.shape for p in vision.parameters.values()}
    if not any(name in files for name in shapes):
        return False
    files.check(shapes, ignored=("",))
    return True


def load_tower(
    vision: Vision, files: TensorFiles | None, ops: DenseOps, dtype: np.dtype, mesh: Mesh, seed: int
) -> tuple[list[Array], Any]:
    """Its leaves and their structure. Without files, they are random."""

    def read(name: str, part: slice = ALL, /) -> np.ndarray:
        found = cast(TensorFiles, files)
        return found.read(vision.tensor_name(vision.parameters[name].tensor, found), part)

    reader = None if files is None else read
    tower = load_whole(_Builder(vision, ops), vision.parameters, reader, dtype, mesh, seed)
    return jax.tree.flatten(tower)


def read_tower(vision: Vision, files: TensorFiles, ops: DenseOps, dtype: np.dtype) -> list[Any]:
    """The same leaves, in host memory."""

    def read(name: str) -> Any:
        own = vision.parameters[name]
        array = files.read(vision.tensor_name(own.tensor, files)).astype(own.dtype(dtype))
        if not np.isfinite(array).all():
            raise StartupError(f"{name} holds a NaN or an infinity")
        return array

    return jax.tree.leaves(_Builder(vision, ops)(read))


@dataclass(frozen=True)
class _Builder:
    vision: Vision
    ops: DenseOps

    def __call__(self, read: Callable[[str], Array]) -> Tower:
        return load(self.vision.tower(), lambda own: read(own.name), Loader(self.ops))
