"""The serving side of calls between gateways: routing, authorisation by role, and decoding."""

import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

from sdcp.protocol.wire import codec, problems
from sdcp.protocol.wire.codec import M
from sdcp.protocol.wire.identifiers import Peer, Role, parse_session_id
from sdcp.protocol.wire.messages import Message
from sdcp.runtime.ports import Request, Response

_UNSIGNED = re.compile(r"[0-9]{1,19}")


@cache
def _holds_prompt(kind: type[Message]) -> bool:
    return "prompt" in kind.model_fields


class Call(NamedTuple):
    peer: Peer
    request: Request
    name: str
    """The value of {id} in the request's path."""

    @property
    def session(self) -> bytes:
        try:
            return parse_session_id(self.name)
        except ValueError:
            raise problems.NotFound("no such session") from None

    def body(self, kind: type[M]) -> M:
        if self.request.content_type != codec.MEDIA_TYPE:
            raise problems.UnsupportedMediaType(f"the body must be {codec.MEDIA_TYPE}")
        decode = codec.decode if _holds_prompt(kind) else codec.decode_small
        return decode(kind, self.request.body)

    def number(self, parameter: str) -> int | None:
        text = self.request.query.get(parameter)
        if text is not None and not _UNSIGNED.fullmatch(text):
            raise problems.Malformed(f"{parameter} must be an unsigned integer")
        return None if text is None else int(text)


class Resource(NamedTuple):
    method: str
    path: str
    roles: Collection[Role]
    handler: Callable[[Call], Awaitable[Message | Response | None]]


class Resources:
    def __init__(self, table: Sequence[Resource]) -> None:
        self.table = table
        self._patterns = [re.compile(r.path.replace("{id}", r"([\w.-]+)"), re.ASCII) for r in table]

    async def handle(self, peer: Peer, request: Request) -> Response:
        try:
            resource, name = self._find(request)
            if peer.role not in resource.roles:
                raise problems.Forbidden(f"the {peer.role} role may not use this resource")
            result = await resource.handler(Call(peer, request, name))
        except problems.Problem as problem:
            return Response.of_problem(problem)
        if isinstance(result, Message):
            return Response(200, codec.encode(result), codec.MEDIA_TYPE)
        return result or Response(204)

    def _find(self, request: Request) -> tuple[Resource, str]:
        path_exists = False
        for resource, pattern in zip(self.table, self._patterns, strict=True):
            if match := pattern.fullmatch(request.path):
                if resource.method == request.method:
                    return resource, match[1] if pattern.groups else ""
                path_exists = True
        if path_exists:
            raise problems.MethodNotAllowed("this resource does not take that method")
        raise problems.NotFound("no such resource")
