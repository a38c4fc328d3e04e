"""The routes under /v1/completions, and the plain text that they reply with."""

from collections.abc import Sequence

from sdcp.frontend.answer.steps import Delta
from sdcp.frontend.dialects.completions.request import CompletionRequest
from sdcp.frontend.dialects.openai.choices import ChoicesDialect, ChoicesWriter, Form
from sdcp.frontend.http.sending import PerToken
from sdcp.frontend.request.body import Json
from sdcp.protocol.wire.messages import Logprobs


class CompletionWriter(ChoicesWriter):
    whole_object = chunk_object = "text_completion"

    def content(self, delta: Delta, form: Form) -> Json:
        return {"text": delta.text}

    def logprobs(self, places: Sequence[tuple[int, Logprobs]]) -> Json:
        rows = (self.entries(logprobs) for _, logprobs in places)
        pieces = (self.answer.vocabulary.bytes_of(logprobs.ids[0]) for _, logprobs in places)
        return {
            "tokens": PerToken(raw.decode(errors="backslashreplace") for raw in pieces),
            "token_logprobs": PerToken(next(iter(logprobs.values), None) for _, logprobs in places),
            "top_logprobs": PerToken(
                {entry["token"]: entry["logprob"] for entry in row[1:] + row[:1]} or None
                for row in rows
            ),
            "text_offset": PerToken(offset for offset, _ in places),
        }


class Completions(ChoicesDialect):
    path = "/v1/completions"
    id_prefix = "cmpl-"
    deleted_object = "text_completion.deleted"
    request, writer = CompletionRequest, CompletionWriter
