"""A replica's reply, passed on to the client."""

from fastapi import Response
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from jaxserve.errors import EngineStoppedError
from jaxserve.replicas.forwarded_request import ForwardedRequest
from jaxserve.server.encoding import named_event, to_json
from jaxserve.server.endpoint import EventStream, unless_client_leaves
from jaxserve.server.errors import anthropic_error_body, error_body, error_response, is_anthropic

_LOST = EngineStoppedError("the replica that had this request stopped: send it again")


class Forwarded(Response):
    def __init__(self, engines: DeploymentHandle, forwarded: ForwardedRequest) -> None:
        super().__init__()
        self._engines, self._parcel = engines, forwarded

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await unless_client_leaves(self._pass_on(scope, receive, send), receive)

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Only a stream begins before it is whole, so that any other can still become an error."""
        reply = self._engines.options(stream=True, method_name="stream").remote(self._parcel)
        held, is_stream, has_ended = [], False, False
        try:
            async for messages in reply:  # type: ignore[union-attr]
                held += messages
                kind = Headers(raw=held[0].get("headers", [])).get("Content-Type", "")
                is_stream |= kind.startswith(EventStream.media_type)
                has_ended = "body" in held[-1] and not held[-1].get("more_body")
                while held and (is_stream or has_ended):
                    await send(held.pop(0))
        except (RayActorError, RayTaskError):
            if is_stream and not has_ended:
                await send({"type": "http.response.body", "body": _last_events(scope).encode()})
            elif not has_ended:
                await error_response(_LOST, scope)(scope, receive, send)
        finally:
            reply.cancel()


def _last_events(scope: Scope) -> str:
    """Of a stream whose replica is lost, in a form on which its SDK raises."""
    if is_anthropic(scope):
        return named_event(anthropic_error_body(_LOST))
    return f"data: {to_json(error_body(_LOST))}\n\ndata: [DONE]\n\n"
