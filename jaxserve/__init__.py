"""An LLM inference engine on JAX. These names are the whole Python API."""

from jaxserve.background import BackgroundServer
from jaxserve.engine.async_llm import AsyncLLM
from jaxserve.engine.llm import LLM
from jaxserve.errors import EngineStoppedError
from jaxserve.lora_request import LoRARequest
from jaxserve.outputs import CompletionOutput, Logprob, RequestOutput
from jaxserve.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "BackgroundServer",
    "CompletionOutput",
    "EngineStoppedError",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
