"""What a LoRA's gradient takes at Llama-3.1-8B's shape, compiled for an H100 that isn't here."""

from typing import Any, NamedTuple

import jax
from jax import ShapeDtypeStruct as Shape

from benchmarks.gpu.deviceless import H100, compile_for
from benchmarks.gpu.model import LLAMA_8B
from jaxserve.engine.trainer_forward import token_logprobs
from jaxserve.models.registry import read_spec

RANK = 16


class Memory(NamedTuple):
    """In bytes."""

    engine: int
    """Its weights, which stay on the card at sleep's level 0."""
    trainer: int
    """Its own weights, and the adapter with its gradient and Adam's two moments."""
    temporaries: int


def lora_gradient(layers: int, length: int) -> Memory:
    """For bfloat16 weights, and a float32 adapter on every matrix of every layer."""
    spec = read_spec(LLAMA_8B | {"num_hidden_layers": layers})
    params = {name: Shape(shape, "bfloat16") for name, shape in spec.parameter_shapes().items()}
    adapter = {
        name: {"lora_A": Shape((RANK, shape[1]), "f4"), "lora_B": Shape((shape[0], RANK), "f4")}
        for name, shape in spec.parameter_shapes().items()
        if name.startswith("layers.") and len(shape) == 2
    }

    def loss(adapter: Any, params: Any, ids: jax.Array, mask: jax.Array) -> jax.Array:
        return token_logprobs(spec, params, ids, mask, adapter=adapter).sum()

    ids = Shape((1, length), "int32")
    used: Any = compile_for(H100, jax.grad(loss), (adapter, params, ids, ids)).memory_analysis()
    return Memory(
        engine=sum(own.size * own.dtype.itemsize for own in params.values()),
        trainer=used.argument_size_in_bytes + 3 * used.output_size_in_bytes,
        temporaries=used.temp_size_in_bytes,
    )


if __name__ == "__main__":
    memory = lora_gradient(layers=32, length=8192)
    for name, size in (memory._asdict() | {"total": sum(memory), "card": H100.memory}).items():
        print(f"{name}: {size / 1e9:.1f} GB")
