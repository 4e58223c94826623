import json
import socket

import pytest


def text(content, **fields):
    return {"choices": [{"delta": {"content": content}, **fields}]}


def usage(completion_tokens):
    return {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": completion_tokens}}


ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
# The role at once, a token at 500 ms, then four tokens every 100 ms, and late usage.
STEADY = [
    (0, ROLE),
    (0.5, text("z")),
    *((0.5 + 0.1 * step, text("zzzz")) for step in range(1, 6)),
    (3, usage(21)),
    (4, "[DONE]"),
]


@pytest.fixture
def bench(jaxserve, mock, tmp_path):
    def run(script, flags="", status=0):
        mock.script = script if callable(script) else lambda number: script
        fixed = "--backend openai-chat --max-concurrency 1 --random-input-len 10 --num-prompts 3"
        path = tmp_path / "result.json"
        arguments = ["--base-url", mock.url, "--result-filename", path, *fixed.split()]
        code, run.out, run.err = jaxserve("bench", "serve", *arguments, *flags.split())
        assert code == status, run.err
        return json.loads(path.read_text()) if path.exists() else None

    return run


def test_latencies_follow_their_definitions(bench, mock):
    result = bench(STEADY)
    for name, expected in {"ttft": 500, "tpot": 25, "itl": 100, "e2el": 1000}.items():
        for label in ("mean", "median", "p50", "p95", "p99"):
            assert result[f"{label}_{name}_ms"] == pytest.approx(expected)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (30, 63)
    assert result["output_throughput"] == pytest.approx(63 / result["duration"])
    assert "unknown" in bench.out  # The hit rate.
    body = mock.bodies[0]
    assert (body["path"], body["model"], body["ignore_eos"]) == (
        "/v1/chat/completions",
        "served",
        True,
    )
    assert not {"temperature", "cache_salt"} & body.keys()


def test_without_usage_the_text_is_tokenised(bench):
    assert bench([*STEADY[:-2], STEADY[-1]])["total_output_tokens"] == 63


def test_goodput_counts_requests_that_meet_every_limit(bench):
    def script(number):
        return [
            (number, text("a")),
            (number + 0.1 * (4 - number), text("b")),
            (9, usage(2)),
            (9, "[DONE]"),
        ]

    result = bench(script, "--goodput ttft:2500 tpot:250 --metadata=a=1 b=2")
    assert result["request_goodput"] * result["duration"] == pytest.approx(1)
    assert (result["a"], result["b"]) == ("1", "2")


def test_failures_are_counted_and_left_out(bench):
    in_stream = [(0.1, text("a")), (0.2, {"error": {"message": "boom"}}), (0.2, "[DONE]")]
    scripts = [STEADY, 503, in_stream, [(0.1, text("cut short"))]]
    result = bench(lambda number: scripts[number - 1], "--num-prompts 4 --save-detailed")
    assert (result["completed"], result["failed"]) == (1, 3)
    assert result["mean_ttft_ms"] == pytest.approx(500)
    assert list(map(bool, result["errors"])) == [False, True, True, True]
    assert "HTTP 503" in bench.err and "boom" in bench.err
    bench(500, status=1)


def test_the_servers_counters_give_hits_and_acceptance(bench, mock):
    each = {
        "prefix_cache_queries_total": 10,
        "prefix_cache_hits_total": 4,
        "spec_decode_num_drafts_total": 5,
        "spec_decode_num_draft_tokens_total": 10,
        "spec_decode_num_accepted_tokens_total": 6,
        'spec_decode_num_accepted_tokens_per_pos_total{position="0"}': 4,
        'spec_decode_num_accepted_tokens_per_pos_total{position="1"}': 2,
    }
    mock.metrics = lambda served: "".join(f"vllm:{k} {7 + served * v}\n" for k, v in each.items())
    result = bench(STEADY, "--num-warmups 2")
    assert (result["prefix_cache_hit_rate"], result["spec_decode_acceptance_rate"]) == (40, 60)
    assert (result["spec_decode_num_drafts"], result["spec_decode_acceptance_length"]) == (15, 2.2)
    assert result["spec_decode_per_position_acceptance_rates"] == [0.8, 0.4]


@pytest.mark.parametrize(("flags", "distinct"), [("", 6), ("--warm-cache", 3)])
def test_a_repeated_run_sends_new_prompts_unless_asked(bench, mock, flags, distinct):
    bench(STEADY, flags)
    bench(STEADY, flags)
    assert len({body["messages"][0]["content"] for body in mock.bodies}) == distinct


@pytest.mark.parametrize(
    "flags",
    [
        "--goodput itl:3",
        "--goodput ttft:fast",
        "--request-rate 0",
        "--random-range-ratio 1",
        "--metric-percentiles 101",
        "--extra-body [1]",
        "--dataset-name custom",
        "--dataset-name prefix_repetition --input-len 5",
        "--dataset-name custom --dataset-path missing.jsonl",
    ],
)
def test_a_bad_flag_is_one_line_before_any_request(bench, mock, flags):
    bench(STEADY, flags, status=1)
    assert bench.err.startswith("Error:") and bench.err.count("\n") == 1
    assert not mock.bodies


def test_an_absent_server_is_one_line(jaxserve):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        code, _, err = jaxserve("bench", "serve", "--port", unheard.getsockname()[1])
    assert code == 1 and err.startswith("Error: can't reach")


def test_saved_results_plot(bench, jaxserve, tmp_path):
    bench(STEADY, "--label $ours^^$")
    picture = tmp_path / "plot.svg"
    assert jaxserve("bench", "plot", tmp_path / "result.json", "--output", picture)[0] == 0
    assert "ours" in picture.read_text()


def test_a_run_in_which_all_failed_has_no_latencies_to_show_or_plot(bench, jaxserve, tmp_path):
    bench(500, status=1)
    assert "TTFT" not in bench.out
    code, _, err = jaxserve("bench", "plot", tmp_path / "result.json")
    assert code == 1 and "every request" in err


def test_a_files_prompts_are_salted_afresh_on_each_run_and_pass(bench, mock, tmp_path):
    (path := tmp_path / "one.jsonl").write_text('{"prompt": "hi", "output_tokens": 5.0}')
    for _ in range(2):
        bench(STEADY, f"--dataset-name custom --dataset-path {path} --custom-output-len -1")
    assert len({body["cache_salt"] for body in mock.bodies}) == 6
    assert {body["max_completion_tokens"] for body in mock.bodies} == {5}


@pytest.mark.parametrize(
    ("route", "status", "advice"),
    [("/v1/models", 401, "OPENAI_API_KEY"), ("/start_profile", 404, "--profile-dir")],
)
def test_a_refusal_says_what_to_do(bench, mock, route, status, advice):
    mock.statuses[route] = status
    bench(STEADY, "--profile", status=1)
    assert advice in bench.err


def test_a_profile_that_fails_to_stop_keeps_the_run(bench, mock, caplog):
    mock.statuses["/stop_profile"] = 500
    assert bench(STEADY, "--profile")["completed"] == 3
    assert "/stop_profile gave 500" in caplog.text
