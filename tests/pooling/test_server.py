import base64
import json
import socket
import threading

import httpx
import numpy as np
import pytest

from jaxserve import LLM, BackgroundServer
from tests.pooling.models import KEPT, QUERY, REFERENCE, TEXTS
from tests.server.servers import Api, server_process, server_thread, wait_until

EXPECTED = json.loads(REFERENCE.read_text())
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("pooling") / "log"


@pytest.fixture(scope="module")
def embedder(folder_of, log):
    flags = "--dtype float32 --max-num-batched-tokens 64 --api-server-count 2 --api-key none"
    arguments = folder_of("qwen3_embedding"), *flags.split(), "--enable-log-requests"
    with server_process(log, *arguments) as (_, api):
        yield api


@pytest.fixture(scope="module")
def reranker(folder_of):
    llm = LLM(folder_of("bert_reranker"), dtype="float32", max_num_batched_tokens=32)
    with llm, BackgroundServer(llm) as server:
        yield llm, Api(server.url)


def embeddings(api, given, **fields):
    reply = api.post("embeddings", {"input": given} | fields)
    assert reply.status_code == 200, reply.text
    return [entry["embedding"] for entry in reply.json()["data"]]


def test_openais_client_gets_embeddings_and_nothing_compiles(embedder, log):
    before = embedder.metrics()["prompt_tokens_total"]
    reply = embedder.openai.embeddings.create(model=embedder.name, input=TEXTS, extra_body=CUT)
    found = [entry.embedding[::KEPT] for entry in reply.data]
    np.testing.assert_allclose(found, EXPECTED["qwen3_embedding"][:-1], atol=1e-3)
    assert embedder.metrics()["prompt_tokens_total"] - before == reply.usage.prompt_tokens > 80
    assert "waiting for the program" not in log.read_text()


def test_dimensions_are_cut_and_then_normalised(embedder):
    [whole], [cut] = embeddings(embedder, "Hi"), embeddings(embedder, "Hi", dimensions=8)
    np.testing.assert_allclose(cut, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-5)
    packing = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    [packed] = embeddings(embedder, "Hi", **packing)
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(packed), ">f2"), whole, atol=1e-3)


def test_token_ids_are_cut_from_either_side(embedder):
    first, last = embeddings(embedder, [[5, 6], [7, 8]])
    for side, expected in (("right", first), ("left", last)):
        [found] = embeddings(embedder, [5, 6, 7, 8], truncate_prompt_tokens=2, truncation_side=side)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_embedder_scores_by_cosines_under_its_prompts(embedder):
    [query] = embeddings(embedder, QUERY, prompt_name="query")
    documents = embeddings(embedder, TEXTS[:2], prompt_name="document")
    data = embedder.post("score", {"text_1": QUERY, "text_2": TEXTS[:2]}).json()["data"]
    np.testing.assert_allclose([own["score"] for own in data], np.dot(documents, query), atol=1e-5)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("embeddings", {"input": TEXTS}, "maximum context length is 80 tokens"),
        ("embeddings", {"input": []}, "from 1 to 4096"),
        ("embeddings", {"input": ["a"] * 4097}, "from 1 to 4096"),
        ("embeddings", {"input": [[]]}, "input"),
        ("embeddings", {"input": [512]}, "token ids run from 0 to 511"),
        ("embeddings", {"input": "\ud800"}, "surrogate"),
        ("embeddings", {"input": "a", "dimensions": 129}, "from 1 to 128"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 81}, "from 1 to 80"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "no room"),
        ("embeddings", {"input": "a", "prompt_name": "x"}, "query, document"),
        ("score", {"queries": ["a", "b"], "documents": ["c"]}, "one for each"),
        ("score", {"queries": [], "documents": ["c"]}, "one for each"),
        ("completions", {"prompt": "a"}, "It can embed texts (/v1/embeddings"),
        ("chat/completions", {"messages": []}, "It can embed texts"),
    ],
)
def test_a_bad_request_is_told_why(route, body, words, embedder):
    reply = embedder.post(route, body)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), reply.text


def test_the_key_and_the_name_are_checked(embedder):
    for path in ("/v1/embeddings", "/score", "/rerank", "/classify"):
        assert embedder.http.post(path, json={}, headers={"Authorization": "x"}).status_code == 401
    assert embedder.post("embeddings", {"input": "a", "model": "other"}).status_code == 404


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_documents_are_ranked(path, reranker):
    body = {"query": QUERY, "documents": TEXTS, "top_n": 3} | CUT
    results = reranker[1].http.post(path, json=body).json()["results"]
    expected = EXPECTED["bert_reranker"][:-1]
    assert [own["index"] for own in results] == np.argsort(expected)[::-1][:3].tolist()
    for own in results:
        assert own["document"]["text"] == TEXTS[own["index"]]
        assert own["relevance_score"] == pytest.approx(expected[own["index"]], abs=1e-3)


def test_a_classifier_names_its_label(folder_of):
    llm = LLM(folder_of("bert_classifier"), dtype="float32", max_num_batched_tokens=32)
    with llm, BackgroundServer(llm) as server:
        api = Api(server.url)
        [found] = api.http.post("/classify", json={"input": TEXTS[0]}).json()["data"]
        assert "It can classify" in api.post("rerank", {}).json()["error"]["message"]
    expected = EXPECTED["bert_classifier"][0]
    assert found["probs"] == pytest.approx(expected, abs=1e-3)
    assert (found["label"], found["num_classes"]) == (
        ["sea", "sky", "land"][np.argmax(expected)],
        3,
    )


def test_a_client_that_leaves_aborts_its_inputs(reranker, monkeypatch):
    llm, api = reranker
    runner, may_go = llm._core.runner, threading.Event()
    launch = runner.launch
    monkeypatch.setattr(runner, "launch", lambda batch: may_go.wait(60) and launch(batch))
    body = json.dumps({"query": QUERY, "documents": TEXTS[:1] * 50})
    head = "POST /rerank HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    with socket.create_connection(("127.0.0.1", httpx.URL(api.url).port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: llm._core.loop.busy_with, 60)
    wait_until(lambda: not llm._core.loop._calls.empty(), 60)
    may_go.set()
    wait_until(lambda: api.metrics()["request_success_total:abort"] == 50, 60)


def test_a_model_that_generates_says_so(tiny_folder):
    with server_thread(tiny_folder, max_num_batched_tokens=8) as (_, api, _):
        reply = api.post("embeddings", {"input": "a"})
    assert reply.status_code == 400
    assert "It can generate text" in reply.json()["error"]["message"]
