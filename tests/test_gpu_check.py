"""`scripts/gpu_check.py` at toy size, so that it works when a card turns up."""

import json
import os
import runpy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks.gpu import harness
from benchmarks.gpu.harness import Check, Setup, run_checks

SCRIPT = Path(__file__).parents[1] / "scripts" / "gpu_check.py"
WITH_KERNELS = [
    "mosaic",
    "triton",
    "verify",
    "fused",
    "recurrence",
    "engine",
    "attention",
    "model",
    "kv",
    "matmul",
]

# The child process imports this anew, so it has the wrong kernels too.
WRONG_KERNEL = f"""
import runpy, sys
script = runpy.run_path({str(SCRIPT)!r})
import pallas_kernels

def loses_a_key(q, k, v, table, kv_lens, *rest, right=pallas_kernels.triton_attention, **options):
    return right(q, k, v, table, kv_lens - (kv_lens > 16), *rest, **options)

def is_greedy(logits, temperature, *rest, right=pallas_kernels.triton_verify, **options):
    return right(logits, 0 * temperature, *rest, **options)

pallas_kernels.triton_attention = loses_a_key
pallas_kernels.triton_verify = is_greedy
pallas_kernels.triton_add_norm = lambda stream, update, scale, **options: (stream, update)
if __name__ == "__main__":
    sys.exit(script["main"](script["CHECKS"], None))
"""


