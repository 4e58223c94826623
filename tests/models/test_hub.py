"""Against a made-up Hub, whose branch moves after each download."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

from jaxserve import LLM
from jaxserve.chat.template import render_chat
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import describe_model, load_tokenizer, pinned
from jaxserve.errors import StartupError
from jaxserve.models.files import TEMPLATES_FOLDER
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.weights.saving import convert
from tests.tiny_model import tiny_tensors, write_tiny_model

NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40
HI, TOOLS = [{"role": "user", "content": "Hi"}], [{"function": {"name": "f"}}]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    old = write_tiny_model(tmp_path / "hub" / OLD, tokenizer=True, shards=2)
    index = old / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0", "part[1]-0"))
    for shard in old.glob("model-0*"):
        shard.rename(old / shard.name.replace("model-0", "part[1]-0"))
    (old / "consolidated.safetensors").write_text("another set of weights")
    (old / "chat_template.jinja").write_text("plain {{ messages[0].content }}")
    (old / TEMPLATES_FOLDER).mkdir()
    (old / TEMPLATES_FOLDER / "tool_use.jinja").write_text("tools {{ messages[0].content }}")
    new = write_tiny_model(tmp_path / "hub" / NEW, tokenizer=True, num_hidden_layers=1)
    (new / "chat_template.jinja").write_text("new {{ messages[0].content }}")
    hub = SimpleNamespace(refs={"main": OLD, "v2": NEW}, cache=tmp_path / "cache")

    def download(name, revision, allow_patterns):
        commit = hub.refs.get(revision or "main", revision)
        hub.refs["main"] = NEW
        for path in (source := tmp_path / "hub" / commit).rglob("*.*"):
            if any(fnmatch(str(path.relative_to(source)), p) for p in allow_patterns):
                target = hub.cache / commit / path.relative_to(source)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)
        return str(hub.cache / commit)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return hub


def renders(tokenizer):
    return render_chat(tokenizer, HI), render_chat(tokenizer, HI, tools=TOOLS)


def test_one_commit_gives_every_file_that_the_model_needs_and_no_other(hub, tmp_path):
    with LLM(NAME, dtype="float32", max_num_batched_tokens=8) as llm:
        np.testing.assert_equal(np.array(llm.params["head"]), tiny_tensors()["lm_head.weight"])
        assert renders(llm._inputs.tokenizer) == ("plain Hi", "tools Hi")
        llm.save_checkpoint(tmp_path / "saved")
    assert [path.name for path in hub.cache.iterdir()] == [OLD]
    assert not (hub.cache / OLD / "consolidated.safetensors").exists()
    convert(str(tmp_path / "saved"), tmp_path / "converted")
    assert renders(Tokenizer(tmp_path / "converted")) == ("plain Hi", "tools Hi")


def test_revisions_choose_the_model_and_the_tokenizer(hub):
    def opened(**revisions):
        files, _, spec = describe_model(config := EngineConfig(model=NAME, **revisions))
        return spec.num_layers, renders(load_tokenizer(config, files))[0]

    assert opened(revision="v2") == (1, "new Hi")
    assert opened(revision=OLD) == (2, "plain Hi")
    assert pinned(EngineConfig(model=NAME, tokenizer=NAME, revision=OLD)).tokenizer_revision is None
    assert opened(revision=OLD, tokenizer_revision="v2") == (2, "new Hi")


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("./absent", None, "does not exist"),
        ("someone/model.gguf", None, "GGUF"),
        ("someone/model.safetensors", None, "does not exist"),
        ("model/config.json", None, "is a file"),
        ("model", "v2", "has no revision 'v2'"),
    ],
)
def test_a_path_is_never_asked_of_the_hub(hub, tmp_path, monkeypatch, name, revision, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps({}))
    with pytest.raises(StartupError, match=f"'{name}'.*{cause}"):
        describe_model(EngineConfig(model=name, revision=revision))
    assert not hub.cache.exists()
