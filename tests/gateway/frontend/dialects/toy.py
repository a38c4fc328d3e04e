"""A dialect with its own body, errors, framing and ids, which the source has never heard of."""

import json
from typing import ClassVar

from sdcp.frontend.answer.answer import Usage
from sdcp.frontend.answer.position import Position
from sdcp.frontend.dialects.dialect import Dialect, Writer
from sdcp.frontend.http.sending import RECORD
from sdcp.frontend.request.body import Body
from sdcp.frontend.request.conversation import Conversation, Turn
from sdcp.frontend.request.generation import GenerationRequest
from sdcp.frontend.request.sampling import SamplingParams


class ToyRequest(Body):
    ask: str
    until: str | None = None
    shout: bool = False

    def translate(self):
        return GenerationRequest(
            prompt=Conversation([Turn("user", self.ask)]),
            sampling=SamplingParams(stop=self.until),
            stream=self.ask.endswith("?"),
            notes={"shout": self.shout},
        )


class ToyWriter(Writer):
    def text_of(self, delta):
        return delta.text.upper() if self.answer.metadata.notes["shout"] else delta.text

    async def whole(self, follow):
        (delta,) = await self.answer.so_far(follow)
        cost = Usage(self.answer).output
        return {"said": self.text_of(delta), "until": delta.stop_string, "cost": cost}

    async def events(self, after):
        position = after or Position.start_of(self.answer)
        async for delta in self.answer.deltas(position.steps):
            position.steps[0] = delta.end
            data = json.dumps(self.text_of(delta))
            yield f"event: toy\nid: {position}\ndata: {data}\n\n".encode()


class Toy(Dialect):
    path = "/toy"
    id_prefix = "toy_"
    field_names: ClassVar = {"messages": "ask"}
    key_header = "X-Toy-Key"

    async def plan(self, record, body):
        def translate(body):
            return ToyRequest.parse(body).translate()

        return await self.service.plan(record, self.id_prefix, translate, body), ToyWriter

    async def find(self, http, answer_id, body=None):
        return ToyWriter(await self.service.find(answer_id, self.id_prefix, http[RECORD].caller))

    def error_body(self, error):
        return {"oops": error.status, "field": error.param}
