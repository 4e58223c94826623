"""Gets constrained sequences' masks onto the device, between a step's two launches.

A mask depends on the step before and on the drafts. The host waits for those while the forward
pass runs, so the device stays busy.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from jax import Array

from jaxserve.runner.executor import Executor, Program
from jaxserve.runner.results import LaunchedStep
from jaxserve.runner.state import FIRST_DRAFT, NO_ROW, DeviceState
from jaxserve.sampling.masks import mask_bytes
from jaxserve.scheduler import ScheduledChunk
from jaxserve.text.constraint import NextToken, compute_masks

_MASKS_PER_LAUNCH = 32


class MaskLoader:
    def __init__(self, executor: Executor, vocab_size: int, has_drafts: bool) -> None:
        self._width = mask_bytes(vocab_size)
        idle = {_MASKS_PER_LAUNCH: self._pack([])}
        self._load = executor.add("load_masks", Program(_load_masks, idle, updates=("masks",)))
        if has_drafts:
            self._read = executor.add(
                "read_drafts", Program(_read_drafts, {1: None}, reads=("rows",))
            )

    def read_drafts(self, constrained: Sequence[ScheduledChunk]) -> Array | None:
        """Call it before the forward pass, which its result would otherwise wait for."""
        if any(map(_has_device_drafts, constrained)):
            return self._read(1, None)
        return None

    def load(
        self, sampled: Sequence[ScheduledChunk], previous: LaunchedStep | None, drafts: Array | None
    ) -> None:
        places = _places(sampled, previous, np.asarray(drafts))
        while group := list(islice(places, _MASKS_PER_LAUNCH)):
            self._load(_MASKS_PER_LAUNCH, self._pack(group))

    def _pack(self, group: list[tuple[int, NextToken]]) -> tuple[np.ndarray, np.ndarray]:
        logit_rows = np.full(_MASKS_PER_LAUNCH, NO_ROW, np.int32)
        masks = np.zeros((_MASKS_PER_LAUNCH, self._width), np.uint8)
        if group:
            logit_rows[: len(group)] = [row for row, _ in group]
            masks[: len(group)] = compute_masks([place for _, place in group])[:, : self._width]
        return logit_rows, masks


def _places(
    sampled: Sequence[ScheduledChunk], previous: LaunchedStep | None, device_drafts: np.ndarray
) -> Iterator[tuple[int, NextToken]]:
    """Each constrained row of the step's logits, and what limits its token."""
    in_flight, logit_row = None, 0
    for chunk in sampled:
        sequence, num_logits = chunk.sequence, 1 + len(chunk.drafts)
        if grammar := sequence.grammar:
            output = list(sequence.token_ids[sequence.prompt_len + grammar.num_taken :])
            if previous and sequence.num_pending > num_logits:
                in_flight = in_flight or {
                    g.sequence: ids for g, ids, _ in previous.sampled_tokens()
                }
                output += in_flight[sequence]
            drafts = chunk.drafts
            if _has_device_drafts(chunk):
                drafts = device_drafts[sequence.row, : len(drafts)].tolist()
            yield from enumerate(grammar.advance(output, drafts), logit_row)
        logit_row += num_logits


def _has_device_drafts(chunk: ScheduledChunk) -> bool:
    return bool(chunk.drafts) and chunk.drafts[0] < 0


def _load_masks(
    size: int, payload: tuple[np.ndarray, np.ndarray], state: DeviceState
) -> tuple[DeviceState, None]:
    logit_rows, masks = payload
    return state._replace(masks=state.masks.at[logit_rows].set(masks, mode="drop")), None


def _read_drafts(size: int, payload: None, state: DeviceState) -> tuple[DeviceState, Array]:
    return state, state.rows.tokens[:, FIRST_DRAFT:]
