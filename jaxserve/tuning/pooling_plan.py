"""Whether a pooling model fits a device. It keeps no KV, so the number of users doesn't count."""

from typing import Any

from jaxserve.config import EngineConfig
from jaxserve.pooling.description import PoolingModel
from jaxserve.requests.pooling import abilities
from jaxserve.runner.memory import DeviceMemory
from jaxserve.tuning.cards import has_bfloat16


def plan_pooling(config: EngineConfig, model: PoolingModel, memory: DeviceMemory) -> dict[str, Any]:
    is_float32 = config.dtype == "float32" or (config.dtype == "auto" and not has_bfloat16(memory))
    itemsize, spec, layer = 4 if is_float32 else 2, model.spec, model.attention[0]
    limits, parameters = model.limits(config, memory.is_cpu), model.parameters
    weights = sum(own.size * (4 if own.is_float32 else itemsize) for own in parameters)
    # One layer's work in float32 for the largest step, with a part-filled page for each input.
    tokens = max(limits.max_num_batched_tokens, limits.max_model_len)
    tokens += limits.max_num_seqs * limits.block_size
    heads = (layer.query_heads + 2 * layer.kv_heads) * layer.head_dim
    work = 4 * tokens * (4 * spec.hidden_size + 2 * heads + 2 * spec.mlp_size)
    share = memory.free if memory.is_cpu else config.gpu_memory_utilization * memory.total
    return {
        "runner": "pooling",
        "tasks": list(model.offer.tasks),
        "device": memory.kind,
        "parameters": sum(own.size for own in parameters),
        "weight_bytes": weights,
        "working_bytes": work,
        "available_bytes": int(share),
        "max_model_len": limits.max_model_len,
        "fits": weights + work <= share,
    }


def print_pooling_plan(model: PoolingModel, plan: dict[str, Any]) -> None:
    weights, work, available = (
        f"{plan[name + '_bytes'] / 2**30:.2f} GiB" for name in ("weight", "working", "available")
    )
    print(f"This model can {abilities(model.offer)}.")
    print(f"{plan['parameters']:,} parameters take {weights} before any quantisation.")
    print(f"A step takes about {work}, for inputs of up to {plan['max_model_len']:,} tokens.")
    verdict = "fits" if plan["fits"] else "does not fit"
    print(f"It {verdict} the {available} of {plan['device']}, and needs no KV pool.")
