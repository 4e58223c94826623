"""A smaller model of the same vocabulary.

Its KV pool has the target's blocks and page tables, but it keeps its own computed lengths. It runs
only when drafts are wanted, and first catches up on what it has missed.
"""

from collections import abc
from collections.abc import Mapping
from functools import partial
from itertools import takewhile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.errors import StartupError
from jaxserve.layers.context import ForwardContext
from jaxserve.models.files import ModelFiles
from jaxserve.models.registry import read_spec
from jaxserve.runner import Runner
from jaxserve.runner.batch import BatchLayout
from jaxserve.runner.executor import Program
from jaxserve.runner.forward import paged_context, places_of
from jaxserve.runner.model import Model
from jaxserve.runner.sizing import DrafterRequirements
from jaxserve.runner.state import FIRST_DRAFT, DeviceState
from jaxserve.scheduler import DraftTokens, ScheduledChunk, Sequence, StepPlan
from jaxserve.speculation.drafter import Drafter, DrafterFactory, Target
from jaxserve.speculation.passes import Pass, draw_drafts, passes
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.weights.checkpoint import Checkpoint
from jaxserve.weights.loading import load_whole


def open_draft_model(target: Target) -> DrafterFactory:
    files = ModelFiles.open(str(target.speculation.model), download_dir=target.config.download_dir)
    spec = read_spec(files.config_json())
    if spec.vocab_size != target.spec.vocab_size:
        raise StartupError(
            f"the draft model's vocabulary has {spec.vocab_size} tokens, "
            f"and the target's {target.spec.vocab_size}"
        )
    if spec.device_states:
        raise StartupError(
            "a draft model with recurrent layers is not implemented: use mtp, ngram or eagle3"
        )
    _check_spellings(files.folder, target.files.folder)
    backend = target.backend_for(spec)
    is_dummy = target.config.load_format == "dummy"
    reader = None if is_dummy else Checkpoint(files.with_weights(), spec).read_as_stored

    def build(runner: Runner) -> Drafter:
        executor, seed = runner.executor, target.config.seed or 0
        create, parameters = partial(spec.load, backend.dense), spec.parameters
        decoder = load_whole(create, parameters, reader, backend.dtype, executor.mesh, seed)
        weights, structure = jax.tree.flatten(decoder)
        executor.state = executor.state._replace(draft_weights=weights)
        return DraftModel(runner, Model(spec, backend, runner.model.limits, structure))

    requirements = DrafterRequirements(num_parameters=spec.num_parameters, spec=spec)
    return DrafterFactory(build=build, requirements=requirements, facts=backend)


def _check_spellings(*folders: Path) -> None:
    if all(map(Tokenizer.exists_in, folders)):
        # Added tokens are left out: a tuned model may have renamed a spare id.
        backends = (Tokenizer(folder).hugging_face.backend_tokenizer for folder in folders)
        ours, theirs = (backend.get_vocab(with_added_tokens=False) for backend in backends)
        if ours != theirs:
            raise StartupError("the draft model's vocabulary has other tokens than the target's")


