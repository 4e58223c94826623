import asyncio
from contextlib import aclosing

import pytest

from jaxserve import AsyncLLM, EngineStoppedError, RequestOutputKind, SamplingParams
from jaxserve.scheduler import StepPlan
from tests.engine.helpers import greedy, on_engine, prompt

ENDLESS = greedy(max_tokens=None, ignore_eos=True)
NOTHING = StepPlan([], [], [], {}, {}, [])


@pytest.fixture(scope="module")
def llm(tiny_folder):
    llm = AsyncLLM(tiny_folder, max_num_seqs=8)
    yield llm
    llm.shutdown()


async def collect(stream):
    return [output async for output in stream]


def test_every_output_kind_tells_the_same_story(llm):
    def run(kind):
        params = SamplingParams(n=2, seed=0, max_tokens=40, logprobs=1, output_kind=kind)
        return asyncio.run(collect(llm.generate(prompt(5), params)))

    [final] = run(RequestOutputKind.FINAL_ONLY)
    assert run(RequestOutputKind.CUMULATIVE)[-1].outputs == final.outputs
    deltas = run(RequestOutputKind.DELTA)
    assert [output.finished for output in deltas] == [False] * (len(deltas) - 1) + [True]
    for whole in final.outputs:
        parts = [part for output in deltas for part in output.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert parts[-1].cumulative_logprob == whole.cumulative_logprob


@pytest.fixture
def held_at_two_tokens(llm, monkeypatch):
    """Stops scheduling, so that a request is surely still open when the test acts on it."""
    scheduler = llm._core.engine.scheduler
    schedule = scheduler.schedule

    def stall(draft_tokens):
        is_held = any(len(r.token_ids) >= r.prompt_len + 2 for r in scheduler.running)
        return NOTHING if is_held else schedule(draft_tokens)

    monkeypatch.setattr(scheduler, "schedule", stall)


def test_abort_ends_the_stream_and_frees_the_id(llm, held_at_two_tokens):
    async def run():
        async for output in llm.generate(prompt(5), ENDLESS, "one"):
            if not output.finished:
                with pytest.raises(ValueError, match="request_id"):
                    await anext(llm.generate(prompt(5), ENDLESS, "one"))
                await llm.abort("one")
        return output.outputs[0].finish_reason

    assert [asyncio.run(run()), asyncio.run(run())] == ["abort", "abort"]


def test_leaving_a_stream_frees_its_blocks(llm, held_at_two_tokens):
    async def run():
        async with aclosing(llm.generate(prompt(50), ENDLESS)) as stream:
            await anext(stream)
            assert on_engine(llm, lambda engine: engine.scheduler.cache.pool.usage) > 0

    asyncio.run(run())
    assert on_engine(llm, lambda engine: engine.scheduler.cache.pool.usage) == 0


def test_closing_fails_open_streams(tiny_folder, monkeypatch):
    async def run():
        async with AsyncLLM(tiny_folder) as llm:
            monkeypatch.setattr(llm._core.engine.scheduler, "schedule", lambda _: NOTHING)
            reading = asyncio.create_task(collect(llm.generate("a", ENDLESS)))
            await asyncio.sleep(0)
        await reading

    with pytest.raises(EngineStoppedError, match="the engine is closed"):
        asyncio.run(run())
