import json
import shutil

import pytest

from jaxserve.cli.plan import plan
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import describe_model, describe_pooling, model_files
from jaxserve.errors import StartupError


def described(folder, **settings):
    config = EngineConfig(model=str(folder), **settings)
    return describe_pooling(config, model_files(config))


@pytest.mark.parametrize(
    ("name", "settings", "tasks"),
    [
        ("bert_reranker", {}, ("classify", "score")),
        ("bert_reranker", {"convert": "embed"}, ("embed", "score")),
        ("bert_classifier", {}, ("classify",)),
        ("qwen3_embedding", {}, ("embed", "score")),
        ("qwen3_embedding", {"runner": "generate"}, None),
        ("qwen3_reranker", {}, None),
        ("qwen3_reranker", {"runner": "pooling"}, ("embed", "score")),
        ("qwen3_reranker", {"hf_overrides": {"architectures": ["Qwen3Model"]}}, ("embed", "score")),
    ],
)
def test_the_kind_of_a_model_is_seen_or_given(name, settings, tasks, folder_of):
    model = described(folder_of(name), **settings)
    assert (model and model.offer.tasks) == tasks


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"enable_lora": True}, "enable_lora"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size"),
        ({"quantization": "int8"}, "quantization"),
        ({"max_model_len": 1000}, "97 positions"),
        ({"runner": "generate", "convert": "embed"}, "needs runner pooling"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooler_config has pooling_type"),
        ({"hf_overrides": {"position_embedding_type": "alibi"}}, "alibi"),
        ({"hf_overrides": {"architectures": ["BertForTokenClassification"]}}, "not implemented"),
    ],
)
def test_what_would_run_wrongly_is_refused(settings, words, folder_of):
    with pytest.raises(StartupError, match=words):
        described(folder_of("bert"), **settings)


def test_a_module_is_never_skipped(folder_of, tmp_path):
    path = shutil.copytree(folder_of("bert"), tmp_path / "copy") / "modules.json"
    dense = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    path.write_text(json.dumps([*json.loads(path.read_text()), dense]))
    with pytest.raises(StartupError, match="'Dense' is not implemented"):
        described(path.parent)


def test_commands_that_generate_say_what_the_model_can_do(folder_of):
    with pytest.raises(StartupError, match="can embed texts"):
        describe_model(EngineConfig(model=str(folder_of("bert"))))


@pytest.mark.parametrize(("layers", "fits"), [(4, True), (16, False)])
def test_plan_needs_only_a_config(layers, fits, folder_of, tmp_path, capsys):
    shutil.copy(folder_of("xlm_reranker") / "config.json", tmp_path)
    sizes = {"hidden_size": 16384, "num_attention_heads": 128, "num_hidden_layers": layers}
    plan(EngineConfig(model=str(tmp_path), hf_overrides=sizes), device="l4", as_json=True)
    found = json.loads(capsys.readouterr().out)
    assert found["parameters"] == pytest.approx(layers * 4 * 16384**2, rel=0.01)
    assert (found["fits"], found["tasks"]) == (fits, ["classify", "score"])
