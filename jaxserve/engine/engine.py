"""One step: schedule, launch, and commit what came back. Everything here runs on one thread."""

import random
import time

from jaxserve.config import EngineConfig, Limits
from jaxserve.engine.completion import Completion
from jaxserve.engine.messages import EngineRequest, Update
from jaxserve.engine.sleep_mode import SleepMode
from jaxserve.engine.stats import Stats
from jaxserve.engine.stats_recorder import StatsRecorder
from jaxserve.requests.outputs import Scores
from jaxserve.runner import LaunchedStep, Runner
from jaxserve.runner.offload import Offloader
from jaxserve.runner.results import StepResult
from jaxserve.scheduler import DraftTokens, Scheduler, Sequence, StepPlan
from jaxserve.scheduler.pacer import Pacer
from jaxserve.speculation.speculator import Speculator
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.profiling import host_phase
from jaxserve.weights.lora import Adapter


class Engine:
    """A scheduler and a runner, and the completions that they are working on.

    Call `add`, and then `step` for as long as it `has_work`. `EngineLoop` does that on a thread.
    """

    def __init__(
        self,
        config: EngineConfig,
        limits: Limits,
        runner: Runner,
        tokenizer: Tokenizer | None,
        speculator: Speculator | None = None,
        offloader: Offloader | None = None,
    ) -> None:
        self._pacer = None
        if config.target_itl_ms:
            sizes = () if runner.model.backend.skips_padding else runner.token_buckets.sizes
            self._pacer = Pacer(config.target_itl_ms / 1000, limits, sizes)
        self.scheduler = Scheduler(config, limits, self._pacer)
        self.runner = runner
        self.speculator = speculator
        self.sleep_mode = SleepMode(runner, self.scheduler)
        self._offloader = offloader
        self._was_idle = False
        self._tokenizer = tokenizer
        self._overlaps = config.async_scheduling
        self._seeds = random.Random(config.seed or 0)
        self._completions: dict[Sequence, Completion] = {}
        self._unfinished: dict[int, dict[Sequence, None]] = {}  # By request's key, in order.
        self._in_flight: LaunchedStep | None = None
        self._recorder = StatsRecorder()

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight or self.scheduler.has_work)

    def holds(self, key: int) -> bool:
        return key in self._unfinished

    def reseed(self, seed: int | str | None) -> None:
        """For the requests that bring no seed. None takes the system's randomness."""
        self._seeds.seed(seed)

    def add(
        self, request: EngineRequest, adapter: Adapter | None = None, first_place: int = 0
    ) -> None:
        """Queues all of a request's completions, or none.

        Args:
            request: what `InputProcessor.request` gave.
            adapter: the one that `request.lora` names.
            first_place: how many completions were submitted with it, and before it.
        """
        self.sleep_mode.require_whole_weights()
        seed = request.params.seed
        if seed is None or seed == -1:
            seed = self._seeds.getrandbits(64)
        completions = [
            Completion(request, index, (seed + index) % 2**64, adapter, self._tokenizer)
            for index in range(request.params.n)
        ]
        sequences = [completion.sequence for completion in completions]
        self._unfinished[request.key] = dict.fromkeys(sequences)
        self._recorder.added(request)
        for place, completion in enumerate(completions, first_place):
            if request.params.n > 1:
                completion.sequence.siblings = sequences
            self._completions[completion.sequence] = completion
            self.scheduler.add(completion.sequence, place=place)

    def abort(self, key: int) -> list[Update]:
        """Ends the request with that key, if it is open, and returns its last updates."""
        updates, version = [], self.runner.weight_version
        for sequence in list(self._unfinished.get(key, ())):
            self.scheduler.finish(sequence, "abort")
            updates.append(self._report(sequence, None, time.monotonic(), version))
        return updates

    def step(self) -> list[Update]:
        """With overlap, this launches one step and then waits for the step before it."""
        updates, draft_tokens = self._draft(self.speculator) if self.speculator else ([], None)
        with host_phase("schedule"):
            plan = self._schedule(draft_tokens)
        with host_phase("launch"):
            if plan.encodings and self.runner.images:
                self.runner.images.encode(plan.encodings)
            step = self._launch(plan) if plan.chunks else None
        if self._overlaps:
            step, self._in_flight = self._in_flight, step
        return updates + self._collect(step)

    def take_stats(self) -> Stats:
        return self._recorder.take(self.scheduler, self._completions, self.sleep_mode.sleep_level)

    def close(self) -> None:
        if self._offloader:
            self._offloader.close()
        self.sleep_mode.close()
        self.runner.close()

    def _schedule(self, draft_tokens: DraftTokens | None) -> StepPlan:
        if self._offloader is None:
            return self.scheduler.schedule(draft_tokens)
        self._offloader.land(waits=self._was_idle)
        self._offloader.begin(plan := self.scheduler.schedule(draft_tokens))
        self._was_idle = not plan.chunks
        if self.speculator:
            self.speculator.drafter.forget([b for restore in plan.restores for b in restore.blocks])
        return plan

    def _draft(self, speculator: Speculator) -> tuple[list[Update], DraftTokens]:
        updates = []
        with host_phase("draft"):
            wanted = speculator.wanted(self.scheduler.running)
            if wanted and speculator.drafter.needs_last_token:
                updates, self._in_flight = self._collect(self._in_flight), None
            return updates, speculator.draft_tokens(wanted)

    def _launch(self, plan: StepPlan) -> LaunchedStep:
        for admission in plan.admissions:
            self._recorder.admitted(self._completions[admission.sequence])
        if self._pacer:
            self._pacer.launching(plan.chunks)
        self.runner.timer.launching()
        return (self.speculator or self.runner).launch(plan)

    def _collect(self, step: LaunchedStep | None) -> list[Update]:
        if step is None:
            return []
        with host_phase("wait"):
            result = step.wait()
        with host_phase("commit"):
            seconds = self.runner.timer.finished()
            if self._pacer:
                self._pacer.finished(seconds)
            self._recorder.stepped(step.num_tokens, result.draft_outcomes)
            if self.speculator:
                self.speculator.finished(step, result, seconds)
            return self._commit(result, step.weight_version)

    def _commit(self, result: StepResult, version: int) -> list[Update]:
        now = time.monotonic()
        for sequence, prompt_scores in result.prompt_scores:
            if (
                completion := self._completions.get(sequence)
            ) and completion.prompt_scores is not None:
                completion.prompt_scores += prompt_scores
        for sequence, is_sampled, rows in result.captured:
            if (completion := self._completions.get(sequence)) and completion.activations:
                completion.activations.add(rows, is_sampled)
        updates = []
        for chunk, token_ids, scores in result.samples:
            sequence = chunk.sequence
            if sequence.finish_reason:  # It has ended since the launch.
                continue
            if token_ids and not (
                sequence.grammar and self._completions[sequence].grammar_has_failed
            ):
                self.scheduler.commit(chunk, token_ids)
                updates.append(self._report(sequence, scores, now, version))
            else:
                updates += self._fail(sequence, now, version)
        return updates

    def _fail(self, sequence: Sequence, now: float, version: int) -> list[Update]:
        """A NaN may have come from a shared block, so a request gets one more try on its own."""
        completion = self._completions[sequence]
        self.scheduler.finish(sequence, "error")
        if completion.is_isolated or completion.grammar_has_failed:
            return [self._report(sequence, None, now, version)]
        completion.isolate()
        self._release(sequence)
        unfinished = self._unfinished[completion.request.key]
        del self._completions[sequence], unfinished[sequence]
        self._completions[completion.sequence] = completion
        unfinished[completion.sequence] = None
        self.scheduler.add(completion.sequence, is_retry=True)
        return []

    def _report(
        self, sequence: Sequence, scores: list[Scores] | None, now: float, version: int
    ) -> Update:
        completion = self._completions[sequence]
        update = completion.report(scores, version)
        self._recorder.updated(completion, update, now)
        if update.finish_reason:
            if sequence.finish_reason is None:  # A stop string, which the scheduler can't see.
                self.scheduler.finish(sequence, update.finish_reason)
            del self._completions[sequence], self._unfinished[completion.request.key][sequence]
            self._release(sequence)
            if not self._unfinished[completion.request.key]:
                del self._unfinished[completion.request.key]
        return update

    def _release(self, sequence: Sequence) -> None:
        if self.speculator:
            self.speculator.drafter.release(sequence)
        # Siblings hold each other, so until the last has ended these would stay in memory.
        sequence.grammar = None
