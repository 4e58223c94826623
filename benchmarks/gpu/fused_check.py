"""The kernels that add and normalise, and that rotate and write, against their steps in XLA."""

from collections.abc import Iterator

from benchmarks.gpu.harness import Row, Setup
from jaxserve.ops.checks.faults import AttentionNeeds, Kernel, Needs, find_fault
from jaxserve.ops.interface import PageShape

SHAPES = {
    "Llama-3.1-8B": Needs((AttentionNeeds(32, PageShape(16, 8, 128)),), hidden_size=4096),
    "SmolLM2-135M": Needs((AttentionNeeds(9, PageShape(32, 3, 64)),), hidden_size=576),
    "Gemma 3 4B": Needs((AttentionNeeds(8, PageShape(16, 4, 256)),), hidden_size=2560),
    "GLM-4.5-Air": Needs((AttentionNeeds(96, PageShape(16, 8, 128), rotary_share=0.5),)),
    "Phi-3-mini": Needs((AttentionNeeds(32, PageShape(16, 32, 96)),), hidden_size=3072),
}
TOY_SHAPES = {"toy": Needs((AttentionNeeds(3, PageShape(16, 1, 64)),), hidden_size=48)}
_KERNELS: tuple[Kernel, ...] = "norm", "rope"


def check(setup: Setup) -> Iterator[Row]:
    for name, needs in (TOY_SHAPES if setup.toy else SHAPES).items():
        for kernel in _KERNELS:
            fault = find_fault(kernel, needs, interpret=setup.toy)
            yield {"name": f"{kernel}, {name}"} | ({"fault": f"it {fault}"} if fault else {})
