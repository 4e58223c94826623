"""jaxserve convert"""

from pathlib import Path
from typing import Annotated

from jaxserve.utils.flags import argument
from jaxserve.weights import saving


def convert(
    model: Annotated[str, argument("Hub name, or folder of a checkpoint.", "MODEL")],
    output: Annotated[Path, argument("A new folder.", "OUTPUT")],
) -> None:
    """Convert Hugging Face safetensors to an Orbax checkpoint, or back, without loss."""
    print(f"Wrote {output} in {saving.convert(model, output)}")
