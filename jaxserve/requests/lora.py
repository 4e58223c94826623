"""How a request names its LoRA adapter."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int = 0
    """Not used: an adapter is known by its contents."""
    lora_path: str | os.PathLike[str] | None = None
    """A PEFT folder, or its name on the Hub. Without one, `lora_name` has been loaded already."""
