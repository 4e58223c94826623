import json
import re

import pytest

from jaxserve.chat.template import render_chat
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.training.prompts import read_prompts
from tests.cli.conftest import jaxserve  # noqa: F401

ANSWERED = [{"role": "user", "content": "two"}, {"role": "assistant", "content": "2"}]


def test_a_trained_head_is_served_and_beats_an_untrained_one(
    jaxserve,  # noqa: F811
    tiny_folder,
    tmp_path,
    monkeypatch,
):
    (prompts := tmp_path / "prompts.txt").write_text(
        "".join(f"count to {n}\n" for n in range(200)) + "too long " * 40
    )

    def train(name, epochs):
        flags = (
            f"--epochs {epochs} --max-tokens 16 --draft-vocab-size 400 --max-num-batched-tokens 64"
        )
        sizes = ["--max-num-seqs", 8, "--num-gpu-blocks-override", 8]
        paths = ["--prompts", prompts, "--output", tmp_path / name]
        return jaxserve("train-drafter", tiny_folder, *paths, *flags.split(), *sizes)

    def acceptance(name, epochs):
        code, out, err = train(name, epochs)
        assert code == 0, err
        return float(re.search(r"onward: (\S+)", out)[1])

    trained = acceptance("head", 10)
    monkeypatch.setattr("jaxserve.training.distil._PEAK_RATE", 0)
    assert trained > acceptance("untrained", 0.01) + 0.1
    code, _, err = train("head", 1)
    assert code == 1 and "not empty" in err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeff[é] one \r\n\r\ntwo\r\ntwo"),
        ("a.jsonl", '{"prompt": "[é] one"}\n{"messages": [{"role": "user", "content": "two"}]}\n'),
        ("a.txt", json.dumps([{"prompt": "[é] one"}, {"messages": ANSWERED}], indent=1)),
    ],
)
def test_prompts_read_alike_in_either_form(tiny_folder, tmp_path, name, text):
    (tmp_path / name).write_text(text, newline="")
    tokenizer = Tokenizer(tiny_folder)
    chats = [render_chat(tokenizer, [{"role": "user", "content": c}]) for c in ("[é] one", "two")]
    assert [tokenizer.decode(ids) for ids in read_prompts(tmp_path / name, tokenizer)] == chats
