"""Command lines that vLLM publishes for models that we serve, up to where the model would load.

They are from vllm-project/recipes, the Helm chart in vllm-project/vllm, and what the chart of
vllm-project/production-stack writes for a model's values. Variables are filled in, and
so are the flags that a recipe says to add for tools.
"""

import json
import re
import shlex
from itertools import pairwise

import pytest
import yaml

from jaxserve.cli import serve
from jaxserve.engine.startup import describe_model
from tests.quantization.recorded import FOLDER

TOOLS = "--enable-auto-tool-choice"
MINIMAX = (
    f"--tool-call-parser minimax_m2 --reasoning-parser minimax_m2 {TOOLS} "
    """--compilation-config '{"mode":3,"pass_config":{"fuse_minimax_qk_norm":true}}'"""
)
HOPPER = {
    "async-scheduling": True,
    "no-enable-prefix-caching": True,
    "max-cudagraph-capture-size": 2048,
    "max-num-batched-tokens": 8192,
    "stream-interval": 20,
}
STARTING = [
    "/data/ --served-model-name opt-125m --enforce-eager --dtype bfloat16 --block-size 16 "
    "--host 0.0.0.0 --port 8000",
    "meta-llama/Llama-3.1-8B-Instruct --host 0.0.0.0 --port 8000 --no-enable-chunked-prefill "
    "--no-enable-prefix-caching --max-model-len 4096 --dtype bfloat16 --disable-log-requests "
    "--gpu-memory-utilization 0.8",
    "microsoft/Phi-4-mini-instruct --host 0.0.0.0 --max-model-len 4000",
    "mistralai/Ministral-3-14B-Instruct-2512 --tokenizer_mode mistral --config_format mistral "
    f"--load_format mistral {TOOLS} --tool-call-parser mistral",
    "google/gemma-4-26B-A4B-it --max-model-len 32768 --gpu-memory-utilization 0.90",
    "--model google/gemma-4-31B-it --tensor-parallel-size 8 --max-model-len 16384 "
    "--disable_chunked_mm_input --host 0.0.0.0 --port 8000",
    """google/gemma-4-31B-it --mm-processor-kwargs '{"max_soft_tokens": 560}'""",
    "google/gemma-4-E2B-it --max-model-len 8192 --limit-mm-per-prompt image=4,video=1",
    f"google/gemma-4-31B-it --max-model-len 16384 {TOOLS} --reasoning-parser gemma4 "
    "--tool-call-parser gemma4",
    "openai/gpt-oss-120b --config gpt-oss.yaml --tensor-parallel-size 1",
    "openai/gpt-oss-120b --tensor-parallel-size=8 --gpu-memory-utilization 0.95 "
    """--compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}' --block-size=64 """
    "--disable-log-request",
    f"openai/gpt-oss-20b --tool-call-parser openai {TOOLS}",
    "Qwen/Qwen3-32B --host 0.0.0.0 --port 8000 --seed 42 --tensor-parallel-size 2 "
    "--data-parallel-size 1 --max-model-len 9216 --max-num-batched-tokens 4096 --max-num-seqs 135 "
    "--gpu-memory-utilization 0.98 --block-size 256 --kv-cache-dtype fp8 "
    "--no-enable-prefix-caching --async-scheduling",
    "Qwen/Qwen3-4B --seed 42 --disable-log-requests --gpu-memory-utilization 0.98 "
    "--max-num-batched-tokens 1024 --max-num-seqs 128 --tensor-parallel-size 1 "
    "--max-model-len 4096",
    "Qwen/Qwen2.5-VL-7B-Instruct --host 0.0.0.0 --port 8000 --data-parallel-size 4 "
    """--limit-mm-per-prompt '{"image":2,"video":0}'""",
    "Qwen/Qwen3-VL-235B-A22B-Instruct-FP8 --tensor-parallel-size 4 --limit-mm-per-prompt.video 0 "
    "--async-scheduling --gpu-memory-utilization 0.95 --max-num-seqs 128",
    "Qwen/Qwen3-VL-235B-A22B-Instruct --tensor-parallel 4 --mm-encoder-tp-mode data "
    "--no-enable-prefix-caching --trust-remote-code",
    "Qwen/Qwen3-Next-80B-A3B-Instruct --tensor-parallel-size 4 --served-model-name qwen3-next",
    "Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --language-model-only "
    "--reasoning-parser qwen3 --enable-prefix-caching",
    "Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --mm-encoder-tp-mode data "
    "--mm-processor-cache-type shm --reasoning-parser qwen3 --enable-prefix-caching "
    f"{TOOLS} --tool-call-parser qwen3_coder",
    "Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --reasoning-parser qwen3 "
    """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'""",
    "Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --reasoning-parser qwen3 "
    "--enable-prefix-caching --attention-backend FLASH_ATTN --nnodes 2 --node-rank 1 "
    "--master-addr 127.0.0.1 --headless",
    "zai-org/GLM-4.5-Air-FP8 --tensor-parallel-size 8 --tool-call-parser glm45 "
    f"--reasoning-parser glm45 {TOOLS}",
    f"MiniMaxAI/MiniMax-M2.7 --tensor-parallel-size 4 {MINIMAX} --trust-remote-code",
    f"MiniMaxAI/MiniMax-M2.7 --tensor-parallel-size 4 --enable-expert-parallel {MINIMAX}",
    f"LiquidAI/LFM2.5-1.2B-Thinking --reasoning-parser qwen3 {TOOLS} --tool-call-parser lfm2 "
    "--host 0.0.0.0 --port 8000",
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 --trust-remote-code --async-scheduling "
    "--kv-cache-dtype auto --tensor-parallel-size 1",
]
STOPPING = {
    "drop it and --reasoning-parser": (
        "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 --max-num-seqs 8 --tensor-parallel-size 1 "
        f"--max-model-len 262144 --port 8000 --trust-remote-code {TOOLS} --tool-call-parser "
        "qwen3_coder --reasoning-parser-plugin nano_v3_reasoning_parser.py "
        "--reasoning-parser nano_v3"
    ),
    "drop it, since llguidance": (
        "Qwen/Qwen2.5-VL-7B-Instruct --tensor-parallel-size 1 --pipeline-parallel-size 1 "
        "--dtype bfloat16 --gpu-memory-utilization 0.98 --max-model-len 16384 "
        """--limit-mm-per-prompt '{"image":10,"video":0}' --mm-processor-kwargs """
        """'{"max_pixels":1003520}' --guided-decoding-backend xgrammar --disable-chunked-mm-input"""
    ),
}


