"""The engine as a guest: under a server, an event loop and Ctrl-C."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from jaxserve import BackgroundServer
from tests.engine.helpers import counting_compiles, generate, greedy, on_engine, prompt
from tests.research.conftest import changed, result, run
from tests.server.servers import Api, wait_until


def test_agents_roll_out_over_http_while_the_trainer_swaps_weights(llm):
    def ask(**fields):
        return api.complete(prompt(40)["prompt_token_ids"], max_tokens=6, **fields)

    params = changed(llm.params)
    with BackgroundServer(llm, api_key="key") as server, counting_compiles() as compiles:
        api = Api(server.url, "key")
        assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 401
        assert (ask().choices[0].text, ask().weight_version) == (run(llm).outputs[0].text, 0)
        llm.sleep()
        wait_until(lambda: api.metrics()["engine_sleep_state:awake"] == 0)
        with ThreadPoolExecutor() as pool:
            chunks = pool.submit(lambda: list(ask(stream=True)))
            wait_until(lambda: len(llm._core.engine.scheduler.waiting))
            llm.update_weights(params)
            llm.wake_up()
        assert {chunk.weight_version for chunk in chunks.result()} == {1}
        assert "".join(c.choices[0].text for c in chunks.result()) == run(llm).outputs[0].text
    assert not compiles
    with pytest.raises(openai.APIConnectionError):
        ask()
    assert run(llm).weight_version == 1


def test_closing_the_server_ends_its_requests_and_not_the_engine(llm):
    with BackgroundServer(llm, shutdown_timeout=0) as server:
        llm.sleep()
        stream = Api(server.url).complete([7], stream=True)
        with pytest.raises(ValueError, match="a server already"):
            BackgroundServer(llm)
    with pytest.raises(openai.APIError, match="the server is closed"):
        list(stream)
    assert on_engine(llm, lambda engine: len(engine.scheduler.waiting)) == 0
    llm.wake_up()
    assert len(run(llm).outputs[0].token_ids) == 6


def test_everything_works_under_a_running_event_loop(llm, tmp_path):
    async def cell():
        with BackgroundServer(llm) as server:
            llm.update_weights(llm.params)
            llm.save_checkpoint(tmp_path)
            return Api(server.url).complete("a").choices[0].text, generate(llm, "a", greedy())

    text, (output,) = asyncio.run(cell())
    assert text == output.outputs[0].text and (tmp_path / "jaxserve.json").exists()


def test_ctrl_c_in_generate_leaves_the_engine_usable(llm):
    before, main, resume = run(llm), threading.get_ident(), threading.Event()

    def interrupt(stats):
        if stats.generated_tokens:
            llm._core.loop.observer = None
            signal.pthread_kill(main, signal.SIGINT)
            resume.wait()

    llm._core.loop.observer = interrupt
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            generate(llm, [prompt(9)] * 8, greedy(max_tokens=400))
    finally:
        signal.signal(signal.SIGINT, previous)
        resume.set()
    assert on_engine(llm, lambda e: len(e.scheduler.running) + len(e.scheduler.waiting)) == 0
    assert result(run(llm)) == result(before)
