"""DFlash: a whole block of drafts from one non-causal pass over the last token and masks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.errors import StartupError
from jaxserve.models import families
from jaxserve.models.layer import Layer, Norm, ParameterSource, Projection, Step
from jaxserve.models.residual import Residual
from jaxserve.models.spec import ModelSpec, Shapes
from jaxserve.ops.interface import DenseOps, LayerKV, RaggedBatch
from jaxserve.runner.batch import BatchLayout
from jaxserve.runner.executor import Command, Program
from jaxserve.runner.forward import PagedAttend, locate_tokens
from jaxserve.runner.rows import FIRST_DRAFT, NO_ROW, Rows
from jaxserve.sampling.settings import Settings
from jaxserve.scheduler import ScheduledChunk
from jaxserve.speculation.drafter import DrafterFactory, Target
from jaxserve.speculation.heads import head
from jaxserve.speculation.heads.drafter import HeadDrafter
from jaxserve.speculation.passes import draw_drafts
from jaxserve.utils.checks import is_integer

_NOT_IMPLEMENTED = (
    "use_swa",
    "causal",
    "attention_sink_bias",
    "add_swa_attention_sink_bias",
    "sample_from_anchor",
)


class DFlashHead(nnx.Module):
    def __init__(
        self,
        spec: ModelSpec,
        shapes: Shapes,
        mask_token_id: int,
        has_causal_windows: bool,
        ops: DenseOps,
        read: ParameterSource,
    ) -> None:
        self.ops, self.mask_token_id = ops, mask_token_id
        self.has_causal_windows = has_causal_windows
        self.vocabulary = head.Vocabulary(ops, shapes, read)
        self.mix = Projection(ops, read("fc.weight"))
        self.state_norm = Norm(spec, ops, read("hidden_norm.weight"))
        self.layers = nnx.List(
            Layer(spec, ops, head.layer_source(read, f"layers.{n}."), n)
            for n in range(spec.num_layers)
        )
        self.final_norm = Norm(spec, ops, read("norm.weight"))

    def start(self, aux_states: Array, live: Array) -> Array:
        return self.state_norm(self.ops.logits(aux_states, self.mix.weight, live), live)

    def context(self, embedded: Array, state: Array, step: Step) -> list[tuple[Array, Array]]:
        """Context never runs through the layers: each projects the same state."""
        return [layer.keys_and_values(state, step) for layer in self.layers]

    def __call__(
        self, embedded: Array, state: Array, kv: list[LayerKV], step: Step
    ) -> tuple[Array, Array, list[LayerKV]]:
        x, kv = Residual(embedded), list(kv)
        for index, layer in enumerate(self.layers):
            is_causal = self.has_causal_windows and layer.window is not None
            attend = replace(cast(PagedAttend, step.attend), causal=is_causal)
            x, kv[index] = layer(x, kv[index], step._replace(attend=attend))
        return self.final_norm(x.total(), step.live), state, kv


class DFlashDrafter(HeadDrafter):
    def cost(self, num_drafts: int) -> float:
        return self._share if num_drafts else 0

    def _drafting_program(self) -> Program:
        runner = self._runner
        largest = runner.token_buckets.fit(runner.model.limits.max_logits)
        return Program(
            self._draft,
            reads=("weights", "draft_weights", "settings"),
            updates=("draft_kv", "rows"),
            idle_payloads={
                n: layout.pack([]) for n, layout in runner.layouts.items() if n <= largest
            },
        )

    def _drafting_commands(self, chunks: Sequence[ScheduledChunk]) -> list[Command]:
        size = self._runner.token_buckets.fit(sum(chunk.length for chunk in chunks))
        return [Command("draft", size, self._runner.layouts[size].pack(chunks))]

    def _draft(
        self,
        size: int,
        packed: Array,
        target_weights: list[Array],
        weights: tuple,
        settings: Settings,
        kv: list[LayerKV],
        rows: Rows,
    ) -> tuple:
        """The batch is the one that the target will verify, with a mask in each draft's place."""
        model, target = self._model, self._runner.model.decoder(target_weights)
        module, columns = self._unflatten(weights)
        batch = BatchLayout(size, model.limits).view(packed)
        rows, live = (
            rows.with_new_blocks(batch.rows, batch.new_block_columns, batch.new_blocks),
            batch.counts[0],
        )
        lengths = jnp.diff(batch.query_starts)
        kv_lens = jnp.where(lengths > 0, rows.num_computed[batch.rows] + lengths, 0)
        ragged = RaggedBatch(rows.page_table[batch.rows], kv_lens, batch.query_starts)
        positions, slots = locate_tokens(ragged, batch.owners, model.limits.block_size)

        row, is_mask = batch.rows[batch.owners], batch.depths > 0
        token_ids = jnp.where(is_mask, module.mask_token_id, rows.tokens[row, FIRST_DRAFT - 1])
        embedded = module.vocabulary.embed(token_ids, target)
        attend = PagedAttend(model.backend.attention, ragged, slots, causal=False)
        normed, _, kv = module(embedded, embedded, kv, Step.at(model.spec, positions, live, attend))
        logits = module.vocabulary.logits(normed, target, columns, live)
        row, depth = jnp.where(is_mask, row, NO_ROW), jnp.maximum(batch.depths - 1, 0)
        return kv, draw_drafts(model, logits, row, depth, live, settings, rows), None


