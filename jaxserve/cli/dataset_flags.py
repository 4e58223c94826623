"""The flags that choose a benchmark's prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from jaxserve.bench.dataset_files import read_custom, read_sharegpt
from jaxserve.bench.synthetic import Synthesizer
from jaxserve.bench.workload import BenchError, BenchRequest
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.flags import Flag, count


@dataclass(frozen=True, kw_only=True)
class Dataset:
    dataset_name: Literal["random", "prefix_repetition", "sharegpt", "custom"] = "random"
    dataset_path: Annotated[Path | None, Flag("For sharegpt and custom.")] = None
    num_prompts: Annotated[int | None, count("Requests to send. Default: 1000.")] = None
    input_len: Annotated[int | None, count("Sets random's input length.")] = None
    output_len: Annotated[int | None, count("Sets any data set's output length.")] = None
    random_input_len: Annotated[int, count("Special tokens included.")] = 1024
    random_output_len: Annotated[int, count("Tokens to generate.")] = 128
    random_range_ratio: Annotated[float, Flag("Lengths vary by this share.")] = 0
    random_prefix_len: Annotated[int, count("Shared tokens before each prompt.", least=0)] = 0
    prefix_repetition_num_prefixes: Annotated[int, count("Different prefixes.")] = 10
    prefix_repetition_prefix_len: Annotated[int, count("Tokens in each.")] = 256
    prefix_repetition_suffix_len: Annotated[int, count("Tokens after it.")] = 256
    prefix_repetition_output_len: Annotated[int, count("Tokens to generate.")] = 128
    sharegpt_output_len: Annotated[int | None, count("Default: the recorded reply's.")] = None
    custom_output_len: Annotated[int, count("-1 takes each output_tokens.", least=-1)] = 256
    skip_chat_template: Annotated[bool, Flag("Send custom prompts as they are.")] = False

    def __post_init__(self) -> None:
        if self.is_synthetic == (self.dataset_path is not None):
            need = "takes no" if self.is_synthetic else "needs"
            raise BenchError(f"--dataset-name {self.dataset_name} {need} --dataset-path")
        if self.input_len and self.dataset_name != "random":
            raise BenchError(f"--dataset-name {self.dataset_name} takes no --input-len")

    @property
    def size(self) -> int:
        return self.num_prompts or 1000

    @property
    def is_synthetic(self) -> bool:
        return self.dataset_name in ("random", "prefix_repetition")

    def requests(
        self, tokenizer: Tokenizer, seed: int, text_seed: int | None, is_chat: bool = False
    ) -> list[BenchRequest]:
        """A chat server applies the template itself."""
        number, path, output_len = self.size, self.dataset_path, self.output_len
        if path and self.dataset_name == "sharegpt":
            return read_sharegpt(
                path, tokenizer, number, output_len or self.sharegpt_output_len, seed
            )
        if path:
            as_chat = not (is_chat or self.skip_chat_template)
            return read_custom(
                path, tokenizer, number, output_len or self.custom_output_len, seed, as_chat
            )
        synthesizer = Synthesizer(tokenizer, seed, text_seed)
        if self.dataset_name == "random":
            return synthesizer.random(
                number,
                self.input_len or self.random_input_len,
                output_len or self.random_output_len,
                self.random_range_ratio,
                self.random_prefix_len,
            )
        return synthesizer.prefix_repetition(
            number,
            self.prefix_repetition_num_prefixes,
            self.prefix_repetition_prefix_len,
            self.prefix_repetition_suffix_len,
            output_len or self.prefix_repetition_output_len,
        )
