"""Runs the measurements that `search` asks for, on real servers and within the time budget."""

import asyncio
import itertools
import json
import statistics
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from jaxserve.bench.exchange import Reply
from jaxserve.bench.load import Run, run_load
from jaxserve.bench.replay import trace_arrivals, trace_requests
from jaxserve.bench.summary import LATENCIES, latencies_of
from jaxserve.bench.workload import BenchError, BenchRequest
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.traces.trace import Entry
from jaxserve.tuning import quality
from jaxserve.tuning.hit_rate import common_prefixes
from jaxserve.tuning.journal import Journal
from jaxserve.tuning.parts import Speed, cut_parts
from jaxserve.tuning.settings import Settings
from jaxserve.tuning.slo import Latencies, Slo, worst_ratio
from jaxserve.tuning.trial import Trial
from jaxserve.tuning.trial_server import TrialError, TrialServer, trial_server

T = TypeVar("T")

_REPEATS, _USUAL_TRIALS = 3, 9
_CLOSING_TRIALS = 2.5  # The time kept for the held-back part and the search for a rate.
_SPARE_SHARE = 0.8  # Of the time that is left, since a replay may overrun its plan.
_PATIENCE = 5  # A replay may take this many times what was planned for it.
_PROBES, _PROBE_TOKENS = 4, 256
_RATE_SHARES = (0.8, 0.6, 0.4, 0.25, 0.1)
_OPENING = "The three largest cities in France are"  # A reader can judge what follows this.
_LOSSY = ("quantization", "kv_cache_dtype")


