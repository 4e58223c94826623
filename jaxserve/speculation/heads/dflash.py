"""DFlash: a whole block of drafts from one non-causal pass over the last token and masks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import run_block
from jaxserve.layers.residual import Residual
from jaxserve.models.llama import Llama
from jaxserve.models.spec import Shapes
from jaxserve.ops.interface import LayerKV
from jaxserve.runner.batch import BatchLayout
from jaxserve.runner.executor import Program
from jaxserve.runner.forward import PagedAttend, lengths_after, paged_context
from jaxserve.runner.state import FIRST_DRAFT, NO_ROW, DeviceState, with_new_blocks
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


class DFlashHead(head.Head):
    scopes = (("blocks", "layers.{}."),)

    def __init__(
        self,
        spec: Llama,
        vocabulary: Shapes,
        aux_width: int,
        mask_token_id: int,
        has_causal_windows: bool,
    ) -> None:
        self.mask_token_id, self.has_causal_windows = mask_token_id, has_causal_windows
        self.vocabulary = head.Vocabulary(vocabulary)
        self.mix = head.matrix("fc.weight", (spec.hidden_size, aux_width))
        self.state_norm = spec.norm("state_norm", "hidden_norm")
        self.blocks = nnx.List(map(spec.block, range(spec.num_layers)))
        self.final_norm = spec.norm("final_norm", "norm")

    def start(self, aux_states: Array, live: Array) -> Array:
        return self.state_norm(self.mix.in_float32(aux_states, live), live)

    def keys_and_values(
        self, embedded: Array, state: Array, context: ForwardContext
    ) -> list[tuple[Array, Array]]:
        """The target's positions never run through the blocks: each projects the same state."""
        layers = (cast(Attention, block.attention) for block in self.blocks)
        return [attention.keys_and_values(state, context) for attention in layers]

    def __call__(
        self, embedded: Array, state: Array, kv: list[LayerKV], context: ForwardContext
    ) -> tuple[Array, Array, list[LayerKV]]:
        x, kv = Residual(embedded), list(kv)
        for index, block in enumerate(self.blocks):
            is_causal = (
                self.has_causal_windows
                and cast(Attention, block.attention).cache.window is not None
            )
            attend = replace(cast(PagedAttend, context.attend), causal=is_causal)
            x, kv[index] = run_block(block, x, kv[index], context._replace(attend=attend))
        return self.final_norm(x.total(), context.live), state, kv


class DFlashDrafter(HeadDrafter):
    def cost(self, num_drafts: int) -> float:
        return self._share if num_drafts else 0

    def _drafting_program(self) -> Program[np.ndarray]:
        runner = self._runner
        largest = runner.token_buckets.fit(runner.model.limits.max_logits)
        return Program(
            self._draft,
            reads=("weights", "draft_weights", "draft_columns", "settings"),
            updates=("draft_kv", "rows"),
            idle_payloads={
                n: layout.pack([]) for n, layout in runner.layouts.items() if n <= largest
            },
        )

    def _drafting_launches(self, chunks: Sequence[ScheduledChunk]) -> list[tuple[int, np.ndarray]]:
        size = self._runner.token_buckets.fit(sum(chunk.length for chunk in chunks))
        return [(size, self._runner.layouts[size].pack(chunks))]

    def _draft(self, size: int, packed: np.ndarray, state: DeviceState) -> tuple[DeviceState, None]:
        """The batch is the one that the target will verify, with a mask in each draft's place."""
        model, (module, target) = self._model, self._modules(state)
        batch = BatchLayout(size, model.limits).on_device(packed)
        rows = with_new_blocks(state.rows, batch.new_blocks)
        context = paged_context(model, batch, rows, lengths_after(batch, rows))

        row, is_mask = batch.rows[batch.owners], batch.depths > 0
        mask_id = cast(DFlashHead, module).mask_token_id
        token_ids = jnp.where(is_mask, mask_id, rows.tokens[row, FIRST_DRAFT - 1])
        embedded = module.vocabulary.embed(token_ids, target)
        normed, _, kv = module(embedded, embedded, state.draft_kv, context)
        logits = module.vocabulary.logits(normed, target, state.draft_columns, context.live)
        row, depth = jnp.where(is_mask, row, NO_ROW), jnp.maximum(batch.depths - 1, 0)
        rows = draw_drafts(model, logits, row, depth, context.live, state.settings, rows)
        return state._replace(draft_kv=kv, rows=rows), None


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
    spec = head.read_head_spec(config | {"model_type": "qwen3"}, target.spec)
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

    vocabulary, columns = head.vocabulary_of(config, spec, target.spec, files)
    aux_width = len(aux_layers) * target.spec.hidden_size
    is_causal = not options.get("sliding_window_non_causal")
    outline = head.HeadOutline(partial(DFlashHead, spec, vocabulary, aux_width, mask, is_causal))
    if files:
        files.check(outline.shapes, ignored=("d2t", "t2d"))
    layout = head.HeadLayout(
        spec=spec,
        aux_layers=aux_layers,
        outline=outline,
        read=files.read if files else None,
        columns=columns,
    )
    return DFlashDrafter.factory(target, layout)
