"""The file of API keys, and what it says of each key's holder. docs/tenants.md has the format."""

import re
from dataclasses import dataclass
from typing import Any

_BEARER_TOKEN = re.compile(r"[A-Za-z0-9._~+/-]+=*")  # RFC 6750
_NAME = re.compile(r"[A-Za-z0-9._@-]{1,64}")
_LIMITS = ("requests_per_minute", "tokens_per_minute", "concurrent_requests")
_FIELDS = ("name", "models", *_LIMITS)


@dataclass(frozen=True, slots=True)
class Tenant:
    """None stands for no limit. Keys with the same name are one tenant, and share its limits."""

    name: str | None = None
    models: frozenset[str] | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrent_requests: int | None = None

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


def parse_keys(text: str) -> dict[str, Tenant]:
    """Raises ValueError with the number of a wrong line, and with nothing that could be a key."""
    tenants: dict[str, Tenant] = {}
    first_seen: dict[tuple[str, str], tuple[int, Tenant]] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        if not (words := re.sub(r"(^|\s)#.*", "", line).split()):
            continue
        try:
            key, tenant = _parse_line(*words)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        for what, value in (("key", key), ("name", tenant.name)):
            earlier, theirs = first_seen.setdefault((what, value or ""), (number, tenant))
            if value and theirs != tenant:
                raise ValueError(f"line {number}: it has line {earlier}'s {what}, but other fields")
        tenants[key] = tenant
    return tenants


def _parse_line(key: str, *fields: str) -> tuple[str, Tenant]:
    if not _BEARER_TOKEN.fullmatch(key):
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
    if field == "models":
        if not all(re.fullmatch(r"[^\"']+", model) for model in value.split(",")):
            raise ValueError("models must be names between commas, with no spaces or quotes")
        return frozenset(value.split(","))
    if not _NAME.fullmatch(value):
        raise ValueError("name must be at most 64 letters, digits and ._@- with no quotes")
    return value
