"""The choices, on servers whose latencies are made up, and then one real server."""

import json
from contextlib import contextmanager
from dataclasses import asdict

import pytest
import yaml

from jaxserve.bench.exchange import Reply, Target
from jaxserve.bench.load import Run
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.traces.trace import Entry
from jaxserve.tuning import measure, quality
from jaxserve.tuning.journal import Journal
from jaxserve.tuning.parts import Speed, cut_parts
from jaxserve.tuning.trial_server import TrialError, TrialServer

MARKUP = "<script>alert(1)</script>"
LATER_LENGTH = 31


class World:
    """A request takes 100 ms for its first token and 10 for each later one, times these factors."""

    def __init__(self, monkeypatch, tokenizer):
        self.tokenizer = tokenizer
        self.factors, self.faults, self.started = {}, {}, []
        self.pool_tokens, self.most_rate, self.later_factors = 10**6, 10**6, {}
        self.cold_factor, self.cached, self.later_most_rate = 1, set(), 10**6
        monkeypatch.setattr(measure, "trial_server", self.server)
        monkeypatch.setattr(measure, "run_load", self.load)
        monkeypatch.setattr(quality, "answers", self.answers)

    def has(self, feature):
        name, _, value = feature.partition("=")
        return str(self.settings.get(name)) == value if value else bool(self.settings.get(name))

    @contextmanager
    def server(self, model, settings, stem, deadline):
        self.settings, self.is_held_back = settings, "held-back" in stem.name
        self.started.append(settings)
        for feature, fault in self.faults.items():
            if self.has(feature) and isinstance(fault, BaseException):
                raise fault
        target = Target(base_url="", endpoint="", is_chat=False, model=model)
        yield TrialServer(target, self.pool_tokens, settings.get("max_num_batched_tokens", 512))

    async def answers(self, target, prompts):
        shift = sum(fault for feature, fault in self.faults.items() if self.has(feature))
        tops = [{"token_id:40": -1.0}]
        return [{"tokens": ["token_id:40"], "token_logprobs": [-1 - shift], "top_logprobs": tops}]

    async def load(self, target, requests, arrivals, max_concurrency, shows_progress):
        factor, factors = 1, self.factors | (self.later_factors if self.is_held_back else {})
        for feature, own in factors.items():
            factor *= own if self.has(feature) else 1
        is_later = any(request.prompt_len == LATER_LENGTH for request in requests)
        most_rate = self.later_most_rate if is_later else self.most_rate
        if not max_concurrency and len(arrivals) - 1 > most_rate * arrivals[-1]:
            factor *= 10
        replies = []
        for request, at in zip(requests, arrivals, strict=True):
            opening = target.cache_salt, *request.token_ids(self.tokenizer)[:16]
            is_hit = self.has("enable_prefix_caching") and opening in self.cached
            self.cached.add(opening)
            own = factor * (1 if is_hit else self.cold_factor)
            times = [at + own * (0.1 + n / 100) for n in range(request.output_len)]
            lengths = {"prompt_len": request.prompt_len, "output_len": request.output_len}
            replies.append(Reply(start=at, chunk_times=times, **lengths))
        return Run(replies, arrivals[-1] + 0.1, {"num_preemptions": 0})


@pytest.fixture
def world(monkeypatch, tiny_folder):
    return World(monkeypatch, Tokenizer(tiny_folder))


@pytest.fixture
def tune(jaxserve, tiny_folder, tmp_path):
    def run(*flags, slo="ttft:p95:150", each=lambda n: {}, count=24, **fields):
        records = [
            {"timestamp": 100 * n, "input_length": 30, "output_length": 3} | fields | each(n)
            for n in range(count)
        ]
        (trace := tmp_path / "<i>.jsonl").write_text("\n".join(map(json.dumps, records)))
        flags = "--trace", trace, "--slo", *slo.split(), "--output", tmp_path / "out", *flags
        status, printed, errors = jaxserve("tune", tiny_folder, *flags)
        if status:
            return errors
        settings = yaml.safe_load((tmp_path / "out/serve.yaml").read_text())
        assert settings.pop("model") == str(tiny_folder)
        return settings, printed, (tmp_path / "out/report.html").read_text()

    return run


def test_it_keeps_clear_gains_and_serve_reads_the_result(world, tune, served, tmp_path):
    world.factors = {"enable_prefix_caching": 0.5, "max_num_batched_tokens=128": 0.95}
    world.factors["max_num_batched_tokens=2048"] = 0.7
    settings, printed, report = tune("--max-num-seqs", 4)
    assert settings == {
        "max-num-seqs": 4,
        "enable-prefix-caching": True,
        "max-num-batched-tokens": 2048,
    }
    assert "The target is met" in printed and "No gain stands clear" in report
    assert "Decode doesn&#39;t dominate" in report and "Memory doesn&#39;t bind" in report
    assert (
        not world.started[0]["async_scheduling"] and not world.started[1]["enable_prefix_caching"]
    )
    assert served(f"--config {tmp_path / 'out/serve.yaml'}")[0].max_num_batched_tokens == 2048


def test_speculation_needs_text_and_text_stays_text(world, tune, tmp_path):
    world.factors = {"speculative_config": 0.5}
    settings, _, report = tune(output_length=60)
    assert settings == {"enable-prefix-caching": False} and "need a trace with text" in report
    (tmp_path / "out").rename(tmp_path / "earlier")
    world.faults = {"max_num_batched_tokens=128": TrialError(MARKUP)}
    settings, _, report = tune(output_length=60, prompt=MARKUP)
    assert settings["speculative-config"]["method"] == "ngram"
    assert "It failed: &lt;script&gt;" in report and "<script" not in report and "<i>" not in report
    assert "http" not in report.replace("http-equiv", "")


