"""A list of conformance checks, the ways in which one can end, and the loop that runs them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

T = TypeVar("T")
Subject = TypeVar("Subject")
Stage = TypeVar("Stage")
Level = Literal["MUST", "SHOULD"]


class Failed(Exception):
    """The outcome of a conformance check whose rule the implementation broke."""


class Skipped(Exception):
    """The outcome of a conformance check whose rule could not be tested."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


def same(what: str, found: object, expected: object) -> None:
    found, expected = (v.hex() if isinstance(v, bytes) else v for v in (found, expected))
    require(found == expected, f"{what} is {found}, and should be {expected}")


def given(value: T | None, flag: str) -> T:
    if value is None:
        raise Skipped(f"needs {flag}")
    return value


@dataclass(frozen=True, slots=True)
class Result:
    check: str
    section: str
    level: Level
    rule: str
    outcome: Literal["pass", "fail", "warn", "skip"]
    detail: str = ""


class Suite(Generic[Subject, Stage]):
    """A list of conformance checks, each set up afresh. The spec's plain facts count as MUST."""

    def __init__(self, set_up: Callable[[Subject], AbstractAsyncContextManager[Stage]]) -> None:
        self._set_up = set_up
        self.checks: list[tuple[Callable[[Stage], Awaitable[None]], Result]] = []

    def check(
        self, section: str, rule: str, level: Level = "MUST"
    ) -> Callable[[Callable[[Stage], Awaitable[None]]], None]:
        def register(steps: Callable[[Stage], Awaitable[None]]) -> None:
            self.checks.append((steps, Result(steps.__name__, section, level, rule, "pass")))

        return register

    async def run(self, subject: Subject) -> AsyncIterator[Result]:
        for steps, result in self.checks:
            try:
                async with self._set_up(subject) as stage:
                    await steps(stage)
            except Skipped as reason:
                result = replace(result, outcome="skip", detail=str(reason))
            except Failed as reason:
                must = result.level == "MUST"
                result = replace(result, outcome="fail" if must else "warn", detail=str(reason))
            yield result
