"""Against what scripts/record_pooling.py recorded."""

import json
from unittest.mock import Mock

import numpy as np
import pytest

from jaxserve import LLM, PoolingParams
from jaxserve.errors import RequestError
from tests.needs import slow
from tests.pooling.models import KEPT, QUERY, REAL, REFERENCE, TEXTS, TINY, WINDOW

EXPECTED = json.loads(REFERENCE.read_text())
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}
ONE_BUCKET = {"max_num_batched_tokens": 128, "max_num_seqs": 3}
ANSWERS = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


def results(llm, task):
    if task == "classify":
        return [output.outputs.probs for output in llm.classify(TEXTS, **CUT)]
    if task == "score":
        outputs = llm.score([QUERY] * len(TEXTS) + [TEXTS[3]], [*TEXTS, QUERY], **CUT)
        return [output.outputs.score for output in outputs]
    name = "query" if "query" in llm._inputs.info.pooling.prompts else None
    query = llm.embed(QUERY, pooling_params=PoolingParams(prompt_name=name), **CUT)
    return [output.outputs.embedding[::KEPT] for output in llm.embed(TEXTS, **CUT) + query]


@pytest.mark.parametrize("name", [name for name in TINY if name != "qwen3_reranker"])
def test_a_tiny_model_matches_in_float32(name, folder_of):
    with LLM(folder_of(name), dtype="float32", **ONE_BUCKET) as llm:
        np.testing.assert_allclose(results(llm, TINY[name]), EXPECTED[name], atol=1e-3)


@pytest.mark.parametrize("name", [next(iter(REAL)), *map(slow, list(REAL)[1:])])
def test_real_weights_match_in_float32(name):
    # With no files of its own, sentence-transformers takes the mean.
    mean = {"pooling_type": "MEAN", "use_activation": False} if "roberta" in name else None
    with LLM(name, dtype="float32", pooler_config=mean, max_num_batched_tokens=512) as llm:
        np.testing.assert_allclose(results(llm, REAL[name]), EXPECTED[name], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "settings", "bound"),
    [
        ("xlm_reranker", {}, 0.01),
        ("qwen3_embedding", {}, 0.02),
        ("qwen3_embedding", {"quantization": "int8"}, 0.03),
        slow(next(iter(REAL)), {}, 0.005),
    ],
)
def test_bfloat16_is_close(name, settings, bound, folder_of):
    with LLM(folder_of(name) if name in TINY else name, **settings, **ONE_BUCKET) as llm:
        np.testing.assert_allclose(results(llm, (TINY | REAL)[name]), EXPECTED[name], atol=bound)


def test_a_decoder_reranks_by_two_logits(folder_of):
    with LLM(folder_of("qwen3_reranker"), dtype="float32", hf_overrides=ANSWERS) as llm:
        outputs = llm.score(QUERY, TEXTS, **CUT)
        scores = [output.outputs.score for output in outputs[:2]]
        np.testing.assert_allclose(scores, EXPECTED["qwen3_reranker"], atol=1e-3)
        spelt, cut = (output.prompt_token_ids for output in outputs[2:4])
        assert spelt.count(0) == 1  # The template's own. The document's stays text.
        assert len(cut) == WINDOW
        assert llm.get_tokenizer().decode(cut).endswith("<|im_end|>Answer:")


def test_a_query_is_tokenised_once_for_all_its_documents(folder_of, monkeypatch):
    with LLM(folder_of("bert_reranker"), dtype="float32", **ONE_BUCKET) as llm:
        encode = Mock(wraps=llm._inputs.tokenizer.encode)
        monkeypatch.setattr(llm._inputs.tokenizer, "encode", encode)
        scores = [output.outputs.score for output in llm.score(QUERY, TEXTS, **CUT)]
    np.testing.assert_allclose(scores, EXPECTED["bert_reranker"][:-1], atol=1e-3)
    assert [call.args[0] for call in encode.call_args_list].count(QUERY) == 1


def test_a_model_says_what_it_can_do(folder_of, tiny_folder):
    with LLM(folder_of("bert"), load_format="dummy") as llm:
        for wrong in (
            lambda: llm.generate("Hi"),
            lambda: llm.chat([{"role": "user", "content": "Hi"}]),
            lambda: llm.classify("Hi"),
            lambda: llm.update_weights({}),
            llm.sleep,
        ):
            with pytest.raises(RequestError, match=r"It can embed texts .*LLM\.embed"):
                wrong()
    with LLM(tiny_folder) as llm, pytest.raises(RequestError, match="It can generate text"):
        llm.embed("Hi")


def test_any_decoder_converts_to_an_embedder(tiny_folder):
    with LLM(tiny_folder, convert="embed", dtype="float32", **ONE_BUCKET) as llm:
        [vector] = [output.outputs.embedding for output in llm.embed([5, 6, 7])]
    with LLM(tiny_folder, dtype="float32") as llm:
        states = llm.forward(llm.params, np.array([[5, 6, 7]]), layers=[-1]).hidden_states[-1]
    last = np.asarray(states)[0, -1]
    np.testing.assert_allclose(vector, last / np.linalg.norm(last), atol=1e-4)
