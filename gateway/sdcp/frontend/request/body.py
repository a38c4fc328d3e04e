"""The base of every JSON object in a request, and the error that names its faults."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from sdcp.frontend.errors import ApiError, excerpt
from sdcp.frontend.request.json_body import parse_object

Json = dict[str, Any]
Positive = Annotated[int, Field(ge=1)]

_MAX_NAMED_FAULTS = 16


class Body(BaseModel):
    """A JSON object in a request. A field that we do not implement is refused, never ignored."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    ignored: ClassVar[Collection[str]] = ()
    """Fields that cannot change the answer, whatever their value."""
    no_op_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Fields that we do not implement, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, data: Any) -> Any:
        # This validator runs for each message, so a long validation releases the GIL regularly.
        if not isinstance(data, dict):
            return data
        return {
            name: whole_as_int(value)
            for name, value in data.items()
            if not (value is None or name in cls.ignored or value in cls.no_op_values.get(name, ()))
        }

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(parse_object(body))
        except ValidationError as error:
            raise _refusal(error.errors(include_input=False, include_url=False)) from error
        except ValueError as error:
            raise ApiError(400, f"{error}.") from error


def whole_as_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def at_most(limit: int) -> BeforeValidator:
    """Return a validator that refuses a long list before any of its items is validated."""

    def count(items: Any) -> Any:
        if isinstance(items, list) and len(items) > limit:
            raise ValueError(f"there are {len(items)}, and the limit is {limit}")
        return items

    return BeforeValidator(count)


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [p.get("text", p.get("refusal")) if isinstance(p, dict) else p for p in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only text parts are supported")
    return "\n".join(map(str, texts))


Text = Annotated[str, BeforeValidator(_join_parts)]
"""Text that a client may send as a string or as a list of strings and text parts."""


def _refusal(faults: list[ErrorDetails]) -> ApiError:
    sentences = list(map(_sentence, faults[:_MAX_NAMED_FAULTS]))
    if unnamed := faults[_MAX_NAMED_FAULTS:]:
        sentences.append(f"There are {len(unnamed)} more faults.")
    code = "unsupported_parameter" if faults[0]["type"] == "extra_forbidden" else None
    return ApiError(400, " ".join(sentences), _place(faults[0]) or None, code)


def _sentence(fault: ErrorDetails) -> str:
    if fault["type"] == "extra_forbidden":
        return f"{_place(fault)} is not supported."
    reason = excerpt(fault["msg"].removeprefix("Value error, "), 160)
    return f"{_place(fault)}: {reason}."


def _place(fault: ErrorDetails) -> str:
    return excerpt(".".join(map(str, fault["loc"])))
