"""Images from each kind of client to a tiny SmolVLM."""

import base64
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.batches.run import run_batch
from jaxserve.config import EngineConfig
from jaxserve.server.options import ServerOptions
from tests.media.files import data_url, image_host, picture, saved
from tests.server.servers import server_thread
from tests.tiny_smolvlm import IMAGE, TILE_TOKENS, write_tiny_smolvlm

SIZES = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 256}
PICTURES = picture(), picture(70).rotate(180)
FILES = [saved(each) for each in PICTURES]
URLS = [data_url(each) for each in FILES]
ASK = "or <image>"


def chat_of(*urls):
    first, *rest = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
    return [{"role": "user", "content": [first, {"type": "text", "text": ASK}, *rest]}]


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def complete(api, messages, **fields):
    fields = {"model": api.name, "temperature": 0, "max_tokens": 8} | fields
    return api.openai.chat.completions.create(messages=messages, **fields)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def seeing(folder):
    settings = {"allowed_media_domains": ["127.0.0.1"], "limit_mm_per_prompt": {"image": 4}}
    with server_thread(folder, {"logs_requests": True}, **SIZES, **settings) as (_, api, _):
        yield api


@pytest.fixture(scope="module")
def expected(folder):
    """The prompt's tokens and the reply, which depends on the order of the pictures."""
    with LLM(folder, **SIZES) as llm:
        chats = [
            [
                {
                    "role": "user",
                    "content": [{"type": "image_pil", "image_pil": a}, ASK, {"image_pil": b}],
                }
            ]
            for a, b in (PICTURES, PICTURES[::-1])
        ]
        own, swapped = llm.chat(chats, SamplingParams(temperature=0, max_tokens=8))
    assert own.outputs[0].text != swapped.outputs[0].text
    assert own.prompt_token_ids.count(IMAGE) == 2 * 5 * TILE_TOKENS
    return own.prompt_token_ids, own.outputs[0].text


def test_every_api_gives_what_llm_chat_does(seeing, expected):
    (tokens, text), messages = expected, chat_of(*URLS)
    reply = complete(seeing, messages)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (len(tokens), text)
    chunks = complete(seeing, messages, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert seeing.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == tokens

    first, second = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in URLS)
    items = [{"role": "user", "content": [first, {"type": "input_text", "text": ASK}, second]}]
    fields = {"model": seeing.name, "temperature": 0}
    response = seeing.openai.responses.create(input=items, max_output_tokens=8, **fields)
    assert (response.usage.input_tokens, response.output_text) == (len(tokens), text)

    blocks = [block(FILES[0]), {"type": "text", "text": ASK}, block(FILES[1])]
    fields = {"model": seeing.name, "messages": [{"role": "user", "content": blocks}]}
    message = seeing.anthropic.messages.create(
        max_tokens=8, extra_body={"temperature": 0}, **fields
    )
    assert message.content[0].text == text
    assert seeing.anthropic.messages.count_tokens(**fields).input_tokens == len(tokens)


def test_a_batch_takes_images_and_a_bad_one_fails_only_its_line(folder, expected, tmp_path):
    body = {"temperature": 0, "max_tokens": 8}
    lines = [
        {"custom_id": name, "url": "/v1/chat/completions", "body": body | {"messages": chat}}
        for name, chat in (("good", chat_of(*URLS)), ("bad", chat_of(data_url(b"no"))))
    ]
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_text("".join(json.dumps(line | {"method": "POST"}) + "\n" for line in lines))
    run_batch(EngineConfig(model=str(folder), **SIZES), ServerOptions(), source, output)
    good, bad = (json.loads(line)["response"] for line in output.read_text().splitlines())
    assert good["body"]["choices"][0]["message"]["content"] == expected[1]
    assert bad["status_code"] == 400


def test_a_tools_result_may_be_an_image(seeing):
    chat = [{"role": "tool", "tool_call_id": "a", "content": [{"image_url": URLS[0]}]}]
    count = seeing.http.post("/tokenize", json={"messages": chat}).json()["count"]
    assert count > 5 * TILE_TOKENS
    output = [{"type": "input_image", "image_url": URLS[0]}]
    items = [{"type": "function_call_output", "call_id": "a", "output": output}]
    response = seeing.openai.responses.create(model=seeing.name, input=items, max_output_tokens=1)
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(FILES[0])]}
    well, badly = (
        seeing.anthropic.messages.count_tokens(
            model=seeing.name, messages=[{"role": "user", "content": [own]}]
        ).input_tokens
        for own in (result, result | {"is_error": True})
    )
    assert response.usage.input_tokens == count == well < badly


def test_others_are_served_while_an_image_is_fetched(seeing):
    with image_host() as host, ThreadPoolExecutor() as pool:
        waiting = pool.submit(complete, seeing, chat_of(f"{host.url}/held"))
        assert host.is_holding.wait(60)
        sent = complete(seeing, chat_of(URLS[0]))
        assert not waiting.done()
        host.release.set()
        assert waiting.result().choices == sent.choices


@pytest.mark.parametrize(
    ("urls", "fields", "problem"),
    [
        ([URLS[0], data_url(FILES[0][:70])], {}, "image 2 is damaged"),
        ([5], {}, "image 1 must be"),
        (["not read"] * 5, {}, "has 5 images"),
        (URLS * 2, {}, "maximum context length is 256"),
        (URLS, {"extra_body": {"truncate_prompt_tokens": 9}}, "can't cut"),
    ],
    ids=range(5),
)
def test_a_bad_request_is_a_400(seeing, urls, fields, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        complete(seeing, chat_of(*urls), **fields)


def test_neither_logs_nor_errors_hold_an_image_or_its_url(seeing, caplog):
    caplog.set_level(logging.DEBUG, "jaxserve")
    complete(seeing, chat_of(URLS[0]))
    with image_host() as host, pytest.raises(openai.BadRequestError, match="404") as caught:
        complete(seeing, chat_of(f"{host.url}/missing?signature=private"))
    shown = caplog.text + str(caught.value)
    assert "Received" in shown and "private" not in shown and "iVBOR" not in shown


def test_a_text_model_says_that_it_is_one(tiny):
    with pytest.raises(openai.BadRequestError, match="this model takes only text"):
        complete(tiny, chat_of("not read"))
