"""Fits a head to the target's next-token distributions."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxserve.layers.context import ForwardContext
from jaxserve.layers.dense_attention import DenseAttend
from jaxserve.layers.embedding import LogitScaling
from jaxserve.models.llama import Llama
from jaxserve.models.spec import Shapes
from jaxserve.ops.xla import XlaDense
from jaxserve.speculation.heads.eagle3 import Eagle3Head, Eagle3Options
from jaxserve.speculation.heads.head import HeadOutline
from jaxserve.training.corpus import Corpus
from jaxserve.utils.progress import progress_bar

# The layers of some models differ a hundredfold in scale, so each one is normed on its own.
OPTIONS = Eagle3Options(fc_norm=True)
Parameters = dict[str, Array]

_WINDOWS, _WINDOW = 4, 192
_PEAK_RATE, _WARM_UP = 2e-3, 0.03
_SECOND_PASS_WEIGHT = 0.3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Teacher:
    """The target's own parameters. The head shares its embedding, and copies rows of its head."""

    embedding: Any
    final_norm: Any
    output: Any
    """Only the rows of the draft vocabulary."""
    logit_scaling: LogitScaling = field(metadata={"static": True})


def distil(
    spec: Llama, teacher: Teacher, corpus: Corpus, seconds: float, epochs: float, seed: int
) -> Parameters:
    """Trains until the time or the epochs are spent, with the rate falling to zero by then."""
    rng = np.random.default_rng(seed)
    parameters = _initial(_outline(spec).shapes, teacher, rng)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.95))
    state, teacher = optimizer.init(parameters), jax.device_put(teacher)

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(
        parameters: Parameters, state: Any, teacher: Teacher, batch: Corpus, rate: float
    ) -> tuple:
        gradients = jax.grad(_loss)(parameters, spec, teacher, batch)
        changes, state = optimizer.update(gradients, state)
        return jax.tree.map(lambda old, change: old - rate * change, parameters, changes), state

    size = len(corpus.next_ids)
    window = min(_WINDOW + 2, size)
    num_steps, start, shown = max(epochs * size / (_WINDOWS * window), 1), time.monotonic(), 0
    with progress_bar("Training", 1000) as advance:
        step = 0
        while (
            done := max(step / num_steps, (time.monotonic() - start) / seconds if step else 0)
        ) < 1:
            index = rng.integers(size - window + 1, size=(_WINDOWS, 1)) + np.arange(window)
            batch = Corpus._make(column[index] for column in corpus)
            rate = _PEAK_RATE * min((done + 1e-3) / _WARM_UP, 1, 2 * (1 - done))
            parameters, state = jax.block_until_ready(
                update(parameters, state, teacher, batch, rate)
            )
            advance(int(1000 * done) - shown)
            step, shown = step + 1, int(1000 * done)
        advance(1000 - shown)
    return parameters


def _outline(spec: Llama) -> HeadOutline:
    return HeadOutline(partial(Eagle3Head, spec, OPTIONS, {}, spec.hidden_size))


def _initial(shapes: Shapes, teacher: Teacher, rng: np.random.Generator) -> Parameters:
    def value(shape: tuple[int, ...]) -> np.ndarray:
        return np.ones(shape) if len(shape) == 1 else rng.normal(0, 0.3 / shape[1] ** 0.5, shape)

    values = {name: value(shape) for name, shape in shapes.items()} | {
        "norm.weight": teacher.final_norm
    }
    return {name: jnp.array(array, jnp.float32) for name, array in values.items()}


def _loss(parameters: Parameters, spec: Llama, teacher: Teacher, batch: Corpus) -> Array:
    """The first window also takes a second pass on the head's own state, as deeper drafts do."""
    ops = XlaDense()
    head = _outline(spec).load(ops, parameters.__getitem__)
    length = batch.next_ids.shape[1] - 2
    live, output = jnp.int32(length), ops.pack(teacher.output)

    def teach(hidden: Array) -> Array:
        normed = ops.rms_norm(hidden, teacher.final_norm, spec.norm_epsilon, live)
        return jax.nn.softmax(teacher.logit_scaling(ops.logits(normed, output, live)))

    def run(window: Corpus, wanted: Array, state: Array, shift: int) -> tuple[Array, Array]:
        here, following = slice(shift, shift + length), slice(shift + 1, shift + 1 + length)
        positions = window.positions[here]
        context = ForwardContext(DenseAttend(positions[None]), positions, live)
        normed, state, _ = head(teacher.embedding[window.next_ids[here]], state, [None], context)
        errors = optax.softmax_cross_entropy(ops.logits(normed, output, live), wanted[following])
        counts = window.in_reply[here] & (window.positions[following] > shift)
        return jnp.where(counts, errors, 0).mean(), state

    def first_pass(window: Corpus, wanted: Array) -> tuple[Array, Array]:
        return run(window, wanted, head.start(window.aux_states[:length], live), 0)

    wanted = jax.vmap(teach)(batch.hidden)
    losses, states = jax.vmap(first_pass)(batch, wanted)
    second, _ = run(Corpus._make(column[0] for column in batch), wanted[0], states[0], 1)
    return losses.mean() + _SECOND_PASS_WEIGHT * second
