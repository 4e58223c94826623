import shutil

import huggingface_hub

from jaxserve.config import EngineConfig
from jaxserve.engine.startup import describe_model, load_tokenizer

COMMIT = "a" * 40


def test_a_models_files_are_all_found_in_the_download_dir(tiny_folder, tmp_path, monkeypatch):
    """In the layout of the Hub's own client, which is kept offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("model", "words"):
        stored = tmp_path / f"models--someone--{name}"
        shutil.copytree(tiny_folder, stored / "snapshots" / COMMIT)
        (stored / "refs").mkdir()
        (stored / "refs/main").write_text(COMMIT)
    config = EngineConfig(model="someone/model", tokenizer="someone/words", download_dir=tmp_path)
    files = describe_model(config)[0]
    assert files.with_weights() == tmp_path / "models--someone--model/snapshots" / COMMIT
    assert load_tokenizer(config).folder.is_relative_to(tmp_path / "models--someone--words")
