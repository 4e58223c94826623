import asyncio
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LLM, AsyncLLM, LoRARequest
from jaxserve.models.registry import read_spec
from jaxserve.weights.lora import Target, pair_tensors, place_pairs
from tests.engine.helpers import counting_compiles, greedy, on_engine, prompt
from tests.engine.test_reference import TINY_BOUND, assert_near_reference, generate
from tests.narrowed_families import CONFIGS, write_family, write_family_adapter
from tests.ops.backends import cpu_kernels
from tests.reference import ADAPTER_CASES, TINY_CASES
from tests.tiny_adapters import ADAPTERS, adapter_tensors, write_adapter
from tests.tiny_model import CONFIG, tiny_tensors

SIZES = {"max_num_batched_tokens": 8, "max_num_seqs": 4, "enable_lora": True, "max_loras": 2}
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def llm(tiny_folder):
    cpu_kernels()
    with LLM(tiny_folder, **SIZES) as llm:
        yield llm


def run(llm, path, text=None):
    request = path and LoRARequest("same name", 1, path)
    params = greedy(max_tokens=4, logprobs=0)
    return llm.generate(text or prompt(40), params, use_tqdm=False, lora_request=request)[0]


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-3), ("bfloat16", 2 * TINY_BOUND)])
def test_more_adapters_than_slots_match_peft_beside_the_base(tiny_folder, tmp_path, dtype, bound):
    adapters = [LoRARequest(name, 1, write_adapter(tmp_path / name, name)) for name in ADAPTERS]
    cases = [*ADAPTER_CASES.values(), TINY_CASES["length_37"]]
    with LLM(tiny_folder, dtype=dtype, **SIZES | {"max_num_batched_tokens": 4}) as llm:
        on_engine(llm, lambda engine: engine.runner.warm_up())
        with counting_compiles() as compiles:
            outputs = generate(llm, cases * 2, True, lora_request=[*adapters, None] * 2)
    assert not compiles
    for output, case in zip(outputs, cases * 2, strict=True):
        assert_near_reference(output, case, bound, same_tokens=True)


def test_the_cache_goes_by_contents_and_not_by_name(llm, tmp_path):
    first = run(llm, path := write_adapter(tmp_path / "a", "every"))
    base, other = run(llm, None), run(llm, write_adapter(tmp_path / "b", "patterned"))
    rewritten = run(llm, write_adapter(path, "every", lora_alpha=9))
    renamed = run(llm, write_adapter(tmp_path / "c", "every"))
    outputs = first, base, other, rewritten, renamed
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 0, 32]
    assert len({output.outputs[0].cumulative_logprob for output in outputs}) == 4
    assert renamed.outputs == first.outputs


def test_the_async_api_takes_one_too(llm, tiny_folder, tmp_path):
    async def last_output(adapter):
        async with AsyncLLM(tiny_folder, **SIZES) as engine:
            params = greedy(max_tokens=4, logprobs=0)
            return [out async for out in engine.generate(prompt(40), params, lora_request=adapter)][
                -1
            ]

    path = write_adapter(tmp_path, "rank_stabilised")
    assert asyncio.run(last_output(LoRARequest("a", 1, path))).outputs == run(llm, path).outputs


def with_tensor(name, tensor):
    return {"tensors": adapter_tensors("every") | {name: tensor}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias='all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"lora_alpha": "8"}, "number for lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"r": 8}, "rank 16 .* says 8"),
        ({"model": CONFIG | {"hidden_size": 64}}, "another model"),
        ({"model": CONFIG | {"num_hidden_layers": 3}}, r"changes .*layers\.2"),
        (with_tensor("base_model.model.lm_head.weight", np.ones((2, 2))), "holds .*lm_head"),
        (with_tensor("base_model.model.lm_head.lora_A.weight", np.ones((2, 2))), "only one of"),
        (with_tensor(f"{QUERY}.lora_A.weight", np.full((16, 128), np.nan)), "not finite"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(llm, tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        run(llm, write_adapter(tmp_path, "every", **options))


def test_other_mistakes(llm, tiny_folder, tmp_path):
    path = write_adapter(tmp_path, "every")
    for settings, cause in (({}, "enable_lora"), (SIZES | {"max_lora_rank": 8}, "rank is 8")):
        with LLM(tiny_folder, **settings) as other, pytest.raises(ValueError, match=cause):
            run(other, path)
    with pytest.raises(ValueError, match="must be a LoRARequest"):
        llm.generate("a", lora_request=1)
    (path / "adapter_model.safetensors").write_text(json.dumps("cut short"))
    with pytest.raises(ValueError, match=r"no readable adapter_model\.safetensors"):
        run(llm, path)
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        run(llm, tiny_folder)


def test_an_adapter_may_hold_the_models_own_embeddings(llm, tmp_path):
    names = "model.embed_tokens.weight", "lm_head.weight"
    whole = {f"base_model.model.{name}": tiny_tensors()[name] for name in names}
    plain = write_adapter(tmp_path / "plain", "every")
    saved = write_adapter(tmp_path / "saved", "every", tensors=adapter_tensors("every") | whole)
    assert run(llm, saved).outputs == run(llm, plain).outputs
    whole["base_model.model.lm_head.weight"][5, 5] += 1
    trained = write_adapter(tmp_path / "trained", "every", tensors=adapter_tensors("every") | whole)
    with pytest.raises(ValueError, match=r"lm_head\.weight that differs"):
        run(llm, trained)


def test_an_adapter_may_name_its_experts_one_by_one(tmp_path):
    """As PEFT saved them under transformers 4. It must do what the same adapter does as a stack."""
    folder, spec = write_family(tmp_path / "model", "minimax_m2"), read_spec(CONFIGS["minimax_m2"])
    stacked = write_family_adapter(tmp_path / "stacked", "minimax_m2")
    tensors = load_file(stacked / "adapter_model.safetensors")
    pairs = place_pairs(pair_tensors(tensors, spec), spec, 16)
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for layer, expert in np.ndindex(2, 4):
        for module, matrix in {"w1": "gate", "w3": "up", "w2": "down"}.items():
            start = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}"
            for side, factor in zip(
                "AB", pairs[Target(f"layers.{layer}.expert_{matrix}")], strict=True
            ):
                tensors[f"{start}.{module}.lora_{side}.weight"] = factor[expert].copy()
    apart = write_adapter(tmp_path / "apart", "every", tensors=tensors, r=4, lora_alpha=3)
    with LLM(folder, **SIZES, enable_prefix_caching=False) as llm:
        assert run(llm, apart).outputs == run(llm, stacked).outputs != run(llm, None).outputs


def test_lora_target_modules_leaves_out_the_other_slots(tmp_path):
    folder = write_family(tmp_path / "model", "gpt_oss")
    with LLM(folder, **SIZES, lora_target_modules=["o_proj"]) as llm:
        assert [list(layer) for layer in llm._core.engine.runner.executor.state.adapters] == [
            ["output"]
        ] * 2
        with pytest.raises(ValueError, match="lora_target_modules"):
            run(llm, write_family_adapter(tmp_path / "lora", "gpt_oss"))
    with pytest.raises(ValueError, match=r"'w1', and the model only experts, k_proj"):
        LLM(folder, **SIZES, lora_target_modules=["w1"])
