import json
from types import SimpleNamespace

import pytest

from jaxserve import LLM
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.models.registry import read_spec
from jaxserve.speculation.heads.drafter import HeadDrafter
from jaxserve.speculation.heads.eagle3 import default_aux_layers
from jaxserve.speculation.heads.head import read_head_spec
from tests.engine.helpers import generate, greedy, prompt
from tests.real_shapes import REAL_SHAPES
from tests.server.servers import force, server_thread
from tests.speculation import checkpoints as kinds
from tests.tiny_model import write_tiny_model

NGRAM = {"method": "ngram", "num_speculative_tokens": 4}


def test_vllms_json_is_read():
    config = SpeculativeConfig.parse(
        '{"model": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3,'
        ' "draft_sample_method": "greedy",'
        ' "num_speculative_tokens_per_batch_size": [[1, 16, 9], [17, 32, 2], [65, 512, 0]]}'
    )
    assert (config.method, config.prompt_lookup_min, config.adaptive) == ("ngram", 3, True)
    assert [config.most_drafts(size) for size in (1, 17, 40, 600)] == [4, 2, 2, 0]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("{", "JSON"),
        ("[]", "object"),
        ({"method": "ngram"}, "num_speculative_tokens"),
        (NGRAM | {"method": "medusa"}, "medusa"),
        (NGRAM | {"method": "eagle3"}, "model"),
        (NGRAM | {"method": "mtp"}, "num_nextn_predict_layers"),
        (NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 2}, "prompt_lookup_min"),
        (NGRAM | {"rejection_sample_method": "synthetic"}, "rejection_sample_method"),
        (NGRAM | {"adaptive": "no"}, "adaptive"),
        (NGRAM | {"prompt_lookup_min": 0}, "prompt_lookup_min"),
        (NGRAM | {"model": "some/drafter"}, "takes no model"),
        (NGRAM | {"num_speculative_tokens_per_batch_size": [[1, 4, 2], [4, 8, 1]]}, "overlap"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tiny_folder, setting, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(tiny_folder, speculative_config=setting)


@pytest.mark.parametrize("name", ["long_prefill_token_threshold", "block_size"])
def test_a_size_with_no_room_for_drafts_is_refused(tiny_folder, name):
    with pytest.raises(ValueError, match=name):
        LLM(tiny_folder, speculative_config=NGRAM, **{name: 1})


def test_a_target_named_as_its_own_drafter_uses_its_mtp_head(target):
    with target.engine({"model": f"{target.folder}/", "num_speculative_tokens": 1}) as llm:
        assert isinstance(llm._core.engine.speculator.drafter, HeadDrafter)


def test_eagle3_reads_the_published_layers_by_default():
    assert default_aux_layers(SimpleNamespace(num_layers=32)) == (2, 16, 29)


def test_another_vocabulary_is_refused(tiny_folder, tmp_path):
    larger = write_tiny_model(tmp_path / "larger", vocab_size=600)
    respelt = write_tiny_model(tmp_path / "respelt", tokenizer=True)
    tokenizer = json.loads((respelt / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (respelt / "tokenizer.json").write_text(json.dumps(tokenizer))
    for folder in (larger, respelt):
        with pytest.raises(ValueError, match="vocabulary"):
            LLM(tiny_folder, speculative_config={"model": folder, "num_speculative_tokens": 2})


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        (kinds.eagle3, {"vocab_size": 600}, "vocabulary of 600"),
        (kinds.eagle3, {"target_hidden_size": 64}, "hidden size of 64"),
        (kinds.eagle3, {"draft_vocab_size": 300}, "d2t"),
        (kinds.eagle3, {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "has 4 layers"),
        (kinds.eagle3, {"fc_norm": True}, "fc_norm.0.weight"),
        (kinds.dflash, {"dflash_config": {"use_swa": True}}, "use_swa"),
        (kinds.dflash, {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        (kinds.dflash_speculators, {"sample_from_anchor": True}, "sample_from_anchor"),
        (kinds.dflash, {"block_size": 3}, "allows 2 drafts"),
        (kinds.dflash, {"dflash_config": {"target_layer_ids": [0, 1]}}, "mask_token_id"),
    ],
)
def test_a_head_that_does_not_suit_is_refused(target, tmp_path, kind, change, cause):
    setting, path = kinds.write_drafter(kind, tmp_path, None).setting, tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        target.engine(setting)


@pytest.mark.parametrize("kind", [kinds.draft_model, kinds.eagle3, kinds.dflash])
def test_nothing_compiles_after_warming_up(target, tmp_path, kind):
    setting = kinds.write_drafter(kind, tmp_path, None).setting
    with target.engine(
        setting, load_format="dummy", max_num_batched_tokens=12, max_num_seqs=2
    ) as llm:
        runner = llm._core.engine.runner
        runner.warm_up()
        compiled = runner.executor.num_compiled
        generate(llm, [prompt(40), prompt(3)], greedy(n=2, logprobs=1, ignore_eos=True))
        assert llm.outcomes and runner.executor.num_compiled == compiled


def test_metrics_count_drafts_under_vllms_names(tiny_folder):
    setting = NGRAM | {"prompt_lookup_max": 1, "adaptive": False}
    with server_thread(tiny_folder, speculative_config=setting) as (_, api, _):
        api.complete([9, 9], max_tokens=9, **force(9))  # 1 token, 4 drafts and 1, 2 drafts and 1.
        found = {
            k.removeprefix("spec_decode_num_"): v for k, v in api.metrics().items() if "spec_" in k
        }
    by_position = {f"accepted_tokens_per_pos_total:{i}": n for i, n in enumerate([2, 2, 1, 1])}
    assert (
        found
        == {"drafts_total": 2, "draft_tokens_total": 6, "accepted_tokens_total": 6} | by_position
    )


def test_a_heads_heads_need_not_divide_its_width():
    target = read_spec(REAL_SHAPES["GLM-4.5-Air"][0])
    config = {"vocab_size": target.vocab_size, "num_attention_heads": 96, "head_dim": 128}
    spec = read_head_spec(config, target)
    assert (spec.hidden_size, spec.num_kv_heads, spec.windows[0]) == (4096, 96, None)
