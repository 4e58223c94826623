import openai
import pytest

from tests.server.servers import CAT, HI, force


def test_reply_is_the_same_streamed_or_not(api):
    whole = api.chat(max_tokens=6, return_token_ids=True)
    role, *chunks = api.chat(stream=True, max_completion_tokens=6, return_token_ids=True)
    [choice] = whole.choices
    assert (whole.object, role.object) == ("chat.completion", "chat.completion.chunk")
    assert whole.id.startswith("chatcmpl-")
    assert choice.message.role == role.choices[0].delta.role == "assistant"
    assert role.choices[0].delta.content == ""
    assert choice.message.content.startswith("Hello")
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason == "length"
    assert role.prompt_token_ids == whole.prompt_token_ids
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == choice.token_ids


@pytest.mark.parametrize("n", [1, 3])
def test_streamed_usage_is_a_running_total(api, n):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = api.chat(stream=True, stream_options=options, max_tokens=20, n=n, **CAT)
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (31, 20 * n)
    assert last.usage.total_tokens == 31 + 20 * n
    counts = [chunk.usage.completion_tokens for chunk in [*chunks, last]]
    assert counts == sorted(counts)
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.index for choice in choices if choice.delta.role] == list(range(n))


def test_usage_is_streamed_only_when_asked_for(api):
    assert not any(chunk.usage for chunk in api.chat(stream=True, max_tokens=2))
    *chunks, last = api.chat(stream=True, max_tokens=2, stream_options={"include_usage": True})
    assert last.usage.completion_tokens == 2
    assert not any(chunk.usage for chunk in chunks)


def test_logprobs_give_a_tokens_own_bytes_and_the_likeliest_tokens(api):
    fields = {"logprobs": True, "top_logprobs": 2, "max_tokens": 1, "prompt_logprobs": 0}
    reply = api.chat(**fields, **force(10813))
    [entry] = reply.choices[0].logprobs.content
    assert bytes(entry.bytes) == "🦩".encode()[:2]
    best, second = entry.top_logprobs
    assert best.token == "Hello"
    assert best.logprob >= second.logprob > entry.logprob
    assert len(reply.prompt_logprobs) == 31


def test_template_writes_the_only_bos(tiny):
    def opening(**fields):
        return tiny.chat(max_tokens=1, return_token_ids=True, **fields).prompt_token_ids[:2]

    assert opening() == [1, 0]
    assert opening(add_special_tokens=True) == [1, 1]


def test_template_options_reach_the_template(tiny):
    def length(**fields):
        return tiny.chat(max_tokens=1, **fields).usage.prompt_tokens

    assert length(add_generation_prompt=False) < length()
    assert length(chat_template_kwargs={"bos_token": ""}) == length() - 1


def test_final_message_can_be_continued_and_echoed(api):
    parts = [{"type": "text", "text": "I am a"}]
    messages = [*HI, {"role": "assistant", "content": parts}]
    reply = api.chat(messages, continue_final_message=True, echo=True, max_tokens=1, **CAT)
    assert reply.choices[0].message.content == "I am a cat"
    assert reply.usage.prompt_tokens == 31 + 3


def test_reply_may_fill_the_window(api):
    reply = api.chat([{"role": "user", "content": " cat" * 190}], **CAT)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")


def test_limit_past_the_window_is_refused_before_the_stream_starts(api):
    with pytest.raises(openai.BadRequestError, match=r"256 .* 31 prompt tokens and 65535"):
        api.chat(stream=True, max_tokens=65535)