def test_a_faster_setting_that_spoils_the_output_is_dropped(world, tune):
    world.pool_tokens, world.faults = 40, {"kv_cache_dtype": 0.2}
    world.factors = {"kv_cache_dtype": 0.5, "kv_offloading_size": 0.8}
    settings, _, report = tune()
    assert set(settings) == {"enable-prefix-caching", "kv-offloading-size"}
    assert "its logprobs are 0.10 from" in report


def test_a_gain_that_the_held_back_part_reverses_is_undone(world, tune):
    world.factors, world.later_factors = (
        {"enable_prefix_caching": 0.5},
        {"enable_prefix_caching": 1.4},
    )
    settings, printed, _ = tune()
    assert settings == {"enable-prefix-caching": False} and "undone" in printed


@pytest.mark.parametrize(
    ("slo", "ending"),
    [("ttft:p95:150", "It could be at 4 requests a second"), ("tpot:p99:5", "takes 2.0 times")],
)
def test_a_target_that_is_out_of_reach_is_told_with_a_rate(world, tune, slo, ending):
    world.most_rate = 5
    _, printed, _ = tune(slo=slo)
    assert "can't be met" in printed and ending in printed


@pytest.mark.parametrize(
    ("each", "is_met"),
    [
        (lambda n: {"hash_ids": [0, n + 1], "block_size": 20}, True),
        (lambda n: {"prompt": f"{'the same words ' * 20}{n}"}, True),
        (lambda n: {"hash_ids": [n // 3, n + 100], "block_size": 20}, False),
    ],
)
def test_only_a_prefix_that_many_share_is_cached_before_a_replay(world, tune, each, is_met):
    world.cold_factor = 3
    settings, printed, _ = tune(each=each)
    assert settings["enable-prefix-caching"] and ("The target is met" in printed) == is_met


def test_the_rate_is_found_on_the_part_that_missed(world, tune):
    world.later_most_rate = 5
    _, printed, _ = tune(each=lambda n: {"input_length": LATER_LENGTH} if n >= 16 else {})
    assert "It could be at 4 requests a second" in printed


@pytest.mark.parametrize(("count", "is_enough"), [(24, False), (400, True)])
def test_spare_time_goes_to_more_requests_and_too_few_are_told(world, tune, count, is_enough):
    _, printed, _ = tune("--minutes", 2, slo="ttft:p99:150", count=count)
    assert ("too few for TTFT p99" not in printed) == is_enough and "The target is met" in printed


def test_what_the_deadline_cut_short_is_measured_again(tmp_path):
    assert Journal(tmp_path, "", 0).remember("trial", lambda: "cut short") == "cut short"
    assert Journal(tmp_path, "", 600).remember("trial", lambda: "whole") == "whole"
    assert Journal(tmp_path, "", 600).remember("trial", lambda: "again") == "whole"


def test_an_interrupted_run_resumes(world, tune):
    world.factors = {"enable_prefix_caching": 0.5}
    world.faults = {"max_num_batched_tokens=2048": SystemExit(130)}
    assert tune() == "" and len(world.started) == 5
    world.faults, world.started = {}, []
    assert tune()[0] == {"enable-prefix-caching": True}
    assert [s.get("max_num_batched_tokens") for s in world.started] == [2048, None, None]
    assert "other inputs" in tune(slo="ttft:p95:151")
    assert "--slo takes" in tune(slo="ttft:95")


def test_parts_keep_busy_gaps_and_shorten_idle_ones():
    times = [0, 0.1, 3600, 3600.5, 3601, *range(4000, 4400, 10)]
    entries = [Entry(place="", seconds=at, input_length=500, output_length=50) for at in times]
    tuning, held_back = cut_parts(entries, Speed(0.001, 0.01), seconds=5)
    assert [entry.seconds for entry in tuning] == pytest.approx(
        [0, 0.1, 2.23, 2.73, 3.23], abs=0.01
    )
    assert len(held_back) == 4


def test_real_servers_are_measured_and_a_crash_is_a_result(tiny_folder, tmp_path):
    shape = {"input_length": 70, "output_length": 4, "block_size": 32}
    entries = [
        Entry(place="", seconds=n / 20, hash_ids=(1, 2 + n // 7), **shape) for n in range(21)
    ]
    journal, sizes = Journal(tmp_path, "", 500), {"max_num_seqs": 1, "max_num_batched_tokens": 8}
    bench = measure.Measurer(str(tiny_folder), entries, Tokenizer(tiny_folder), journal, tmp_path)
    assert bench.check_model(sizes)
    trial = bench.trial(sizes)
    assert (trial.failure, len(trial.runs), trial.token_budget) == (None, 3, 8)
    # The block that all share is cached from the start. The others miss once in every replay.
    assert trial.hit_rate == (2 * 32 + 12 * 64) / (14 * 70) and len(trial.runs[0]["itl"]) > 0
    crashed = bench.trial({"max_model_len": 9999})
    assert "status 1: Error: max_model_len is 9999" in crashed.failure
    assert asdict(bench.trial(sizes)) == asdict(trial) and len(list(tmp_path.rglob("*.log"))) == 3
