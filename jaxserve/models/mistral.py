"""Mistral: Llama, whose layers may all see only a window."""

from jaxserve.models.llama import Llama


class Mistral(Llama):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    config_class = "MistralConfig"
    ignored_tensors = ()
    has_windows = True
