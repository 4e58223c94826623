import gzip
import json

import pytest

from tests.server.servers import server_thread

SMALL = ["--max-num-batched-tokens", 8, "--max-num-seqs", 2]


def names_in_profile(folder):
    [trace] = folder.rglob("perfetto_trace.json.gz")
    assert list(folder.rglob("*.xplane.pb"))
    return {
        event.get("name")
        for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }


def test_counts_agree_with_a_real_server_and_each_run_is_cold(jaxserve, tiny_folder, tmp_path):
    prompts, result = tmp_path / "prompts.jsonl", tmp_path / "result.json"
    prompts.write_text(json.dumps({"prompt": "z" * 40}))
    with server_thread(tiny_folder, {"profile_dir": tmp_path / "profile"}) as (_, api, _):

        def bench(flags, *more):
            fixed = ["--base-url", api.url, "--num-prompts", 4, "--output-len", 3, "--ignore-eos"]
            fixed += ["--max-concurrency", 1, "--result-filename", result]
            code, _, err = jaxserve("bench", "serve", *fixed, *flags.split(), *more)
            assert code == 0, err
            return json.loads(result.read_text())

        first = bench("--input-len 64")
        assert first["total_input_tokens"] == api.metrics()["prompt_tokens_total"] == 256
        assert first["total_output_tokens"] == api.metrics()["generation_tokens_total"] == 12
        for _ in range(2):
            custom = bench("--dataset-name custom --dataset-path", prompts)
            assert custom["prefix_cache_hit_rate"] == 0
        shared = bench("--input-len 32 --random-prefix-len 32 --profile")
        assert shared["prefix_cache_hit_rate"] == pytest.approx(100 * 3 * 32 / 256)
        assert api.http.post("/stop_profile").status_code == 409
    assert {"schedule", "launch", "wait", "commit", "deliver"} <= names_in_profile(
        tmp_path / "profile"
    )


def test_throughput(jaxserve, tiny_folder, tmp_path):
    flags = ["--num-prompts", 3, "--input-len", 9, "--output-len", 4, "--n", 2, *SMALL]
    outputs = ["--output-json", tmp_path / "result.json", "--profile", tmp_path]
    assert jaxserve("bench", "throughput", tiny_folder, *flags, *outputs)[0] == 0
    assert json.loads((tmp_path / "result.json").read_text())["total_num_tokens"] == 3 * (9 + 2 * 4)
    assert "schedule" in names_in_profile(tmp_path)


def test_latency(jaxserve, tiny_folder, tmp_path):
    flags = ["--output-len", 2, "--num-iters", 3, "--num-iters-warmup", 1, *SMALL]
    outputs = ["--output-json", tmp_path / "result.json"]
    assert jaxserve("bench", "latency", "--model", tiny_folder, *flags, *outputs)[0] == 0
    assert len(json.loads((tmp_path / "result.json").read_text())["latencies"]) == 3
