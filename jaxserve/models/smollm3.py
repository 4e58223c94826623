"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from dataclasses import dataclass

from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.models.llama import Llama


@dataclass(frozen=True, kw_only=True)
class SmolLM3(Llama):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    config_class = "SmolLM3Config"
    ignored_tensors = ()
    has_windows = True

    has_rope: tuple[bool, ...]
    """By layer."""

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        has_rope = tuple(
            map(bool, config.entries["no_rope_layers"])
        )  # For all its name, 1 is RoPE.
        if len(has_rope) < (num_layers := config.count("num_hidden_layers")):
            raise StartupError(f"config.json: no_rope_layers must list {num_layers} layers")
        return super().read_fields(config) | {"has_rope": has_rope}

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        rope = self.rope if self.has_rope[index] else None
        return Attention(self.hidden_size, self.paged_kv(index), rope, input_size=input_size)