class Measurer:
    def __init__(
        self,
        model: str,
        entries: Sequence[Entry],
        tokenizer: Tokenizer,
        journal: Journal,
        folder: Path,
    ) -> None:
        self._model, self._entries, self._tokenizer = model, entries, tokenizer
        self._journal, self._folder = journal, folder
        requests = trace_requests(entries[: _PROBES - 1], tokenizer, text_seed=0)
        self._probes = [request.token_ids(tokenizer)[-_PROBE_TOKENS:] for request in requests]
        self._probes.insert(0, tokenizer.encode(_OPENING))
        self.parts: tuple[list[Entry], list[Entry]] = [], []
        """To tune on, and held back. `check_model` cuts them."""

    def check_model(self, settings: Settings) -> str:
        """Returns a sample of its output."""
        length = max(map(len, self._probes)) + quality.TOKENS
        plain = {name: value for name, value in settings.items() if name not in _LOSSY}
        plain |= {"max_model_len": length, "max_num_batched_tokens": length, "max_num_seqs": 1}
        plain |= dict.fromkeys(("enable_prefix_caching", "enable_chunked_prefill"), False)
        plain |= {"async_scheduling": False, "long_prefill_token_threshold": 0}
        try:
            self._reference = self._journal.remember(
                "reference", lambda: self._measure_plain(plain)
            )
        except TrialError as error:
            raise BenchError(f"with every optimisation off, {error}") from error
        speed = Speed(*self._reference["speed"])
        self.parts = cut_parts(self._entries, speed, self._reference["run_seconds"])
        tokens = self._reference["answers"][0]["tokens"]
        return _OPENING + self._tokenizer.decode([int(name.rpartition(":")[2]) for name in tokens])

    def lengthen_held_back_part(self, num_trials: int) -> None:
        """The time that the search has left goes to more requests, in that many closing trials."""
        usual, last = self._reference["run_seconds"], self._journal.last_duration
        starting = max(last - _REPEATS * usual, last / _REPEATS)
        each = _SPARE_SHARE * (self._journal.deadline - time.monotonic()) / num_trials
        # Remembered, so that a run which resumes has the part that its trials were made on.
        seconds = self._journal.remember(
            "held-back seconds", lambda: max(usual, (each - starting) / (_REPEATS - 1))
        )
        _, held_back = cut_parts(self._entries, Speed(*self._reference["speed"]), seconds)
        self.parts = self.parts[0], held_back

    def has_time_for(self, settings: Settings) -> bool:
        needed = (1 + _CLOSING_TRIALS) * self._journal.last_duration
        is_known = _key("tuning", settings) in self._journal
        return is_known or time.monotonic() + needed < self._journal.deadline

    def trial(
        self,
        settings: Settings,
        held_back: bool = False,
        is_lost: Callable[[Trial], bool] | None = None,
    ) -> Trial:
        """It makes no more repeats once it `is_lost`."""

        def measure() -> dict[str, Any]:
            trial, part = Trial(), self.parts[held_back]
            warm = self._warm_prefixes(settings, part)
            try:
                with self._server(key, settings) as server:
                    trial.pool_tokens, trial.token_budget = server.pool_tokens, server.token_budget
                    for _ in range(2):  # The second time, from the prefix cache.
                        quality.check_answers(self._answers(server), self._reference["answers"])
                    for _ in range(_REPEATS - held_back):
                        _add_run(trial, self._replay(server, part, warm))
                        if is_lost and is_lost(trial):
                            break
            except TrialError as error:
                trial.failure = f"{error}."
            return asdict(trial)

        key = _key("held-back" if held_back else "tuning", settings)
        return Trial(**self._journal.remember(key, measure))

    def highest_rate(
        self, settings: Settings, slos: Sequence[Slo], reached: float, held_back: bool
    ) -> float | str:
        """The first of some falling request rates that meets the targets, or why there is none."""

        def measure() -> float | str:
            part, lowest = self.parts[held_back], reached
            warm = self._warm_prefixes(settings, part)
            try:
                with self._server(key, settings) as server:
                    alone = _latencies(self._replay(server, part[:_PROBES], warm, users=1))
                    if (ratio := worst_ratio(slos, [alone])) > 1:
                        return f"Even one request at a time takes {ratio:.1f} times a target."
                    for rate in (reached * share for share in _RATE_SHARES):
                        few = part[: max(int(2 * rate * self._reference["run_seconds"]), _PROBES)]
                        run = self._replay(server, few, warm, rate)
                        if worst_ratio(slos, [_latencies(run)]) <= 1:
                            return rate
                        lowest = rate
            except TrialError as error:
                return f"It was still missed at {lowest:.2g} requests a second, and then {error}."
            return f"It is met one request at a time, but not at {lowest:.2g} requests a second."

        key = _key("later-rate" if held_back else "rate", settings)
        return self._journal.remember(key, measure)

    def _measure_plain(self, settings: Settings) -> dict[str, Any]:
        start = time.monotonic()
        with self._server("reference", settings) as server:
            answers = self._answers(server)
            overhead = time.monotonic() - start
            quality.check_answers(self._answers(server), answers)
            longest = max(self._probes, key=len)
            requests = [BenchRequest(longest, len(longest), quality.TOKENS, ignores_eos=True)] * 3
            times = _latencies(self._send(server, requests, [0] * 3, users=1))
        first, later = (statistics.median(times[name]) / 1000 for name in ("ttft", "tpot"))
        each = (self._journal.deadline - time.monotonic()) / _USUAL_TRIALS
        run_seconds = max(each - overhead, each / 3) / _REPEATS
        speed = max(first - later, first / 10) / len(longest), later
        return {"answers": answers, "speed": speed, "run_seconds": run_seconds}

    def _server(self, key: str, settings: Settings) -> AbstractContextManager[TrialServer]:
        (folder := self._folder / "trials").mkdir(exist_ok=True)
        stem = folder / f"{len(list(folder.glob('*.log'))):02}-{key.partition(' ')[0]}"
        return trial_server(self._model, settings, stem, self._journal.deadline)

    def _answers(self, server: TrialServer) -> list[quality.Answer]:
        return self._within(quality.answers(server.target, self._probes))

    def _warm_prefixes(self, settings: Settings, part: list[Entry]) -> list[BenchRequest]:
        """A server in use has these cached. Their first miss would be a short replay's tail."""
        if not settings.get("enable_prefix_caching", True):
            return []
        found = common_prefixes(part, self._entries, settings.get("block_size", 16))
        requests = trace_requests([entry for entry, _ in found], self._tokenizer, text_seed=0)
        return [
            BenchRequest(request.token_ids(self._tokenizer)[:length], length, 1, ignores_eos=True)
            for request, (_, length) in zip(requests, found, strict=True)
        ]

    def _replay(
        self,
        server: TrialServer,
        part: list[Entry],
        warm: list[BenchRequest],
        rate: float | None = None,
        users: int | None = None,
    ) -> Run:
        arrivals = [0.0] * len(part) if users else trace_arrivals(part, rate)
        speed = Speed(*self._reference["speed"])
        planned = max(self._reference["run_seconds"], sum(map(speed.alone, part[:_PROBES])))
        requests = trace_requests(part, self._tokenizer, text_seed=0)
        server = server._replace(target=replace(server.target, cache_salt=uuid.uuid4().hex))
        if warm:
            self._send(server, warm, [0] * len(warm), users=1)
        return self._send(server, requests, arrivals, users, arrivals[-1] + _PATIENCE * planned)

    def _send(
        self,
        server: TrialServer,
        requests: Sequence[BenchRequest],
        arrivals: Sequence[float],
        users: int | None,
        seconds: float = float("inf"),
    ) -> Run:
        load = run_load(
            server.target, requests, arrivals, max_concurrency=users, shows_progress=False
        )
        run = self._within(load, seconds)
        if errors := [reply.error for reply in run.replies if reply.error]:
            raise TrialError(f"{len(errors)} of {len(requests)} requests failed, with {errors[0]}")
        return run

    def _within(self, work: Coroutine[Any, Any, T], seconds: float = float("inf")) -> T:
        left = self._journal.deadline - time.monotonic()
        try:
            return asyncio.run(asyncio.wait_for(work, max(min(seconds, left), 0.01)))
        except TimeoutError:
            slow = f"it had not served the load after {seconds:.0f} s"
            raise TrialError(slow if seconds < left else "the time ran out") from None


def _key(purpose: str, settings: Settings) -> str:
    return f"{purpose} {json.dumps(settings, sort_keys=True)}"


def _latencies(run: Run) -> Latencies:
    each = list(map(latencies_of, run.replies))
    return {name: [round(1000 * s, 2) for own in each for s in own[name]] for name in LATENCIES}


def _add_run(trial: Trial, run: Run) -> None:
    replies = run.replies
    trial.runs.append(_latencies(run))
    trial.hit_rate = sum(r.cached_tokens or 0 for r in replies) / sum(r.prompt_len for r in replies)
    trial.requests_per_second = len(replies) / run.duration
    is_full = _peak_tokens(replies) > trial.pool_tokens
    trial.is_short_of_memory |= is_full or run.counters["num_preemptions"] > 0


def _peak_tokens(replies: Sequence[Reply]) -> int:
    """The most KV that the open requests wanted at once."""
    changes = []
    for reply in replies:
        own = reply.prompt_len - (reply.cached_tokens or 0) + (reply.output_len or 0)
        changes += [(reply.start, own), (reply.chunk_times[-1], -own)]
    return max(itertools.accumulate(change for _, change in sorted(changes)))
