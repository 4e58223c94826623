"""Which changes to try, one at a time, and what came of each."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxserve.tuning.hit_rate import hit_rate
from jaxserve.tuning.measure import Measurer
from jaxserve.tuning.settings import Settings
from jaxserve.tuning.slo import Slo, worst_ratio
from jaxserve.tuning.trial import Trial, is_clearly_lower, judge

logger = logging.getLogger(__name__)

_NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 8,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}
_TRIED = ("enable_prefix_caching", "speculative_config", "kv_offloading_size", "target_itl_ms")
_DECODE_DOMINATES = 0.6
_LOST_HITS = 0.1


class Step(NamedTuple):
    name: str
    change: Settings
    trial: Trial | None
    """None if it wasn't tried."""
    is_kept: bool
    reason: str


@dataclass(frozen=True, kw_only=True)
class Outcome:
    sample: str
    steps: list[Step]
    checks: list[Step]
    """On the part that was held back."""
    settings: Settings
    is_met: bool
    verdict: str


class Search:
    def __init__(
        self, measurer: Measurer, given: Settings, slos: Sequence[Slo], offload_gib: float
    ) -> None:
        """A `given` setting that is among those tried is the value to try."""
        self._measurer, self._given, self._slos, self._offload_gib = (
            measurer,
            given,
            slos,
            offload_gib,
        )
        self._plain = {name: value for name, value in given.items() if name not in _TRIED}
        self._plain["enable_prefix_caching"] = False
        self._settings, self._best, self._steps = self._plain, Trial(), list[Step]()

    def run(self) -> Outcome:
        logger.info("Checking the model's output, with every optimisation off")
        sample = self._measurer.check_model(self._plain)
        baseline = self._best = self._measurer.trial(self._plain)
        reason = baseline.failure or "The settings given, with no prefix caching or speculation."
        self._note(Step("Baseline", {}, baseline, True, reason))
        cached = self._try("Prefix caching", {"enable_prefix_caching": True})
        self._try_budgets()
        self._try_speculation()
        self._try_memory(cached)
        return self._confirm(sample)

    def _try_budgets(self) -> None:
        if not (budget := self._best.token_budget):
            return
        for name, tokens in (
            ("Smaller token budget", budget // 4),
            ("Larger token budget", budget * 4),
        ):
            if "max_num_batched_tokens" in self._steps[-1].change and self._steps[-1].is_kept:
                self._skip(name, "A smaller one was better.")
            else:
                self._try(name, {"max_num_batched_tokens": max(tokens, 2)})
        gaps = [slo for slo in self._slos if slo.latency in ("tpot", "itl")]
        if gap := self._given.get("target_itl_ms"):
            self._try("Target gap", {"target_itl_ms": gap})
        elif missed := [slo.limit for slo in gaps if not self._best.meets([slo])]:
            self._try("Target gap", {"target_itl_ms": round(0.9 * min(missed), 1)})

    def _try_speculation(self) -> None:
        name, share = "Speculation", self._best.decode_share
        if share < _DECODE_DOMINATES:
            self._skip(name, f"Decode doesn't dominate: it is {share:.0%} of the latency.")
        elif not all(entry.has_text for entry in self._measurer.parts[0]):
            why = "drafts need a trace with text: made-up words say nothing of how often they pass"
            self._skip(name, f"Decode is {share:.0%} of the latency, but {why}.")
        else:
            self._try(name, {"speculative_config": self._given.get("speculative_config", _NGRAM)})

    def _try_memory(self, cached: Trial | None) -> None:
        allowed = hit_rate(self._measurer.parts[0], self._given.get("block_size", 16))
        loses_hits = bool(cached and not cached.failure and allowed - cached.hit_rate > _LOST_HITS)
        if not (self._best.is_short_of_memory or loses_hits):
            reason = (
                "Memory doesn't bind: the pool held every open request, and kept their prefixes."
            )
            return self._skip("KV quantisation and offload", reason)
        caching = {"enable_prefix_caching": True}
        if "kv_cache_dtype" not in self._settings:
            int8 = {"kv_cache_dtype": "int8_per_token_head"}
            self._try("KV quantisation", int8 | (caching if loses_hits else {}))
        size = self._given.get("kv_offloading_size", self._offload_gib)
        self._try("KV offload", {"kv_offloading_size": size} | caching)

    def _try(self, name: str, change: Settings) -> Trial | None:
        settings, best = self._settings | change, self._best
        if not self._measurer.has_time_for(settings):
            self._note(Step(name, change, None, False, "There was no time left for it."))
            return None

        def is_lost(trial: Trial) -> bool:
            """One run that is no better than the old ones were rules out a clear gain."""
            if best.failure:
                return False
            old, new = ([worst_ratio(self._slos, [run]) for run in t.runs] for t in (best, trial))
            may_near = not best.meets(self._slos) and max(new) < min(old)
            return not may_near and max(trial.mean_latencies) >= min(best.mean_latencies)

        trial = self._measurer.trial(settings, is_lost=is_lost)
        self._note(step := Step(name, change, trial, *judge(best, trial, self._slos)))
        if step.is_kept:
            self._settings, self._best = settings, trial
        return trial

    def _confirm(self, sample: str) -> Outcome:
        logger.info("Checking on the part of the trace that was held back")
        settings, best = self._settings, self._best
        num_trials = 1 + (settings != self._plain) + (not best.meets(self._slos))
        self._measurer.lengthen_held_back_part(num_trials)
        final = self._measurer.trial(settings, held_back=True)
        checks, notes = [Step("Chosen", {}, final, True, final.failure or "")], []
        if settings != self._plain:
            plain = self._measurer.trial(self._plain, held_back=True)
            is_better, reason = judge(plain, final, self._slos)
            is_worse = judge(final, plain, self._slos)[0] and (
                bool(final.failure) or is_clearly_lower(final.mean_latencies, plain.mean_latencies)
            )
            if plain.failure:
                reason = f"The baseline gave no figures there: {plain.failure}"
            checks = [
                Step("Baseline", {}, plain, is_worse, ""),
                Step("Chosen", {}, final, not is_worse, reason),
            ]
            if is_worse:
                settings, best, final = self._plain, self._steps[0].trial or plain, plain
                notes.append("The changes did worse on the held-back part, so they were undone.")
            elif not is_better:
                notes.append("The held-back part did not confirm the gain.")
        is_met = best.meets(self._slos) and final.meets(self._slos)
        verdict = " ".join([self._verdict(settings, best, final, is_met), *notes])
        return Outcome(
            sample=sample,
            steps=self._steps,
            checks=checks,
            settings=settings,
            is_met=is_met,
            verdict=verdict,
        )

    def _verdict(self, settings: Settings, best: Trial, final: Trial, is_met: bool) -> str:
        if is_met:
            return self._verdict_if_met(final)
        if best.meets(self._slos) and final.failure:
            return f"The target was met, but not confirmed on the held-back part: {final.failure}"
        is_later = best.meets(self._slos)  # Then it is the held-back part that missed.
        missed = final if is_later else best
        if not (reached := missed.requests_per_second or final.requests_per_second):
            return (
                f"The target can't be met: no trial served the load. The baseline: {best.failure}"
            )
        logger.info("Looking for a request rate that meets the target")
        rate = self._measurer.highest_rate(settings, self._slos, reached, is_later)
        ending = rate if isinstance(rate, str) else f"It could be at {rate:.2g} requests a second."
        return f"The target can't be met at the trace's rate. {ending}"

    def _verdict_if_met(self, final: Trial) -> str:
        for slo in self._slos:
            if len(final.runs[0][slo.latency]) < slo.least_samples:
                count = len(self._measurer.parts[1])
                return (
                    f"The target is met only as far as {count} held-back requests "
                    f"can show, and they are too few for {slo.name}, which takes "
                    f"{slo.least_samples}. Give a longer trace, or more --minutes."
                )
        return "The target is met, on the held-back part of the trace too."

    def _skip(self, name: str, reason: str) -> None:
        self._note(Step(name, {}, None, False, reason))

    def _note(self, step: Step) -> None:
        self._steps.append(step)
        state = "kept" if step.is_kept else "dropped" if step.trial else "not tried"
        logger.info("%s: %s. %s", step.name, state, step.reason)
