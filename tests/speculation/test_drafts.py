"""A miswired drafter still gives the right text, so its drafts are held to dense ones."""

import numpy as np
import pytest

from jaxserve import SamplingParams
from jaxserve.ops.noise import gumbel, noise_keys
from tests.engine.helpers import generate, prompt
from tests.needs import slow
from tests.speculation import checkpoints as kinds

# How far a draft's score may be below the best. Among random tokens that gap is about 9.
BOUNDS = {"float32": 1e-3, "bfloat16": 0.3}
HOT = 6  # The shared noise then makes even a random head's drafts pass often.


def record_drafts(llm):
    """Gathers (request, position of its last token, drafts) from the batches that were verified."""
    runner, found = llm._core.engine.runner, []
    launch = runner.launch

    def recording(plan):
        step, offset = launch(plan), 0
        activations = runner.executor.state.activations
        token_ids, positions = (
            np.array(activations.token_ids).tolist(),
            np.array(activations.positions).tolist(),
        )
        for chunk in plan.chunks:
            if chunk.drafts:
                found.append(
                    (
                        chunk.sequence,
                        positions[offset],
                        token_ids[offset + 1 : offset + chunk.length],
                    )
                )
            offset += chunk.length
        return step

    runner.launch = recording
    return found


def noise(seed, positions):
    seeds = np.uint32([divmod(seed, 2**32)] * len(positions))
    return np.asarray(gumbel(noise_keys(seeds, np.array(positions)), kinds.VOCABULARY))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, "float32") for kind in (kinds.eagle3, kinds.mtp, kinds.dflash)),
        *((kind, "bfloat16") for kind in (kinds.eagle3_speculators, kinds.dflash_speculators)),
        *(slow(kind, "float32") for kind in (kinds.eagle3_specforge, kinds.draft_model)),
        *(slow(kind, "bfloat16") for kind in (kinds.eagle3_windowed, kinds.dflash_windowed)),
        *(slow(kind, "bfloat16") for kind in (kinds.mtp, kinds.draft_model)),
    ],
)
def test_drafts_equal_the_dense_ones(target, tmp_path, kind, dtype):
    drafter = kinds.write_drafter(kind, tmp_path, target.weights)
    long = prompt(70)["prompt_token_ids"]
    # After the first: a hit that parts where a block ends, a hit within one, and a shared prompt.
    waves = [
        [(long, 0, 1)],
        [
            ([*long[:32], 9, 9], HOT, 1),
            ([*long[:56], 9], HOT, 1),
            ([5], HOT, 1),
            (long[5:27], HOT, 2),
        ],
        [([*long[:32], 9, 9, *long[:20]], 0, 1)],
    ]
    with target.engine(
        drafter.setting, dtype=dtype, max_num_batched_tokens=16, max_num_seqs=4
    ) as llm:
        drafted, hits = record_drafts(llm), 0
        for wave in waves:
            prompts = [{"prompt_token_ids": ids} for ids, _, _ in wave]
            params = [
                SamplingParams(temperature=t, n=n, seed=3, max_tokens=18, ignore_eos=True)
                for _, t, n in wave
            ]
            hits += sum(output.num_cached_tokens > 0 for output in generate(llm, prompts, params))
    assert hits == 3
    assert {accepted for _, accepted in llm.outcomes} == {0, 1, 2, 3}

    for sequence, position, drafts in drafted:
        scores = drafter.reference(list(sequence.token_ids[: position + 1]), drafts)
        scores += (
            sequence.params.temperature
            * noise(sequence.seed, range(position + 1, position + 4))[: len(drafts)]
        )
        shortfall = scores.max(axis=1) - scores[range(len(drafts)), drafts]
        assert shortfall.max() <= BOUNDS[dtype], (sequence.prompt_len, position, drafts)


def test_an_idle_draft_model_does_nothing_and_then_catches_up(target):
    """The target drafts for itself, so one wrong slot of the drafter's KV shows as a rejection."""
    setting = {
        "method": "draft_model",
        "model": str(target.folder),
        "num_speculative_tokens": 3,
        "adaptive": False,
    }
    with target.engine(setting) as llm:
        speculator, executor = llm._core.engine.speculator, llm._core.engine.runner.executor
        wanted, execute, steps = speculator.wanted, executor.execute, []

        def sometimes(running):
            steps.append([])
            return wanted(running) if len(steps) % 7 in (0, 1, 3) and len(steps) > 10 else {}

        speculator.wanted = sometimes
        executor.execute = lambda command: steps[-1].append(command.program) or execute(command)
        for _ in range(2):  # The second time, its blocks are there already.
            generate(
                llm, [prompt(50), prompt(9)], SamplingParams(seed=1, max_tokens=60, ignore_eos=True)
            )
    assert not any(program.startswith("draft") for step in steps[:10] for program in step)
    assert len(llm.outcomes) > 20
    assert all(drafted == accepted for drafted, accepted in llm.outcomes)


@pytest.mark.parametrize("kind", [kinds.draft_model, kinds.eagle3, kinds.dflash])
def test_steps_overlap_when_drafts_are_made_on_the_device(target, tmp_path, kind):
    with target.engine(kinds.write_drafter(kind, tmp_path, None).setting) as llm:
        engine, overlapped = llm._core.engine, []
        launch = engine.runner.launch

        def recording(plan):
            if plan.chunks[0].drafts:
                overlapped.append(engine._in_flight is not None)
            return launch(plan)

        engine.runner.launch = recording
        generate(llm, prompt(5), SamplingParams(max_tokens=20, ignore_eos=True))
    assert overlapped and all(overlapped)


def test_drafts_past_the_end_of_a_request_are_not_counted(target):
    setting = {"method": "draft_model", "model": str(target.folder), "adaptive": False}
    ending = SamplingParams(logit_bias={9: 100}, stop_token_ids=[9], min_tokens=1, max_tokens=40)
    with target.engine(setting | {"num_speculative_tokens": 3}) as llm:
        generate(llm, prompt(5), ending)
        generate(llm, prompt(5), SamplingParams(max_tokens=1))  # The wasted step is in by now.
    assert len(llm.outcomes) == 1
