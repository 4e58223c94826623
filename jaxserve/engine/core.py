"""One step: schedule, launch, and commit what came back. Everything here runs on one thread."""

import random
import time

from jaxserve.config import EngineConfig, Limits
from jaxserve.engine.job import Job, Update
from jaxserve.engine.sample import Sample
from jaxserve.engine.sleep_mode import SleepMode
from jaxserve.engine.stats import Stats, StatsRecorder
from jaxserve.engine.step_timer import StepTimer
from jaxserve.runner import LaunchedStep, Runner
from jaxserve.runner.offload import Offloader
from jaxserve.runner.results import StepResult
from jaxserve.sampling.logprobs import Scores
from jaxserve.scheduler import DraftTokens, Scheduler, Sequence, StepPlan
from jaxserve.scheduler.pacer import Pacer
from jaxserve.speculation.speculator import Speculator
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.profiling import host_phase


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        limits: Limits,
        runner: Runner,
        tokenizer: Tokenizer | None,
        speculator: Speculator | None = None,
        offloader: Offloader | None = None,
    ) -> None:
        pacer = self._timer = None
        if config.target_itl_ms:
            sizes = () if runner.model.backend.skips_padding else runner.token_buckets.sizes
            pacer = Pacer(config.target_itl_ms / 1000, limits, sizes)
            self._timer = StepTimer(pacer, runner.executor)
        self.scheduler = Scheduler(config, limits, pacer)
        self.runner = runner
        self.speculator = speculator
        self.sleep_mode = SleepMode(runner, self.scheduler)
        self._offloader = offloader
        self._was_idle = False
        self._tokenizer = tokenizer
        self._overlaps = config.async_scheduling
        self._seeds = random.Random(config.seed or 0)
        self._samples: dict[Sequence, Sample] = {}
        self._jobs: dict[Job, dict[Sequence, None]] = {}  # Its unfinished samples.
        self._in_flight: LaunchedStep | None = None
        self._recorder = StatsRecorder()

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight or self.scheduler.has_work)

    def holds(self, job: Job) -> bool:
        return job in self._jobs

    def reseed(self, seed: int | str | None) -> None:
        """For the requests that bring no seed. None takes the system's randomness."""
        self._seeds.seed(seed)

    def add(self, job: Job, first_place: int = 0) -> None:
        """All its samples enter, or none. `first_place` counts those submitted with it before."""
        self.sleep_mode.require_whole_weights()
        seed = job.params.seed
        if seed is None or seed == -1:
            seed = self._seeds.getrandbits(64)
        indices = range(job.params.n)
        samples = [Sample(job, i, (seed + i) % 2**64, self._tokenizer) for i in indices]
        sequences = [sample.sequence for sample in samples]
        self._jobs[job] = dict.fromkeys(sequences)
        for place, sample in enumerate(samples, first_place):
            if job.params.n > 1:
                sample.sequence.siblings = sequences
            self._samples[sample.sequence] = sample
            self.scheduler.add(sample.sequence, place=place)

    def abort(self, job: Job) -> list[Update]:
        updates = []
        for sequence in list(self._jobs.get(job, ())):
            self.scheduler.finish(sequence, "abort")
            updates.append(
                self._report(sequence, None, time.monotonic(), self.runner.weight_version)
            )
        return updates

    def step(self) -> list[Update]:
        """With overlap, this launches one step and then waits for the step before it."""
        updates, draft_tokens = self._draft(self.speculator) if self.speculator else ([], None)
        with host_phase("schedule"):
            plan = self._schedule(draft_tokens)
        with host_phase("launch"):
            step = self._launch(plan) if plan.chunks else None
        if self._overlaps:
            step, self._in_flight = self._in_flight, step
        return updates + self._collect(step)

    def take_stats(self) -> Stats:
        return self._recorder.take(self.scheduler, self.sleep_mode.sleep_level)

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
            self._recorder.admitted(self._samples[admission.sequence])
        step = (self.speculator or self.runner).launch(plan)
        if self._timer:
            self._timer.launched(plan, step)
        return step

    def _collect(self, step: LaunchedStep | None) -> list[Update]:
        if step is None:
            return []
        with host_phase("wait"):
            result = step.wait()
        with host_phase("commit"):
            if self._timer:
                self._timer.finished(step)
            self._recorder.stepped(step.num_tokens, result.draft_outcomes)
            if self.speculator:
                self.speculator.finished(step, result)
            return self._commit(result, step.weight_version)

    def _commit(self, result: StepResult, version: int) -> list[Update]:
        now = time.monotonic()
        for sequence, prompt_scores in result.prompt_scores:
            if (sample := self._samples.get(sequence)) and sample.prompt_scores is not None:
                sample.prompt_scores += prompt_scores
        updates = []
        for chunk, token_ids, scores in result.samples:
            sequence = chunk.sequence
            if sequence.finish_reason:  # It has ended since the launch.
                continue
            if token_ids and not (sequence.grammar and self._samples[sequence].grammar_has_failed):
                self.scheduler.commit(chunk, token_ids)
                updates.append(self._report(sequence, scores, now, version))
            else:
                updates += self._fail(sequence, now, version)
        return updates

    def _fail(self, sequence: Sequence, now: float, version: int) -> list[Update]:
        """A NaN may have come from a shared block, so a request gets one more try on its own."""
        sample = self._samples[sequence]
        self.scheduler.finish(sequence, "error")
        if sample.is_isolated or sample.grammar_has_failed:
            return [self._report(sequence, None, now, version)]
        sample.isolate()
        self._release(sequence)
        del self._samples[sequence], self._jobs[sample.job][sequence]
        self._samples[sample.sequence], self._jobs[sample.job][sample.sequence] = sample, None
        self.scheduler.add(sample.sequence, is_retry=True)
        return []

    def _report(
        self, sequence: Sequence, scores: list[Scores] | None, now: float, version: int
    ) -> Update:
        sample = self._samples[sequence]
        update = sample.report(scores, version)
        self._recorder.updated(sample, update, now)
        if update.finish_reason:
            if sequence.finish_reason is None:  # A stop string, which the scheduler can't see.
                self.scheduler.finish(sequence, update.finish_reason)
            del self._samples[sequence], self._jobs[sample.job][sequence]
            self._release(sequence)
            if not self._jobs[sample.job]:
                del self._jobs[sample.job]
        return update

    def _release(self, sequence: Sequence) -> None:
        if self.speculator:
            self.speculator.drafter.release(sequence)
        # Siblings hold each other, so until the last has ended these would stay in memory.
        sequence.grammar = None
