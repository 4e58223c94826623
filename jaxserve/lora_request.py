"""How a request names its LoRA adapter."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    """Not used: an adapter is known by its contents."""
    lora_path: str | os.PathLike[str]
    """A PEFT folder, or its name on the Hub."""
