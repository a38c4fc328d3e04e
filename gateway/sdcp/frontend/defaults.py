"""A model's own values for the fields that a request leaves out, from `generation_config.json`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.requests import Decoding, Positive

_Request = TypeVar("_Request", bound=Decoding)

_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "max_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
"""The keys that vLLM reads. Like vLLM, we do not follow `do_sample`."""


class _Stored(Decoding):
    max_new_tokens: Positive | None = None


@dataclass(frozen=True, slots=True)
class Defaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)
    token_limit: int | None = None

    @classmethod
    def of(cls, generation_config: Mapping[str, Any]) -> Self:
        """Raises ValueError for a value that a request could not have."""
        given = {name: generation_config.get(name) for name in _NAMES}
        try:
            stored = _Stored.parse(json.dumps(given).encode())
        except ApiError as error:
            raise ValueError(str(error)) from error
        sampling = stored.model_dump(exclude_unset=True, exclude={"max_new_tokens"})
        return cls(sampling, stored.max_new_tokens)

    def fill(self, request: _Request) -> _Request:
        given = request.model_fields_set
        if "repeat_penalty" in given:
            given = given | {"repetition_penalty"}
        missing = {name: value for name, value in self.sampling.items() if name not in given}
        return request.model_copy(update=missing)
