import json
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

from jaxserve.errors import StartupError
from jaxserve.models.files import SMALL_FILES, locate, read_json
from jaxserve.models.generation_config import read_eos_token_ids, read_sampling_defaults


def test_a_folder_is_used_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate(str(tmp_path), SMALL_FILES) == locate("~", SMALL_FILES) == tmp_path


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(StartupError, match="neither a folder nor a Hub model"):
        locate(str(tmp_path / "absent"), SMALL_FILES)


def test_an_empty_name_is_not_the_working_folder():
    with pytest.raises(StartupError, match="neither a folder nor a Hub model"):
        locate("", SMALL_FILES)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (
            GatedRepoError("", response=SimpleNamespace(status_code=403, headers={}, request=None)),
            "403.*hf auth login",
        ),
        (LocalEntryNotFoundError(""), "spelling and the connection.*HF_HUB_OFFLINE"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_a_failed_download_is_explained(monkeypatch, error, advice):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error))
    with pytest.raises(StartupError, match=f"someone/model.*{advice}"):
        locate("someone/model", SMALL_FILES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "config.json").write_text('{\r\n"name": "é"}\r\n', encoding)
    assert read_json(path) == {"name": "é"}


@pytest.mark.parametrize("content", [None, b"", b'{"a": 1,}', b"[]", b'{"a": "\xe9"}'])
def test_unreadable_json_is_named(tmp_path, content):
    path = tmp_path / "config.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StartupError, match=r"config\.json"):
        read_json(path)


def with_generation_config(folder, **options):
    (folder / "generation_config.json").write_text(json.dumps(options))
    return folder


def test_where_sampling_defaults_come_from(tmp_path):
    (bare := tmp_path / "bare").mkdir()
    with_generation_config(tmp_path, temperature=0.6, top_p=None, max_new_tokens=9, num_beams=1)
    expected = {"temperature": 0.6, "max_tokens": 9}
    assert read_sampling_defaults("auto", tmp_path) == expected
    assert read_sampling_defaults(str(tmp_path), bare) == expected
    assert read_sampling_defaults("vllm", tmp_path) == read_sampling_defaults("auto", bare) == {}
    with pytest.raises(StartupError, match="bare"):
        read_sampling_defaults(str(bare), tmp_path)


def test_a_bad_sampling_default_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"generation_config\.json: top_p"):
        read_sampling_defaults("auto", with_generation_config(tmp_path, top_p=2))


def test_both_configs_give_eos_tokens(tmp_path):
    assert read_eos_token_ids(tmp_path, {"eos_token_id": None}) == set()
    with_generation_config(tmp_path, eos_token_id=[5, 6])
    assert read_eos_token_ids(tmp_path, {"eos_token_id": 0}) == {0, 5, 6}
    with pytest.raises(StartupError, match="eos_token_id"):
        read_eos_token_ids(tmp_path, {"eos_token_id": "</s>"})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 0.6}),
        ({"min_new_tokens": 40, "stop_strings": ["a"]}, {"min_tokens": 40, "stop": ["a"]}),
        ({"suppress_tokens": [3], "bad_words_ids": [[4]]}, {"logit_bias": {3: -100, 4: -100}}),
        ({"typical_p": 1.0, "min_length": 0, "sequence_bias": None}, {}),
    ],
)
def test_whatever_changes_the_output_applies(tmp_path, options, expected):
    assert read_sampling_defaults("auto", with_generation_config(tmp_path, **options)) == expected


@pytest.mark.parametrize(
    "options", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"bad_words_ids": [[4, 5]]}]
)
def test_or_else_it_is_refused_by_name(tmp_path, options):
    with pytest.raises(StartupError, match=f"{next(iter(options))}.*'vllm'"):
        read_sampling_defaults("auto", with_generation_config(tmp_path, **options))


def test_an_override_can_make_a_greedy_model_sample(tmp_path):
    with_generation_config(tmp_path, do_sample=False, temperature=0.6)
    assert read_sampling_defaults("auto", tmp_path, {"do_sample": True}) == {"temperature": 0.6}
    assert read_sampling_defaults("auto", tmp_path, {"temperature": 2}) == {"temperature": 2}