class DraftModel(Drafter):
    def __init__(self, runner: Runner, model: Model) -> None:
        self._runner, self._model = runner, model
        targets = sum(parameter.size for parameter in runner.model.spec.device_parameters)
        self._share = model.spec.num_parameters / targets
        self._num_computed: dict[int | None, int] = {}  # By row.
        self._drafting: set[Sequence] = set()
        """Those whose last step had drafts, and so lack at most the tokens in their row."""
        self._filled_blocks: set[int] = set()

        runner.executor.declare("draft_kv", lambda: {"draft_kv": model.allocate_kv()})
        self._catch_up = runner.executor.add(
            "draft_catch_up",
            Program(
                partial(catch_up, model),
                idle_payloads={size: self._pack([], size) for size in runner.token_buckets.sizes},
                reads=("draft_weights", "rows"),
                updates=("draft_kv",),
            ),
        )
        self._draft = runner.executor.add(
            "draft",
            Program(
                partial(draft, model),
                idle_payloads={size: Pass.pack([], size) for size in runner.sequence_buckets.sizes},
                reads=("draft_weights", "settings"),
                updates=("draft_kv", "rows"),
            ),
        )

    def has_guess(self, sequence: Sequence) -> bool:
        return len(sequence.token_ids) < self._model.spec.max_positions

    def cost(self, num_drafts: int) -> float:
        return num_drafts * self._share

    def backlog(self, sequence: Sequence) -> int:
        if sequence in self._drafting:
            return 0
        # A first pass computes the two tokens in the row, and one of those may be in flight.
        needed = len(sequence.token_ids) + bool(sequence.num_pending) - 2
        return max(needed - self._num_computed[sequence.row], 0)

    def offer(self, wanted: Mapping[Sequence, int]) -> DraftTokens:
        """Catches up by at most one token budget. A sequence that is still behind waits."""
        budget, chunks = self._model.limits.max_num_batched_tokens, []
        for sequence in wanted:
            self._skip_filled_blocks(sequence)
            if length := min(self.backlog(sequence), budget):
                start = self._num_computed[sequence.row]
                chunks.append(ScheduledChunk(sequence, start, length, is_sampled=False))
                self._advance(sequence, start + length)
                budget -= length
        if chunks:
            size = self._runner.token_buckets.fit(sum(chunk.length for chunk in chunks))
            self._catch_up(size, self._pack(chunks, size))
        return super().offer({r: count for r, count in wanted.items() if not self.backlog(r)})

    def propose(self, plan: StepPlan) -> None:
        block_size = self._model.limits.block_size
        for sequence, num_reused, _ in plan.admissions:
            self.forget(sequence.blocks[num_reused // block_size :])
            self._num_computed[sequence.row] = 0
        drafting = []
        for chunk in plan.chunks:
            if chunk.grew:
                self._filled_blocks.discard(chunk.sequence.blocks[-1])
            if chunk.drafts:
                drafting.append(chunk)
                self._advance(chunk.sequence, len(chunk.sequence.token_ids))
        self._drafting = {chunk.sequence for chunk in drafting}
        for size, payload in passes(drafting, self._runner.sequence_buckets):
            self._draft(size, payload)

    def forget(self, blocks: abc.Sequence[int]) -> None:
        self._filled_blocks.difference_update(blocks)

    def _skip_filled_blocks(self, sequence: Sequence) -> None:
        """A prefix that it computed for another sequence needn't be computed again."""
        if self._num_computed[sequence.row] == 0:
            filled = list(takewhile(self._filled_blocks.__contains__, sequence.blocks))
            self._num_computed[sequence.row] = len(filled) * self._model.limits.block_size

    def _advance(self, sequence: Sequence, num_computed: int) -> None:
        size, before = self._model.limits.block_size, self._num_computed[sequence.row]
        self._filled_blocks.update(sequence.blocks[before // size : num_computed // size])
        self._num_computed[sequence.row] = num_computed

    def _pack(self, chunks: list[ScheduledChunk], size: int) -> tuple[np.ndarray, np.ndarray]:
        kv_lens = np.zeros(min(size, self._model.limits.max_num_seqs), np.int32)
        kv_lens[: len(chunks)] = [chunk.start + chunk.length for chunk in chunks]
        return self._runner.layouts[size].pack(chunks), kv_lens


def catch_up(
    model: Model, size: int, payload: tuple[np.ndarray, np.ndarray], state: DeviceState
) -> tuple[DeviceState, None]:
    packed, kv_lens = payload
    batch = BatchLayout(size, model.limits).on_device(packed)
    context = paged_context(model, batch, state.rows, jnp.asarray(kv_lens))
    decoder, places = model.decoder(state.draft_weights), places_of(model, [context])
    decoded = decoder(batch.token_ids, state.draft_kv, context, places)
    return state._replace(draft_kv=decoded.kv), None


def draft(
    model: Model, size: int, payload: np.ndarray, state: DeviceState
) -> tuple[DeviceState, None]:
    """A first pass takes two tokens, since the last draft of a step is accepted but never fed."""
    own, decoder = Pass.on_device(payload), model.decoder(state.draft_weights)
    rows = own.with_its_blocks(state.rows)
    width, num_computed = jnp.where(own.depth[0] == 0, 2, 1), rows.num_computed[own.rows]
    attend, positions, owners = own.attend_last(model, rows, num_computed + 1 + own.depth, width, 2)
    columns = jnp.maximum(FIRST_DRAFT - 1 + positions - num_computed[owners], 0)
    is_long = rows.is_long[own.rows[owners]]
    context = ForwardContext(attend, positions, own.live * width, is_long=is_long)
    token_ids = rows.tokens[own.rows[owners], columns]
    decoded = decoder(token_ids, state.draft_kv, context, places_of(model, [context]))
    logits = decoder.ends.head(decoded.hidden[(jnp.arange(size) + 1) * width - 1], own.live)
    rows = draw_drafts(model, logits, own.rows, own.depth, own.live, state.settings, rows)
    return state._replace(draft_kv=decoded.kv, rows=rows), None
