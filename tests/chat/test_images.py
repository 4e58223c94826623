import json
import shutil

import pytest

from jaxserve.chat.images import ImageRules
from jaxserve.chat.template import render_chat, render_with_images
from jaxserve.errors import RequestError
from jaxserve.text.tokenizer import Tokenizer

# The placeholder is one that the tiny vocabulary has.
RULES = ImageRules(lambda count: None, ["<tool_call>"])
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<tool_call>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ m.tool_calls[0].function.name if m.tool_calls }};{% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer(agent_folder, tmp_path_factory):
    folder = shutil.copytree(agent_folder, tmp_path_factory.mktemp("processor") / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    return Tokenizer(folder)


def user(*parts):
    return {"role": "user", "content": list(parts)}


def image(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def test_parts_of_every_kind_keep_their_order_under_the_processors_template(tokenizer):
    first = user("a", image(1), {"type": "text", "text": "b"}, "c", {"image_url": 2})
    second = user({"type": "image_pil", "image_pil": 3}, {"type": "input_image", "image_url": 4})
    rendered = render_with_images(
        tokenizer, [first, {"role": "assistant", "content": "d"}, second], RULES
    )
    text = "user:a<tool_call>bc<tool_call>;assistant:d;user:<tool_call><tool_call>;"
    assert rendered == (text, [1, 2, 3, 4])


def test_a_template_that_reads_only_parts_is_given_text_as_a_part(tokenizer):
    messages = [{"role": "user", "content": "a"}]
    assert render_chat(tokenizer, messages, chat_template=PARTS_ONLY) == "user:a;"


def test_images_follow_tool_results_that_are_put_in_another_order(tokenizer):
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": [image(name)]} for name in "gf"]
    messages = [user("a"), {"role": "assistant", "tool_calls": calls}, *results]
    text, images = render_with_images(tokenizer, messages, RULES)
    assert text.index(":f;") < text.index(":g;") and images == ["f", "g"]


def test_a_spelt_placeholder_is_text_in_every_role(tokenizer):
    messages = [{"role": role, "content": "<tool_call>"} for role in ("system", "assistant")]
    messages.append(user("<tool_call><tool", "_call>", image(1)))
    text, _ = render_with_images(tokenizer, messages, RULES)
    [placeholder] = tokenizer.ids_of(["<tool_call>"])
    assert text.count("<tool_call>") == 5 and tokenizer.encode(text).count(placeholder) == 1


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (user(image(1)), "only text here"),
        (user({"type": "input_image", "file_id": "a"}), "no URL"),
        (user(image(1), {"type": "video_url"}), "text and image parts"),
        (user(image(1)) | {"role": "system"}, "only from a user or a tool"),
    ],
)
def test_a_part_that_would_be_lost_is_refused(tokenizer, message, problem):
    with pytest.raises(RequestError, match=problem):
        render_chat(tokenizer, [message])
