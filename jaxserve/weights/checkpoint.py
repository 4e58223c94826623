"""Canonical parameters, from the tensors of a Hugging Face checkpoint."""

from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from jaxserve.cache.spec import PagedKV
from jaxserve.errors import StartupError
from jaxserve.layers.embedding import HEAD_TENSOR
from jaxserve.layers.kv_scales import KV_SCALES
from jaxserve.layers.parameter import OUTPUTS, Parameter, Stored, weighted_layers
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.formats import Quantised
from jaxserve.weights.layout import ALL, Layout, whole
from jaxserve.weights.quantised_files import QuantisedFiles, open_tensors


class Reader(Protocol):
    """Gives a parameter by name, or a part of its first axis: a NumPy array, or `Quantised`."""

    def __call__(self, name: str, part: slice = ALL, /) -> Any: ...


class Checkpoint:
    """Checks every name, shape and type against the spec before any tensor is read."""

    def __init__(self, folder: Path, spec: ModelSpec, ignored: tuple[str, ...] = ()) -> None:
        self.files = files = open_tensors(folder, spec.scheme)
        self._spec = spec
        self._layout = Layout.of(spec, files.shapes)
        shapes = self._layout.shapes.items()
        expected = {name: shape for name, shape in shapes if not name.endswith(KV_SCALES)}
        embedding = spec.tensor_name(spec.parameters["embedding"].tensor, files)
        head = spec.tensor_name(HEAD_TENSOR, files)
        has_spare_head = spec.tied_embeddings and head in files  # Writers keep either, or both.
        if has_spare_head:
            expected[head] = expected[embedding]
            if embedding not in files:
                self._layout.stored["embedding"] = Stored(head)
                del expected[embedding]
        files.check(expected, spec.unused_tensors() + ignored)
        if has_spare_head and not np.array_equal(files.read(head), self.read("embedding")):
            raise StartupError(
                f"config.json sets tie_word_embeddings, but {head} differs from {embedding}"
            )

    def read(self, parameter: str, experts: slice = ALL) -> np.ndarray:
        if parameter.endswith(KV_SCALES):
            return self._kv_scales(layer=int(parameter.split(".")[1]))
        return whole(self._layout.take(parameter, self.files.read, experts), np)

    def read_as_stored(self, parameter: str, experts: slice = ALL) -> np.ndarray | Quantised:
        """Leaves it quantised, if its layer can hold it so."""
        if parameter not in self._stays_quantised:
            return self.read(parameter, experts)
        assert isinstance(self.files, QuantisedFiles)
        stored, names = self._layout.stored[parameter], self._layout.names(parameter)
        if "{expert}" in stored.tensor:
            each = map(self.files.read_quantised, names[experts])
            return jax.tree.map(lambda *arrays: np.stack(arrays), *each)
        rows, shape = stored._replace(is_transposed=False), self._spec.parameters[parameter].shape
        matrix = self.files.read_quantised(stored.tensor, experts)
        return matrix.with_outputs(lambda array: rows.view(array, shape))

    def _kv_scales(self, layer: int) -> np.ndarray:
        """Tools keep them at any depth within the attention of the layer that writes the KV."""
        cache = self._spec.caches[layer]
        assert isinstance(self.files, QuantisedFiles) and isinstance(cache, PagedKV)
        writer = layer if cache.source is None else cache.source
        query = self._layout.stored[f"layers.{writer}.query"].tensor
        return self.files.kv_scales(query.rsplit(".", 2)[0])

    @cached_property
    def _stays_quantised(self) -> set[str]:
        names: set[str] = set()
        for prefix, layer in weighted_layers(self._spec.outline):
            matrices = [own.within(prefix) for own in layer.parameters]
            if isinstance(self.files, QuantisedFiles) and self._can_fuse(self.files, matrices):
                names.update(own.name for own in matrices)
        return names

    def _can_fuse(self, files: QuantisedFiles, matrices: list[Parameter]) -> bool:
        """One product takes one format, and one order of inputs."""
        formats = set()
        for matrix in matrices:
            stored = self._layout.stored[matrix.name]
            for encoding in map(files.encoding, self._layout.names(matrix.name)):
                if not (encoding and matrix.may_be_quantised and stored.axis == OUTPUTS):
                    return False
                if encoding.is_transposed != stored.is_transposed:
                    return False
                formats.add(encoding.format)
        if len(formats) != 1:
            return False
        if not getattr(formats.pop(), "is_indexed", False):
            return True
        if matrices[0].is_table:  # No kernel gathers rows whose inputs are reordered.
            return False
        orders = [list(map(files.index, self._layout.names(own.name))) for own in matrices]
        return all(np.array_equal(orders[0], order) for order in orders)
