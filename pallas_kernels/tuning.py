"""Tile sizes as data. The defaults come from the card's capacities; none has been timed."""

from dataclasses import dataclass, replace
from itertools import product

ROWS = 64
"""The query rows of one warpgroup: the height of Hopper's matrix instruction."""

# A Hopper block's 227 KiB, less Mosaic's scratch for reductions and our barriers.
_SHARED_MEMORY = 224 * 1024


def _require_one_of(name: str, value: int, allowed: tuple[int, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, not {value}")


def _require_at_least(name: str, value: int, least: int) -> None:
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


@dataclass(frozen=True)
class Tiling:
    """How one launch of the Mosaic kernel cuts its work."""

    consumers: int  # warpgroups that share each step's keys, with 64 query rows each
    keys: int  # keys in a step
    stages: int  # steps whose pages shared memory holds

    def __post_init__(self) -> None:
        _require_one_of("consumers", self.consumers, (1, 2))
        _require_one_of("keys", self.keys, (64, 128))
        _require_at_least("stages", self.stages, 2)

    def bfloat16_stages(self, quantised: bool) -> int:
        """Quantised pages are widened just ahead of their use: one step for each consumer."""
        return self.consumers if quantised else self.stages

    def fits(self, head_dim: int, *, quantised: bool = False) -> bool:
        """Whether the queries, keys, values and outputs fit in shared memory."""
        rows = 2 * self.consumers * ROWS + 2 * self.bfloat16_stages(quantised) * self.keys
        code_rows = 2 * self.stages * self.keys if quantised else 0  # each with room for a scale
        return rows * head_dim * 2 + code_rows * (head_dim + 4) <= _SHARED_MEMORY


@dataclass(frozen=True)
class MosaicTuning:
    """The defaults are for bfloat16 pages at head size 128."""

    prefill: Tiling = Tiling(consumers=2, keys=128, stages=2)
    decode: Tiling = Tiling(consumers=1, keys=64, stages=6)
    pieces_per_block: int = 2  # long tiles split until every block has about this many pieces
    min_piece_keys: int = 256  # a tile of no more keys than this stays whole
    blocks: int | None = None  # by default, one for each multiprocessor

    def __post_init__(self) -> None:
        _require_one_of("decode.consumers", self.decode.consumers, (1,))
        _require_at_least("pieces_per_block", self.pieces_per_block, 1)
        _require_at_least("min_piece_keys", self.min_piece_keys, 1)
        if self.blocks is not None:
            _require_at_least("blocks", self.blocks, 1)


@dataclass(frozen=True)
class TritonTuning:
    rows: int = 64  # query rows in a tile; raised if one group needs more
    keys: int = 64  # keys in a step
    warps: int = 4
    stages: int = 2
    pieces_per_block: int = 2  # long tiles split until every block has about this many pieces
    min_piece_keys: int = 256  # a tile of no more keys than this stays whole
    blocks: int | None = None  # that run at once; by default, one for each multiprocessor

    def __post_init__(self) -> None:
        _require_one_of("rows", self.rows, (16, 32, 64, 128))
        _require_one_of("keys", self.keys, (16, 32, 64, 128))
        _require_one_of("warps", self.warps, (1, 2, 4, 8))
        _require_at_least("stages", self.stages, 1)
        _require_at_least("pieces_per_block", self.pieces_per_block, 1)
        _require_at_least("min_piece_keys", self.min_piece_keys, 1)
        if self.blocks is not None:
            _require_at_least("blocks", self.blocks, 1)

    def shared_memory(self, head_dim: int) -> int:
        """An upper bound, in bytes: the queries, a step's keys and values, and their weights."""
        return 2 * (head_dim * (self.rows + self.stages * self.keys) + self.rows * self.keys)


def default_triton_tuning(head_dim: int, shared_memory: int) -> TritonTuning:
    """The most keys in a step that leave a block within the card's `shared_memory`."""
    # The sums of 64 rows of 512 would take more registers than four warps have.
    usual = TritonTuning() if head_dim <= 256 else TritonTuning(rows=32, warps=8)
    tunings = [replace(usual, keys=keys) for keys in (64, 32, 16)]
    return next(tuning for tuning in tunings if tuning.shared_memory(head_dim) <= shared_memory)


def default_mosaic_tuning(head_dim: int, *, quantised: bool = False) -> MosaicTuning:
    if head_dim == 64:
        return MosaicTuning(prefill=Tiling(2, 128, 4), decode=Tiling(1, 128, 6))
    if head_dim == 256:
        return MosaicTuning(prefill=Tiling(1, 64, 2), decode=Tiling(1, 64, 2))
    if quantised:
        return MosaicTuning(prefill=Tiling(2, 64, 4), decode=Tiling(1, 64, 8))
    return MosaicTuning()


def mosaic_candidates(head_dim: int) -> list[MosaicTuning]:
    """Tunings to sweep, the default first. Each other changes its prefill, decode or splitting."""
    default = default_mosaic_tuning(head_dim)
    tilings = [Tiling(*sizes) for sizes in product((1, 2), (64, 128), (2, 3, 4, 6))]
    tilings = [tiling for tiling in tilings if tiling.fits(head_dim)]
    candidates = [
        default,
        *(replace(default, prefill=t) for t in tilings if t.consumers == default.prefill.consumers),
        *(replace(default, decode=t) for t in tilings if t.consumers == 1),
        *(replace(default, pieces_per_block=pieces) for pieces in (1, 4)),
        *(replace(default, min_piece_keys=keys) for keys in (128, 512)),
    ]
    return list(dict.fromkeys(candidates))


def triton_candidates() -> list[TritonTuning]:
    """Tunings to sweep, the default first."""
    return [
        TritonTuning(),
        TritonTuning(stages=3),
        TritonTuning(keys=32),
        TritonTuning(rows=16),
        TritonTuning(rows=16, keys=128),
        TritonTuning(rows=128, warps=8),
        TritonTuning(pieces_per_block=1),
        TritonTuning(pieces_per_block=4),
    ]
