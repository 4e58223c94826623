"""Gets guided requests' masks onto the device, between a step's two launches.

A mask depends on the step before and on the drafts. The host waits for those while the forward
pass runs, so the device stays busy.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from jax import Array

from jaxserve.runner.executor import Command, Executor, Program
from jaxserve.runner.results import LaunchedStep
from jaxserve.runner.rows import FIRST_DRAFT, NO_ROW, Rows
from jaxserve.sampling.masks import mask_bytes
from jaxserve.scheduler import Grant

_MASKS_PER_LAUNCH = 32


class Guidance:
    def __init__(self, executor: Executor, vocab_size: int, has_drafts: bool) -> None:
        self._executor, self._width = executor, mask_bytes(vocab_size)
        idle = {_MASKS_PER_LAUNCH: self._pack([])}
        executor.programs["load_masks"] = Program(_load_masks, idle, updates=("masks",))
        if has_drafts:
            executor.programs["read_drafts"] = Program(_read_drafts, {1: None}, reads=("rows",))

    def read_drafts(self, guided: Sequence[Grant]) -> Array | None:
        """Call it before the forward pass, which its result would otherwise wait for."""
        if any(map(_has_device_drafts, guided)):
            return self._executor.execute(Command("read_drafts", 1, None))
        return None

    def load(
        self, sampled: Sequence[Grant], previous: LaunchedStep | None, drafts: Array | None
    ) -> None:
        masks = _masks(sampled, previous, np.asarray(drafts))
        while group := list(islice(masks, _MASKS_PER_LAUNCH)):
            self._executor.execute(Command("load_masks", _MASKS_PER_LAUNCH, self._pack(group)))

    def _pack(self, group: list[tuple[int, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        picks = np.full(_MASKS_PER_LAUNCH, NO_ROW, np.int32)
        masks = np.zeros((_MASKS_PER_LAUNCH, self._width), np.uint8)
        for index, pick_and_mask in enumerate(group):
            picks[index], masks[index] = pick_and_mask
        return picks, masks


def _masks(
    sampled: Sequence[Grant], previous: LaunchedStep | None, device_drafts: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Each guided pick's index in the step, and its mask."""
    in_flight, pick = None, 0
    for grant in sampled:
        request, num_picks = grant.request, 1 + len(grant.drafts)
        if guide := request.guide:
            output = request.token_ids[request.prompt_len + guide.num_taken :]
            if previous and request.num_pending > num_picks:
                in_flight = in_flight or {g.request: ids for g, ids, _ in previous.sampled_tokens()}
                output += in_flight[request]
            drafts = grant.drafts
            if _has_device_drafts(grant):
                drafts = device_drafts[request.row, : len(drafts)].tolist()
            yield from enumerate(guide.masks(output, drafts), pick)
        pick += num_picks


def _has_device_drafts(grant: Grant) -> bool:
    return bool(grant.drafts) and grant.drafts[0] < 0


def _load_masks(size: int, payload: tuple[Array, Array], masks: Array) -> tuple:
    picks, new = payload
    return masks.at[picks].set(new, mode="drop"), None


def _read_drafts(size: int, payload: None, rows: Rows) -> tuple:
    return (rows.tokens[:, FIRST_DRAFT:],)
