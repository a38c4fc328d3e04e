"""A list of conformance checks, and the loop that runs them and gives their results."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

from sdcp.conformance.rig import Failed, Rig, Skipped

Stage = TypeVar("Stage")
Level = Literal["MUST", "SHOULD"]


@dataclass(frozen=True, slots=True)
class Result:
    check: str
    section: str
    level: Level
    rule: str
    outcome: Literal["pass", "fail", "warn", "skip"]
    detail: str = ""


class Suite(Generic[Stage]):
    """Checks that each get a fresh set-up. What the spec states as plain fact counts as MUST."""

    def __init__(self, set_up: Callable[[Rig], AbstractAsyncContextManager[Stage]]) -> None:
        self._set_up = set_up
        self.checks: list[tuple[Callable[[Stage], Awaitable[None]], Result]] = []

    def check(
        self, section: str, rule: str, level: Level = "MUST"
    ) -> Callable[[Callable[[Stage], Awaitable[None]]], None]:
        def register(steps: Callable[[Stage], Awaitable[None]]) -> None:
            self.checks.append((steps, Result(steps.__name__, section, level, rule, "pass")))

        return register

    async def run(self, rig: Rig) -> AsyncIterator[Result]:
        for steps, result in self.checks:
            try:
                async with self._set_up(rig) as stage:
                    await steps(stage)
            except Skipped as reason:
                result = replace(result, outcome="skip", detail=str(reason))
            except Failed as reason:
                must = result.level == "MUST"
                result = replace(result, outcome="fail" if must else "warn", detail=str(reason))
            await rig.release_objects()
            yield result
