"""jaxserve generate, and jaxserve chat"""

import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Annotated, Any

from jaxserve.chat.messages import Message
from jaxserve.chat.template import render_chat
from jaxserve.config import EngineConfig
from jaxserve.engine.base_llm import BaseLLM
from jaxserve.engine.inputs import Prompt
from jaxserve.errors import RequestError
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.utils.flags import Flag, argument

Temperature = Annotated[float | None, Flag("0 is greedy. Default: the generation config's, or 1.")]
MaxTokens = Annotated[int | None, Flag("Default: until the model stops or its context is full.")]


def generate(
    config: EngineConfig,
    prompt: Annotated[str, argument("The text to continue.", "PROMPT")],
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
) -> None:
    """Continue a text, and print it as it comes."""
    with closing(_Printer(config, temperature, max_tokens)) as printer:
        printer.continue_text(prompt)


def chat(
    config: EngineConfig,
    system_prompt: Annotated[str | None, Flag("Opens the conversation.")] = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
) -> None:
    """Talk with a model, a line at a time. Ctrl-D ends it."""
    messages: list[Message] = []
    if system_prompt is not None:
        messages.append({"role": "system", "content": system_prompt})
    with closing(_Printer(config, temperature, max_tokens)) as printer:
        for line in _typed_lines():
            question = {"role": "user", "content": line}
            try:
                answer = printer.reply([*messages, question])
            except RequestError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"Error: {error}", file=sys.stderr)
            else:
                messages += [question, {"role": "assistant", "content": answer}]


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise RequestError("the input", f"is not {error.encoding} text") from error
        if line.strip():
            yield line


class _Printer(BaseLLM):
    """Writes what the model generates to standard output."""

    def __init__(
        self, config: EngineConfig, temperature: float | None, max_tokens: int | None
    ) -> None:
        given: dict[str, Any] = {"max_tokens": max_tokens}
        if temperature is not None:
            given["temperature"] = temperature
        SamplingParams(**given)  # Refuses a bad value before the model loads.
        super().__init__(config, favours_latency=True)
        self._params = replace(self.get_default_sampling_params(), **given)

    def reply(self, messages: list[Message]) -> str:
        tokenizer = self._inputs.require_tokenizer("chat")
        token_ids = tokenizer.encode(render_chat(tokenizer, messages), add_special_tokens=False)
        return self.continue_text({"prompt_token_ids": token_ids})

    def continue_text(self, prompt: Prompt) -> str:
        request, text = self._inputs.request(prompt, self._params, "terminal"), ""
        for updates in self._client.run([request]):
            new_text = "".join(update.text for update in updates)
            print(new_text, end="", flush=True)
            text += new_text
        print(flush=True)
        return text