def run(script, folder, *arguments):
    """Triton alone, since interpreting Mosaic is several times slower."""
    command = [sys.executable, script, "--kernels", "triton", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode, json.loads((folder / "gpu-report.json").read_text())


def statuses(report):
    return {name: entry["status"] for name, entry in report["checks"].items()}


def rows(report, check):
    return {row["name"]: row for row in report["checks"][check]["rows"]}


def assert_ratio(figure, numerator, denominator):
    assert figure == pytest.approx(numerator / denominator)


@pytest.mark.pallas
def test_the_toy_run_passes(tmp_path):
    code, report = run(SCRIPT, tmp_path, "--toy", "--sweep", "--only", *WITH_KERNELS)
    assert code == 0 and report["passed"]
    assert statuses(report) == dict.fromkeys(["machine", *WITH_KERNELS, "sweep"], "passed")
    assert set(rows(report, "engine")) == {"triton in bfloat16", "xla in float32"}
    assert "ms_per_token" in rows(report, "model")["one user, top-p"]
    stages = rows(report, "model")["one user's stages, top-p"]
    assert min(stages["attention"], stages["cutoff"], stages["mlp"]) > 0 and stages["other"] < 0.9
    # Each of two users is admitted, and then takes a forward and a sample for each of two tokens.
    assert rows(report, "model")["2 users"]["launches"] == 2 * (1 + 2 * 2)
    assert any("TritonTuning" in name for name in rows(report, "sweep"))

    # The times mean nothing here, but each figure must follow from them.
    verify, attention = rows(report, "verify")["toy"], rows(report, "attention")
    assert_ratio(verify["speedup"], verify["xla_us"], verify["us"])
    decode, prefill = attention["decode 2 x 32, triton"], attention["prefill 1 x 16, triton"]
    copied = attention["copy"]["gb_per_s"] * 1e3 * decode["us"]
    assert_ratio(decode["share_of_copy"], 2 * 32 * 64 * 2 * 2, copied)
    assert_ratio(prefill["tflop_per_s"], 2 * 16 * 16 * 2 * 64, prefill["us"] * 1e6)
    plain, quantised = rows(report, "kv").values()
    assert_ratio(quantised["speedup"], plain["us"], quantised["us"])
    int8, fp8, int4, few, many = rows(report, "matmul").values()
    for own in (int8, fp8, int4):
        assert_ratio(own["speedup"], own["cublas_us"], own["us"])
    assert_ratio(many["slowdown"], many["us"], few["us"])


@pytest.mark.slow
def test_the_toy_run_of_the_engines_features_passes(tmp_path):
    others = {check.name for check in runpy.run_path(str(SCRIPT))["CHECKS"]} - set(WITH_KERNELS)
    code, report = run(SCRIPT, tmp_path, "--toy", "--only", *others)
    assert code == 0 and report["passed"]
    assert rows(report, "features")["LoRA"]["median_error"] == pytest.approx(0.03, abs=0.025)
    assert rows(report, "invariance")["again"]["same_bits"] and len(rows(report, "invariance")) == 5
    offload, (base, lora) = (
        rows(report, "offload")["32 tokens"],
        rows(report, "throughput").values(),
    )
    assert_ratio(offload["share"], offload["ms"], offload["recomputed_ms"])
    assert_ratio(lora["share_of_base"], lora["output_tokens_per_s"], base["output_tokens_per_s"])


def test_the_families_that_are_timed_have_their_published_sizes():
    from benchmarks.gpu.feature_timing import FAMILIES
    from jaxserve.models.registry import read_spec

    gemma, mixture = FAMILIES.values()
    assert round(read_spec(gemma).num_parameters / 1e9, 1) == 3.9
    assert round(read_spec(mixture | {"num_hidden_layers": 48}).num_parameters / 1e9, 1) == 30.5


@pytest.mark.pallas
def test_a_wrong_kernel_fails(tmp_path):
    (script := tmp_path / "wrong.py").write_text(WRONG_KERNEL)
    code, report = run(script, tmp_path, "--toy", "--only", "triton", "verify", "fused")
    assert code == 1 and not report["passed"]
    assert "differs from the reference" in rows(report, "triton")["toy"]["fault"]
    assert ["fault" in row for row in rows(report, "fused").values()] == [True, False]
    assert "differ from XLA" in rows(report, "verify")["toy"]["fault"]


def test_no_card_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    code, report = run(SCRIPT, tmp_path, "--only", "model")
    assert code == 1
    assert statuses(report) == {"machine": "failed", "model": "not run"}
    assert "no GPU" in rows(report, "machine")["cpu"]["fault"]


def test_a_fallback_is_a_failure(tiny_folder, monkeypatch):
    from benchmarks.gpu import machine
    from benchmarks.gpu.engine import PinnedLLM

    monkeypatch.setattr(machine, "backend_setting", lambda backend, setup: "auto")
    with pytest.raises(RuntimeError, match="fell back from triton to xla"):
        PinnedLLM(tiny_folder, "triton", Setup(True, ()), dtype="float32")


def crashes(setup):
    yield {"name": "before"}
    os._exit(7)


def raises(setup):
    yield {"name": "before"}
    raise ValueError("no such tile")


def hangs(setup):
    time.sleep(3600)
    yield {"name": "never"}


def reads_the_report(setup):
    yield {"name": "so far"} | statuses(json.loads(Path("report.json").read_text()))


def test_a_crash_or_a_hang_costs_only_its_own_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    limits = {crashes: 60, raises: 60, hangs: 0.1, reads_the_report: 60}
    checks = [Check(function.__name__, function, seconds) for function, seconds in limits.items()]
    assert not run_checks(checks, Setup(True, ()), Path("report.json"), seconds=300)
    report = json.loads(Path("report.json").read_text())
    assert list(statuses(report).values()) == ["failed", "failed", "failed", "passed"]
    assert list(rows(report, "crashes")) == list(rows(report, "raises")) == ["before", "the rest"]
    assert "exit code 7" in rows(report, "crashes")["the rest"]["fault"]
    assert "no such tile" in rows(report, "raises")["the rest"]["fault"]
    assert "not done after" in rows(report, "hangs")["the rest"]["fault"]
    so_far = rows(report, "reads_the_report")["so far"]
    assert (so_far["hangs"], so_far["reads_the_report"]) == ("failed", "running")


def notes_a_run(name, setup):
    with Path("runs").open("a") as runs:
        runs.write(name)
    yield {"name": Path("card").read_text()} | ({"fault": "no"} if name == "f" else {})


def test_a_run_resumes_from_its_report_while_the_code_and_the_card_are_the_same(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    # The child would take seconds to start each time.
    monkeypatch.setattr(harness._Worker, "run", lambda self, check, setup, _: check.rows(setup))

    def runs(names, reruns=(), card="one", seconds=60):
        Path("runs").write_text(""), Path("card").write_text(card)
        checks = [Check(name, partial(notes_a_run, name), 9, name == "m") for name in names]
        passed = run_checks(checks, Setup(True, ()), Path("report.json"), seconds, reruns)
        return Path("runs").read_text(), passed

    assert runs("maf") == ("maf", False)
    assert runs("mb") == ("mb", True)
    assert runs("mabf") == ("mf", False)
    assert runs("mfc") == ("mcf", False)
    assert runs("mab", reruns="a") == ("ma", True)
    assert runs("mab", card="another") == ("mab", True)
    monkeypatch.setattr(harness, "SOURCE", "edited")
    assert runs("mab", card="another") == ("mab", True)
