import fcntl
import json

import pytest

from jaxserve.batches import run
from jaxserve.batches.input_file import read_batch
from jaxserve.batches.output_file import Results
from jaxserve.engine.engine import Engine

SIZES = "--max-num-batched-tokens 8 --max-num-seqs 2"


def request(custom_id, url="/v1/completions", **body):
    body = {"prompt": f"é {custom_id}", "max_tokens": 3, "temperature": 0} | body
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False).encode()


@pytest.fixture
def batch(jaxserve, tiny_folder, tmp_path):
    """Runs lines. Gives the exit status, what was printed, and the results."""

    def run_lines(*lines, output=tmp_path / "out.jsonl"):
        (source := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
        flags = "--model", tiny_folder, "-i", source, "-o", output, *SIZES.split()
        status, _, errors = jaxserve("run-batch", *flags)
        results = list(map(json.loads, output.read_bytes().splitlines())) if not status else None
        return status, errors, results

    return run_lines


def test_a_bad_line_fails_alone_and_results_keep_the_order(batch):
    chat = {"prompt": None, "messages": [{"role": "user", "content": "Hi"}]}
    lines = [
        (request("long", max_tokens=20, ignore_eos=True), None),
        (b'{"custom_id": "cut", "bo', "line 2: not valid JSON"),
        (request("latin").replace("é".encode(), b"\xe9"), "not UTF-8"),
        (request("long"), "is on line 1 too"),
        (request("long"), "is on line 1 too"),
        (request(7), "custom_id must be"),
        (request("admin", "/reset_prefix_cache"), "url must be one of"),
        (request("stream", stream=True), "stream must be"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (request("hot", top_p=2), "line 11: top_p must be"),
        (request("who", model="absent"), "does not exist"),
        (request("chat", "/v1/chat/completions", **chat), None),
        (request("agent", "/v1/responses", prompt=None, input="Hi", max_output_tokens=16), None),
        (request("message", "/v1/messages", **chat), None),
        (request("silent", "/v1/messages"), "messages is required"),
    ]
    status, _, results = batch(*(line for line, _ in lines), b"", b" ")
    assert status == 0 and len({result["id"] for result in results}) == len(lines)
    for result, (_, cause) in zip(results, lines, strict=True):
        assert cause in result["error"]["message"] if cause else result["error"] is None
    answered = {r["custom_id"]: r["response"] for r in results if r["response"]}
    statuses = {name: response["status_code"] for name, response in answered.items()}
    assert statuses == {
        "long": 200,
        "hot": 400,
        "who": 404,
        "chat": 200,
        "agent": 200,
        "message": 200,
        "silent": 400,
    }
    assert answered["long"]["body"]["usage"]["completion_tokens"] == 20
    assert answered["chat"]["body"]["object"] == "chat.completion"
    assert answered["agent"]["body"]["object"] == "response"


def test_a_stopped_run_resumes_and_repeats_only_what_failed(batch, tmp_path, monkeypatch):
    lines, output = [request(str(number)) for number in range(9)], tmp_path / "out.jsonl"

    def add_until_stopped(results, *result, add=Results.add):
        if len(results.succeeded) == 3:
            raise SystemExit(143)  # As SIGTERM does.
        add(results, *result)

    with monkeypatch.context() as patch:
        patch.setattr(Results, "add", add_until_stopped)
        assert batch(request("mended", top_p=2), *lines)[0] == 143
    earlier = [r for r in map(json.loads, output.read_bytes().splitlines()) if not r["error"]]
    assert len(earlier) == 3
    with output.open("ab") as file:
        file.write(b'{"id": "batch_req_12')

    status, _, results = batch(request("mended"), *lines)
    assert status == 0 and [r["custom_id"] for r in results] == ["mended", *"012345678"]
    assert not any(r["error"] for r in results) and all(r in results for r in earlier)

    monkeypatch.setattr(run, "start_engine", None)  # With nothing left to do, no model loads.
    output.write_bytes(output.read_bytes().rstrip())
    assert batch(*lines, request("mended"))[2] == [*results[1:], results[0]]
    before = output.read_bytes()
    status, errors, _ = batch(request("mended", max_tokens=1), *lines)
    assert status == 1 and "another request or model" in errors and output.read_bytes() == before


def test_a_failed_engine_stops_the_run_and_fails_no_line(batch, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "step", lambda engine: 1 / 0)
    status, errors, _ = batch(request("a"), request("b"))
    assert status == 1 and "the step loop failed" in errors
    assert (tmp_path / "out.jsonl").read_bytes() == b""


def test_a_resumed_run_draws_other_samples_for_a_repeated_prompt(batch):
    lines = [request(name, prompt="a", temperature=1, max_tokens=8) for name in "ab"]
    assert batch(lines[0])[0] == 0
    first, second = (r["response"]["body"]["choices"][0]["text"] for r in batch(*lines)[2])
    assert first != second


def test_no_file_of_value_is_overwritten(batch, tmp_path):
    (notes := tmp_path / "notes").write_text("my notes")
    with (tmp_path / "busy").open("w") as busy:
        fcntl.flock(busy, fcntl.LOCK_EX)
        for name, cause in (
            ("notes", "line 1 is not a result"),
            ("in.jsonl", "is the input file"),
            ("busy", "another run is writing"),
            (".", "must be a plain file"),
            ("no/folder", "can't write"),
        ):
            status, errors, _ = batch(request("a"), output=tmp_path / name)
            assert status == 1 and cause in errors
    assert notes.read_text() == "my notes"


def test_a_file_with_no_valid_line_is_refused_whole(batch):
    status, errors, _ = batch(b"custom_id,prompt", b"a,Hi")
    assert status == 1 and "Line 1: not valid JSON" in errors


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_file_saved_another_way_holds_the_same_requests(tmp_path, encoding, ending):
    text = b"\n".join([request("a\u2028b"), request("c")]).decode()
    (plain := tmp_path / "plain").write_text(text, "utf-8")
    (other := tmp_path / "other").write_text(f"{text} \n\n", encoding, newline=ending)
    lines = read_batch(plain, "model")
    assert read_batch(other, "model") == lines and [ln.custom_id for ln in lines] == [
        "a\u2028b",
        "c",
    ]
    assert read_batch(plain, "another")[0].id != lines[0].id
