"""Images in random traffic, against a device that knows what each row of the image cache holds."""

import random
from dataclasses import replace

import pytest

from jaxserve.requests.images import PromptImages, Span, Tile
from jaxserve.scheduler import Scheduler
from tests.scheduler.simulation import Row, Simulation, undisturbed_tokens

TILE_TOKENS, NUM_STAGES = 5, 4
TILES = [Tile(size, (), TILE_TOKENS, bytes([n])) for n, size in enumerate([6, 6, 6, 11])]


def with_tower(has_whole_spans=False, image_rows=2 * TILE_TOKENS, image_stages=1, **settings):
    simulation = Simulation(**settings)
    limits = replace(simulation.limits, image_rows=image_rows, has_whole_spans=has_whole_spans)
    limits = replace(limits, image_stages=image_stages)
    simulation.scheduler = Scheduler(simulation.config, limits, simulation.pacer)
    return simulation


def add(simulation, tiles, opening=1, **options):
    """Every image has the same token ids."""
    starts = range(opening, opening + len(tiles) * (TILE_TOKENS + 1), TILE_TOKENS + 1)
    spans = tuple(Span(n, n + TILE_TOKENS, tile) for n, tile in zip(starts, tiles, strict=True))
    prompt = [1] * opening + ([0] * TILE_TOKENS + [1]) * len(tiles)
    return simulation.add_samples(prompt, images=PromptImages(spans), **{"seeds": [0]} | options)


@pytest.fixture(autouse=True)
def kv_depends_on_images(monkeypatch):
    def kv(row, position, table, of_text=Row.kv):
        spans = row.sequence.images.spans if row.sequence.images else ()
        return of_text(row, position, table), [own for own in spans if own.start <= position]

    monkeypatch.setattr(Row, "kv", kv)


def check_plans(simulation, has_whole_spans):
    cache, begun = {}, None
    for plan in simulation.plans:
        sizes = [tile.size for tile, _, stages in plan.encodings if not stages]
        assert len(sizes) == 1 or sum(sizes) <= simulation.limits.max_num_batched_tokens
        for tile, rows, stages in plan.encodings:
            if stages:
                assert begun == ((tile, stages.start) if stages.start else None)
                assert bool(rows) == (stages.stop == NUM_STAGES)
                begun = None if rows else (tile, stages.stop)
            cache |= {row: (tile, n) for n, row in enumerate(rows)}
        for chunk in plan.chunks:
            start, end, images = chunk.start, chunk.start + chunk.length, chunk.sequence.images
            spans = images.spans if images else ()
            wanted = {p: (s.tile, p - s.start) for s in spans for p in range(s.start, s.end)}
            found = {
                position: cache[row]
                for offset, rows in chunk.image_rows
                for position, row in enumerate(rows, start + offset)
            }
            assert found == {p: own for p, own in wanted.items() if start <= p < end}
            assert not (has_whole_spans and any(s.start < end < s.end for s in spans))
            assert not (has_whole_spans and any(s.start < start < s.end for s in spans))


@pytest.mark.parametrize("stages", [1, NUM_STAGES])
@pytest.mark.parametrize("has_whole_spans", [False, True])
def test_each_image_token_reads_its_own_row(has_whole_spans, stages):
    num_preemptions = 0
    for seed in range(150):
        rng = random.Random(seed)
        is_hybrid = not has_whole_spans and rng.random() < 0.3
        simulation = with_tower(
            has_whole_spans,
            image_stages=stages,
            budget=rng.choice([9, 16, 40] if has_whole_spans else [2, 7, 40]),
            rows=4,
            num_blocks=10,
            max_drafts=rng.choice([0, 2]),
            num_host_blocks=rng.choice([0, 20]),
            window=4,
            window_groups=rng.choice([0, 1]),
            snapshot_blocks=int(is_hybrid),
            target_seconds=rng.choice([None, 2]),
            long_prefill_token_threshold=0 if has_whole_spans else rng.choice([0, 3]),
        )
        for _ in range(30):
            if rng.random() < 0.3:
                tiles = rng.choices(TILES, k=rng.randint(1, 3))
                seeds, opening = range(rng.choice([1, 3])), rng.choice([0, 2])
                add(simulation, tiles, opening, seeds=seeds, max_tokens=rng.randint(1, 18))
            if rng.random() < 0.1:
                simulation.add([2] * rng.randint(1, 9), max_tokens=rng.randint(1, 18))
            simulation.step()
        simulation.run()
        check_plans(simulation, has_whole_spans)
        assert all(own.token_ids == undisturbed_tokens(own) for own in simulation.sequences)
        num_preemptions += simulation.scheduler.num_preemptions
    assert num_preemptions


def test_others_go_on_while_a_large_picture_is_encoded():
    simulation = with_tower(budget=11, image_rows=100)
    stream = simulation.add([2], max_tokens=20)
    add(simulation, TILES)
    steps = simulation.run()
    assert [len(plan.encodings) for plan in simulation.plans[:5]] == [1, 1, 1, 1, 0]
    assert all(stream in granted for granted in steps[:5])


@pytest.mark.parametrize("opening", [0, 1])
def test_a_later_stream_waits_neither_for_a_picture_nor_for_its_prompt(opening):
    simulation = with_tower(budget=3, image_stages=NUM_STAGES)
    add(simulation, TILES[-1:], opening)
    stream = simulation.add([2], max_tokens=20)
    assert all(stream in simulation.step() for _ in range(20))
    assert list(simulation.unfinished) == [stream]


def test_a_whole_span_outgrows_the_longest_chunk():
    simulation = with_tower(True, long_prefill_token_threshold=2)
    add(simulation, TILES[:1])
    plans = [simulation.scheduler.schedule() for _ in range(3)]
    assert [plan.chunks[0].length for plan in plans] == [1, TILE_TOKENS, 1]
