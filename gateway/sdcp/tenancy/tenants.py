"""The file of API keys, and what it says of each key's holder. docs/tenants.md has the format."""

import re
from dataclasses import dataclass
from typing import Any

_BEARER_TOKEN = re.compile(r"[A-Za-z0-9._~+/-]+=*")  # RFC 6750
_NAME = re.compile(r"[A-Za-z0-9._@-]{1,64}")
_NOT_UTF_8 = re.compile("[\0\udc80-\udcff]")
_LIMITS = ("requests_per_minute", "tokens_per_minute", "concurrent_requests")
_FIELDS = ("name", "models", *_LIMITS, "operator")


@dataclass(frozen=True, slots=True)
class Tenant:
    """The holder of all the API keys with one name. A limit of None means no limit."""

    name: str | None = None
    models: frozenset[str] | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrent_requests: int | None = None
    operator: bool | None = None

    @property
    def has_limits(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.concurrent_requests)

    @property
    def is_operator(self) -> bool:
        """Whether the key sees the whole cluster. By default, one with no name or limit does."""
        is_tenant = self.name is not None or self.models is not None or self.has_limits
        return not is_tenant if self.operator is None else self.operator

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


@dataclass(frozen=True, slots=True)
class KeyList:
    tenants: dict[str, Tenant]
    faults: dict[int, str]
    """The error of each bad line, keyed by line number. No error quotes what could be a key."""
    is_blank: bool
    """Whether the key file is blank. One with only a comment is not, and revokes every key."""


def parse_key_list(text: str) -> KeyList:
    """Parse a file of API keys. A bad line's key is refused, even if another line has it too."""
    tenants: dict[str, Tenant] = {}
    faults: dict[int, str] = {}
    refused: list[str] = []
    first_seen: dict[tuple[str, str], tuple[int, Tenant]] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        if not (words := re.sub(r"(^|\s)#.*", "", line).split()):
            continue
        try:
            key, tenant = _parse_line(*words)
            for what, value in (("key", key), ("name", tenant.name)):
                earlier, theirs = first_seen.setdefault((what, value or ""), (number, tenant))
                if value and theirs != tenant:
                    raise ValueError(f"it has line {earlier}'s {what}, but other fields")
            tenants[key] = tenant
        except ValueError as error:
            faults[number] = str(error)
            refused.append(words[0])
    for key in refused:
        tenants.pop(key, None)
    return KeyList(tenants, faults, not text.strip())


def _parse_line(key: str, *fields: str) -> tuple[str, Tenant]:
    if _NOT_UTF_8.search("".join([key, *fields])):
        raise ValueError("the file must be UTF-8")
    # A field that has lost its value and its key has the form of a key, which anyone could guess.
    if not _BEARER_TOKEN.fullmatch(key) or key in (f"{field}=" for field in _FIELDS):
        raise ValueError("expected first a key of letters, digits and -._~+/ with no quotes")
    values: dict[str, Any] = {}
    for place, (field, _, value) in enumerate((own.partition("=") for own in fields), start=2):
        if field not in _FIELDS:
            raise ValueError(
                f"word {place} must be FIELD=VALUE, with no spaces, for one of {', '.join(_FIELDS)}"
            )
        if field in values:
            raise ValueError(f"{field} is given twice")
        values[field] = _parse_value(field, value)
    return key, Tenant(**values)


def _parse_value(field: str, value: str) -> str | int | frozenset[str]:
    if field in _LIMITS:
        if not re.fullmatch(r"0*[1-9][0-9]{0,14}", value):
            raise ValueError(f"{field} must be a whole number above 0, in digits alone")
        return int(value)
    if field == "operator":
        if value not in ("true", "false"):
            raise ValueError("operator must be true or false")
        return value == "true"
    if field == "models":
        if not all(re.fullmatch(r"[^\"']+", model) for model in value.split(",")):
            raise ValueError("models must be names between commas, with no spaces or quotes")
        return frozenset(value.split(","))
    if not _NAME.fullmatch(value):
        raise ValueError("name must be at most 64 letters, digits and ._@- with no quotes")
    return value
