"""One step: schedule, launch, and commit what came back. Everything here runs on one thread."""

import random
import time

from jaxserve.config import EngineConfig, Limits
from jaxserve.engine.job import Job, Update
from jaxserve.engine.residence import Residence
from jaxserve.engine.sample import Sample
from jaxserve.engine.stats import Stats, StatsRecorder
from jaxserve.engine.step_timer import StepTimer
from jaxserve.profiling import host_phase
from jaxserve.runner import LaunchedStep, Runner
from jaxserve.runner.offload import Offloader
from jaxserve.runner.results import StepResult
from jaxserve.sampling.logprobs import Scores
from jaxserve.scheduler import Offers, Request, Scheduler, StepPlan
from jaxserve.scheduler.pacer import Pacer
from jaxserve.speculation.speculator import Speculator
from jaxserve.text.tokenizer import Tokenizer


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
        self.residence = Residence(runner, self.scheduler)
        self._offloader = offloader
        self._was_idle = False
        self._tokenizer = tokenizer
        self._overlaps = config.async_scheduling
        self._seeds = random.Random(config.seed or 0)
        self._samples: dict[Request, Sample] = {}
        self._jobs: dict[Job, dict[Request, None]] = {}  # Its unfinished samples.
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
        self.residence.require_whole_weights()
        seed = job.params.seed
        if seed is None or seed == -1:
            seed = self._seeds.getrandbits(64)
        indices = range(job.params.n)
        samples = [Sample(job, i, (seed + i) % 2**64, self._tokenizer) for i in indices]
        requests = [sample.request for sample in samples]
        self._jobs[job] = dict.fromkeys(requests)
        for place, sample in enumerate(samples, first_place):
            if job.params.n > 1:
                sample.request.siblings = requests
            self._samples[sample.request] = sample
            self.scheduler.add(sample.request, place=place)

    def abort(self, job: Job) -> list[Update]:
        updates = []
        for request in list(self._jobs.get(job, ())):
            self.scheduler.finish(request, "abort")
            updates.append(
                self._report(request, None, time.monotonic(), self.runner.weight_version)
            )
        return updates

    def step(self) -> list[Update]:
        """With overlap, this launches one step and then waits for the step before it."""
        updates, offers = self._draft(self.speculator) if self.speculator else ([], None)
        with host_phase("schedule"):
            plan = self._schedule(offers)
        with host_phase("launch"):
            step = self._launch(plan) if plan.grants else None
        if self._overlaps:
            step, self._in_flight = self._in_flight, step
        return updates + self._collect(step)

    def take_stats(self) -> Stats:
        return self._recorder.take(self.scheduler, self.residence.sleep_level)

    def close(self) -> None:
        if self._offloader:
            self._offloader.close()
        self.residence.close()
        self.runner.close()

    def _schedule(self, offers: Offers | None) -> StepPlan:
        if self._offloader is None:
            return self.scheduler.schedule(offers)
        self._offloader.land(waits=self._was_idle)
        self._offloader.begin(plan := self.scheduler.schedule(offers))
        self._was_idle = not plan.grants
        if self.speculator:
            self.speculator.drafter.forget([b for restore in plan.restores for b in restore.blocks])
        return plan

    def _draft(self, speculator: Speculator) -> tuple[list[Update], Offers]:
        updates = []
        with host_phase("draft"):
            wanted = speculator.wanted(self.scheduler.running)
            if wanted and speculator.drafter.needs_last_token:
                updates, self._in_flight = self._collect(self._in_flight), None
            return updates, speculator.offers(wanted)

    def _launch(self, plan: StepPlan) -> LaunchedStep:
        for admission in plan.admissions:
            self._recorder.admitted(self._samples[admission.request])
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
        for request, prompt_scores in result.prompt_scores:
            if (sample := self._samples.get(request)) and sample.prompt_scores is not None:
                sample.prompt_scores += prompt_scores
        updates = []
        for grant, token_ids, scores in result.samples:
            request = grant.request
            if request.finish_reason:  # It has ended since the launch.
                continue
            if token_ids and not (request.guide and self._samples[request].grammar_has_failed):
                self.scheduler.commit(grant, token_ids)
                updates.append(self._report(request, scores, now, version))
            else:
                updates += self._fail(request, now, version)
        return updates

    def _fail(self, request: Request, now: float, version: int) -> list[Update]:
        """A NaN may have come from a shared block, so a request gets one more try on its own."""
        sample = self._samples[request]
        self.scheduler.finish(request, "error")
        if sample.is_isolated or sample.grammar_has_failed:
            return [self._report(request, None, now, version)]
        sample.isolate()
        self._release(request)
        del self._samples[request], self._jobs[sample.job][request]
        self._samples[sample.request], self._jobs[sample.job][sample.request] = sample, None
        self.scheduler.add(sample.request, is_retry=True)
        return []

    def _report(
        self, request: Request, scores: list[Scores] | None, now: float, version: int
    ) -> Update:
        sample = self._samples[request]
        update = sample.report(scores, version)
        self._recorder.updated(sample, update, now)
        if update.finish_reason:
            if request.finish_reason is None:  # A stop string, which the scheduler can't see.
                self.scheduler.finish(request, update.finish_reason)
            del self._samples[request], self._jobs[sample.job][request]
            self._release(request)
            if not self._jobs[sample.job]:
                del self._jobs[sample.job]
        return update

    def _release(self, request: Request) -> None:
        if self.speculator:
            self.speculator.drafter.release(request)
        # Siblings hold each other, so until the last has ended these would stay in memory.
        request.guide = None