def open_dflash(target: Target) -> DrafterFactory:
    config, files = head.open_head(target)
    options: dict[str, Any] = config | (config.get("dflash_config") or {})
    if refused := [name for name in _NOT_IMPLEMENTED if options.get(name)]:
        raise StartupError(f"the DFlash drafter's {refused[0]} is not implemented")
    has_windows = "sliding_attention" in (config.get("layer_types") or ())
    if has_windows and "speculators_model_type" not in config:
        raise StartupError("sliding_attention in DFlash is implemented only in speculators' format")
    block_size = options.get("block_size")
    if isinstance(block_size, int) and target.speculation.num_speculative_tokens >= block_size:
        raise StartupError(f"the DFlash drafter's block_size allows {block_size - 1} drafts")
    spec = head.read_head_spec(config | {"model_type": "qwen3"}, families.QWEN3, target.spec)
    # Its own format counts the layers whose outputs it reads, and the speculators format inputs.
    outputs = options.get("target_layer_ids")
    if isinstance(outputs, list) and all(map(is_integer, outputs)):
        options["aux_hidden_state_layer_ids"] = [layer + 1 for layer in outputs]
    if "aux_hidden_state_layer_ids" not in options:
        raise StartupError("the drafter is not in a DFlash layout: it lists no target_layer_ids")
    aux_layers = head.check_aux_layers(options["aux_hidden_state_layer_ids"], target.spec)
    mask = options.get("mask_token_id")
    if not (isinstance(mask, int) and 0 <= mask < spec.vocab_size):
        raise StartupError("the DFlash drafter needs a mask_token_id within the vocabulary")

    shapes, columns = head.vocabulary_of(config, spec, target.spec, files)
    shapes["fc.weight"] = spec.hidden_size, len(aux_layers) * target.spec.hidden_size
    shapes["hidden_norm.weight"] = shapes["norm.weight"] = (spec.hidden_size,)
    for index in range(spec.num_layers):
        shapes |= head.layer_shapes(spec, f"layers.{index}.")
    if files:
        files.check(shapes, ignored=("d2t", "t2d"))
    create = partial(DFlashHead, spec, shapes, mask, not options.get("sliding_window_non_causal"))
    layout = head.HeadLayout(
        spec=spec, aux_layers=aux_layers, shapes=shapes, create=create, files=files, columns=columns
    )
    return DFlashDrafter.factory(target, layout)