@pytest.fixture
def starts(monkeypatch, tmp_path):
    """The settings and options of each start, on one host, on several, or on Ray."""
    calls = []
    for target in (
        "jaxserve.server.serve.serve",
        "jaxserve.server.several_hosts.serve_on_hosts",
        "jaxserve.cli.replicas.serve_on_ray",
    ):
        monkeypatch.setattr(target, lambda *given: calls.append(given[:2]))
    monkeypatch.setattr(serve, "set_up_jax_for_hosts", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt-oss.yaml").write_text(yaml.safe_dump(HOPPER))
    return calls


@pytest.mark.parametrize("line", STARTING, ids=lambda line: line[:40])
def test_a_published_line_starts(jaxserve, starts, line):
    words = shlex.split(line)
    assert jaxserve("serve", *words) == (0, "", "")
    [(engine, options)] = starts
    following = dict(pairwise(words))
    assert engine.model == following.get("--model", words[0])
    assert options.tool_call_parser == following.get("--tool-call-parser")
    size = re.search(r"--tensor-parallel(?:-size)?[ =](\d)", line)
    assert engine.tensor_parallel_size == (int(size[1]) if size else 1)


@pytest.mark.parametrize("advice", STOPPING)
def test_a_published_line_stops_with_what_to_do(jaxserve, starts, advice):
    status, _, errors = jaxserve("serve", *shlex.split(STOPPING[advice]))
    assert status == 1 and advice in errors and not starts


def test_the_line_for_a_checkpoint_with_kv_scales_uses_them(jaxserve, starts, tmp_path):
    config = json.loads((FOLDER / "fp8_tensor/config.json").read_text())
    scheme = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    (folder := tmp_path / "nvidia/Llama-3.3-70B-Instruct-FP8").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    line = (
        "nvidia/Llama-3.3-70B-Instruct-FP8 --host 0.0.0.0 --port 8000 --kv-cache-dtype fp8 "
        "--trust-remote-code --gpu-memory-utilization 0.9 --compilation-config {} "
        "--enable-chunked-prefill --no-enable-prefix-caching --pipeline-parallel-size 1 "
        "--tensor-parallel-size 1 --max-num-seqs 512 --max-num-batched-tokens 8192 "
        "--max-model-len 9216"
    )
    assert jaxserve("serve", *line.split()) == (0, "", "")
    assert "layers.0.kv_scales" in describe_model(starts[0][0])[2].parameters


def test_a_step_too_large_without_chunked_prefill_says_what_to_do(jaxserve, tiny_folder):
    flags = "--no-enable-chunked-prefill --hf-overrides.max_position_embeddings 2000000000"
    status, _, errors = jaxserve("generate", tiny_folder, "Hi", *flags.split())
    assert status == 1 and "too little memory" in errors and "turn enable_chunked" in errors
