"""The canonical parameters as a researcher holds them: a tree of plain arrays.

{"embedding": ..., "final_norm": ..., "head": ..., "layers": [{"query": ..., ...}, ...]}
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.errors import RequestError
from jaxserve.layers.embedding import HEAD_TENSOR
from jaxserve.models.spec import ModelSpec, Shapes
from jaxserve.utils.checks import brief
from jaxserve.weights.layout import Layout
from jaxserve.weights.lora import AdapterError, Pairs, pair_tensors, place_pairs

Params = dict[str, Any]
Flat = dict[str, Any]
"""Arrays by names such as `layers.3.query`."""


def flatten(tree: Any) -> Flat:
    def leaves(path: tuple[str, ...], node: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(node, Mapping | list | tuple):
            for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                yield from leaves((*path, str(key)), child)
        else:
            yield ".".join(path), node

    return dict(leaves((), tree))


def check_params(params: Any, spec: ModelSpec) -> Flat:
    """Takes the tree, or arrays under Hugging Face's names. `whole` makes each value an array."""
    if not isinstance(params, Mapping):
        raise RequestError("params", f"must be a dict like llm.params, not {brief(params)}")
    flat = flatten(params)
    layout = Layout.of(spec, {name: getattr(leaf, "shape", ()) for name, leaf in flat.items()})
    if flat.keys().isdisjoint(layout.shapes):
        _check_leaves(flat, spec.parameter_shapes())
        return flat
    spare = spec.unused_tensors()
    spare += (spec.tensor_name(HEAD_TENSOR, flat),) if spec.tied_embeddings else ()
    _check_leaves({n: leaf for n, leaf in flat.items() if not n.startswith(spare)}, layout.shapes)
    return {
        parameter: layout.take(parameter, lambda name, _: flat[name]) for parameter in layout.stored
    }


def as_tensors(params: Params, spec: ModelSpec) -> Flat:
    """Under the Hub's names."""
    return Layout.of(spec, {}).tensors(flatten(params))


def check_adapter(field: str, tree: Any, spec: ModelSpec, max_rank: int) -> Pairs:
    """Takes LoRA's factors in a tree that follows the parameters, or under PEFT's names."""
    for name, leaf in (flat := flatten(tree)).items():
        check_array(field, name or "its root", leaf)
    try:
        return place_pairs(pair_tensors(flat, spec), spec, max_rank)
    except AdapterError as error:
        raise RequestError(field, str(error)) from error


def check_array(field: str, name: str, leaf: Any) -> None:
    if not (hasattr(leaf, "shape") and _is_float(getattr(leaf, "dtype", None))):
        kind = getattr(leaf, "dtype", type(leaf).__name__)
        raise RequestError(field, f"must hold a JAX or NumPy array of floats at {name}, not {kind}")
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.is_deleted():
        raise RequestError(field, f"has a deleted array at {name}: it may have been donated")


def _is_float(dtype: Any) -> bool:
    return hasattr(dtype, "kind") and jnp.issubdtype(dtype, jnp.floating)


def _check_leaves(flat: Flat, shapes: Shapes) -> None:
    for name, leaf in flat.items():
        if name not in shapes:
            raise RequestError("params", f"holds {name}, which the model has no place for")
        check_array("params", name, leaf)
        if leaf.shape != shapes[name]:
            raise RequestError("params", f"has shape {leaf.shape} at {name}, not {shapes[name]}")
    if missing := [name for name in shapes if name not in flat]:
        raise RequestError("params", f"lacks {len(missing)} arrays, among them {missing[0]}")
