"""The part of a response's request that is stored, in the attachment of its session.

It holds the whole conversation before the response. So a later request needs only the response that
it names, and the earlier ones may have expired.
"""

import json
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from sdcp.frontend.dialects.responses.request import Item
from sdcp.frontend.errors import ApiError
from sdcp.frontend.request.body import Json
from sdcp.protocol.extensions.resources import MAX_ATTACHMENT_BYTES


class StoredRequest(BaseModel):
    v: Literal[1] = 1
    settings: Json
    input: list[Item]


def encode(settings: Json, items: Sequence[Item]) -> bytes:
    stored = StoredRequest.model_construct(settings=settings, input=list(items))
    if len(data := stored.model_dump_json().encode()) > MAX_ATTACHMENT_BYTES:
        message = (
            f"The conversation takes {len(data)} bytes, and at most {MAX_ATTACHMENT_BYTES} can be "
            "stored. Set store to false, and send all of it as input."
        )
        raise ApiError(400, message, "store")
    return data


def decode(attachment: bytes, output: Sequence[Json] = ()) -> StoredRequest:
    """Decode a stored request, and append the response's `output` items to its `input`."""
    members = json.loads(attachment)
    return StoredRequest.model_validate(members | {"input": [*members["input"], *output]})
