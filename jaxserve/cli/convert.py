"""jaxserve convert"""

from pathlib import Path
from typing import Annotated

import typer

from jaxserve.weights import saving


def convert(
    model: Annotated[str, typer.Argument(help="Hub name, or folder of a checkpoint.")],
    output: Annotated[Path, typer.Argument(help="A new folder.")],
) -> None:
    """Convert Hugging Face safetensors to an Orbax checkpoint, or back, without loss."""
    print(f"Wrote {output} in {saving.convert(model, output)}")
