"""From a body in any wire format for chat to a turn, and to the engine's request for it."""

from abc import abstractmethod
from dataclasses import replace

from jaxserve.chat.conversation import Conversation, ToolChoice
from jaxserve.chat.turn import Turn
from jaxserve.engine.chat_images import chat_prompt
from jaxserve.engine.messages import EngineRequest
from jaxserve.errors import RequestError
from jaxserve.requests.lora import LoRARequest
from jaxserve.server.api.sampling import Sampling
from jaxserve.server.api.schemas import SamplingRequest, TemplateFields
from jaxserve.server.errors import renaming
from jaxserve.server.served_model import ServedModel


class TurnRequest(SamplingRequest, TemplateFields):
    @abstractmethod
    def conversation(self) -> Conversation:
        """Its messages have the shape of chat completions', which is what templates read."""

    @abstractmethod
    def choice_of_tools(self) -> ToolChoice: ...


def open_turn(
    model: ServedModel, body: TurnRequest, request_id: str, lora: LoRARequest | None
) -> tuple[Turn, EngineRequest]:
    """Every format comes through here, so one conversation gives the same tokens in all."""
    names = body.own_names()
    with renaming(names):
        tokenizer = model.inputs.require_tokenizer("messages")
        arguments, structure = body.sampling_arguments(), body.structure()
        choice = body.choice_of_tools()
        turn = Turn(
            body.conversation(),
            tokenizer,
            model.chat_settings,
            choice,
            structure,
            structure_covers_calls=bool(body.structured_outputs),
        )
        if turn.structured_outputs is not structure and not (structure and choice.mode == "auto"):
            names["structured_outputs"] = "tools"
        arguments["structured_outputs"] = turn.structured_outputs
        sampling = Sampling.of(model, body, arguments, None, turn.preamble)
        if turn.images and body.truncate_prompt_tokens is not None:
            raise RequestError("truncate_prompt_tokens", "can't cut a prompt that has images")
        token_ids = sampling.encode(turn.prompt, body.add_special_tokens or False)
        requests = [
            sampling.request(chat_prompt(model.inputs, token_ids, turn.images), request_id, lora)
        ]
        [request] = sampling.within_logprob_limit(requests, 1, model.options.max_reply_logprobs)
    return turn, replace(request, shown_token_ids=turn.shown_token_ids)
