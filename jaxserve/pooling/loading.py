"""A pooling model's weights: an encoder or a decoder, and perhaps a classifier's head."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.errors import StartupError
from jaxserve.layers.decoder import Decoder
from jaxserve.layers.embedding import HEAD_TENSOR
from jaxserve.layers.parameter import Loader, load
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.backend import Backend
from jaxserve.pooling.description import PoolingModel
from jaxserve.pooling.encoder import Encoder, EncoderSpec
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.checks import brief, is_integer
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.loading import load_decoder
from jaxserve.weights.tensor_files import TensorFiles

Read = Callable[..., np.ndarray]
"""Takes a tensor's name and the sizes of its axes, and gives it in float32."""
Head = list[tuple[np.ndarray, np.ndarray]]
"""Matrices with their biases. A tanh comes between two."""


class Weights(NamedTuple):
    body: Encoder | Decoder
    head: Head


def load_weights(
    model: PoolingModel, backend: Backend, mesh: Mesh, tokenizer: Tokenizer | None, seed: int | None
) -> Weights:
    """With a seed, they are random."""
    spec, count = model.spec, len(model.offer.labels)
    files = TensorFiles(model.files.with_weights()) if seed is None else None
    read = _reader(files) if files else _random_reader(seed or 0)
    if isinstance(spec, EncoderSpec):
        encoder = load(
            Encoder(spec),
            lambda own: jax.device_put(
                read(own.tensor, *own.shape).astype(own.dtype(backend.dtype)), mesh.local_devices[0]
            ),
            Loader(backend.dense),
        )
        return Weights(encoder, _encoder_head(spec, read, count) if count else [])
    if files is None or not any(HEAD_TENSOR.removesuffix("weight") in name for name in files):
        if files and model.answers and not spec.tied_embeddings:
            raise StartupError(f"classifier_from_token needs {HEAD_TENSOR}, which is missing")
        spec = replace(spec, tied_embeddings=True)  # No head is needed.
    checkpoint = Checkpoint(files.folder, spec, ignored=("score.",)) if files else None
    head: Head = []
    if model.answers and checkpoint:
        head = _answers_head(model, spec, checkpoint, tokenizer)
    elif count:
        bias = read("score.bias", count) if files and "score.bias" in files else None
        matrix = read("score.weight", count, spec.hidden_size)
        head = [(matrix, np.zeros(count, np.float32) if bias is None else bias)]
    stored = checkpoint.read_as_stored if checkpoint else None
    return Weights(load_decoder(spec, stored, backend.dense, backend.dtype, mesh, seed or 0), head)


def _encoder_head(spec: EncoderSpec, read: Read, count: int) -> Head:
    is_bert, width = spec.padding_id is None, spec.hidden_size
    modules = (
        ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    )
    return [
        (read(f"{module}.weight", outputs, width), read(f"{module}.bias", outputs))
        for module, outputs in zip(modules, (width, count), strict=True)
    ]


def _answers_head(
    model: PoolingModel, spec: ModelSpec, checkpoint: Checkpoint, tokenizer: Tokenizer | None
) -> Head:
    """The sigmoid of a difference of two logits is the softmax of the two."""
    if spec.outline.ends.logit_scaling != (1, None):
        raise StartupError("classifier_from_token is not implemented for scaled or capped logits")
    rows = []
    for answer in model.answers:
        ids = tokenizer.ids_of([answer]) if tokenizer and isinstance(answer, str) else [answer]
        if not (ids and is_integer(token := next(iter(ids))) and 0 <= int(token) < spec.vocab_size):
            raise StartupError(f"classifier_from_token has {brief(answer)}, which is no token")
        row = slice(int(token), int(token) + 1)
        rows.append(checkpoint.read("embedding" if spec.tied_embeddings else "head", row))
    *no, yes = (row.astype(np.float32) for row in rows)
    return [(yes - sum(no), np.zeros(1, np.float32))]


def _reader(files: TensorFiles) -> Read:
    """Other tensors, such as a head for masked words, are left unread."""

    def usual(name: str) -> str:
        name = name.removeprefix("bert.").removeprefix("roberta.")
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    names = {usual(name): name for name in files}

    def read(name: str, *shape: int) -> np.ndarray:
        if name not in names:
            raise StartupError(f"{files.folder} lacks the tensor {name}")
        files.check({names[name]: shape}, ignored=("",))
        return files.read(names[name]).astype(np.float32, copy=False)

    return read


def _random_reader(seed: int) -> Read:
    random = np.random.default_rng(seed)
    return lambda name, *shape: random.standard_normal(shape, np.float32) * shape[-1] ** -0.5
