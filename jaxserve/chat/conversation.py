"""What a client asks of one chat turn, whatever its wire format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxserve.chat.formats.base import ReasoningFormat, ToolFormat
from jaxserve.chat.images import NO_IMAGES, ImageRules
from jaxserve.chat.messages import Message
from jaxserve.chat.template import RenderedChat, render_with_images
from jaxserve.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    """The operator's, for every conversation."""

    template: str | None = None
    """In place of the model's own."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    tool_format: ToolFormat | None = None
    reasoning_format: ReasoningFormat | None = None
    image_rules: ImageRules = NO_IMAGES


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    """A JSON schema."""
    is_strict: bool = False
    """Whether a keyword that can't be enforced is refused. Otherwise it is left out."""

    def for_template(self) -> dict[str, Any]:
        parts = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {key: value for key, value in parts.items() if value is not None}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    name: str | None = None
    """The one tool that is required, if no other will do."""
    is_parallel: bool = True
    allowed: tuple[str, ...] | None = None
    """The only tools that may be called. The prompt still shows them all."""


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    documents: Sequence[Mapping[str, str]] | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    """The number of tokens after which a thought is closed."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template. They win over the operator's."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def render(self, tokenizer: Tokenizer, settings: ChatSettings) -> RenderedChat:
        variables = dict(settings.variables)
        if (effort := self.reasoning_effort) is not None:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= self.variables
        if self.documents is not None:
            variables["documents"] = self.documents
        return render_with_images(
            tokenizer,
            self.messages,
            settings.image_rules,
            chat_template=settings.template,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            tools=[tool.for_template() for tool in self.tools] or None,
            chat_template_kwargs=variables,
        )
