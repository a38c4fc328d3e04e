"""A drafter with no model: it guesses that the text goes on as it did the last time.

docs/conformance.md shows how to add it to a running cluster.
"""

import argparse
import asyncio
from contextlib import suppress

from sdcp.client import Action, Assignment, BadContract, Client, Problem, Proposal, Status

GREEDY = 1
TTL_MS = 3000


def guess(text: list[int], most: int) -> list[int]:
    """Return what followed the longest earlier match of the text's last few tokens."""
    for length in (3, 2, 1):
        for start in reversed(range(len(text) - length)):
            if text[start : start + length] == text[-length:]:
                return text[start + length :][:most]
    return text[-1:]  # a proposal needs a token, and a wrong one costs only time


class Drafter:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.jobs: dict[bytes, asyncio.Task[None]] = {}

    def status(self) -> Status:
        self.jobs = {session: job for session, job in self.jobs.items() if not job.done()}
        load = min(100, len(self.jobs))
        return Status(instance=self.client.uri, role=1, load=load, queue=0, ttl_ms=TTL_MS)

    async def accept(self, assignment: Assignment) -> None:
        # Rule 2 would need our distributions, and a reference would need the cache.
        if assignment.contract.rule != GREEDY or not isinstance(assignment.prompt, list):
            raise BadContract("this drafter takes greedy sessions, with the prompt by value")
        if earlier := self.jobs.get(assignment.session):
            earlier.cancel()
        self.jobs[assignment.session] = asyncio.create_task(self.run(assignment, assignment.prompt))

    async def run(self, assignment: Assignment, prompt: list[int]) -> None:
        try:
            await self.draft(assignment, prompt)
        except Problem as problem:  # the router notices, and finds the session another drafter
            print(f"session {assignment.session.hex()}: {problem}", flush=True)

    async def draft(self, assignment: Assignment, prompt: list[int]) -> None:
        session, verifier = assignment.session, assignment.verifier
        output: list[int] = []
        while len(output) < assignment.committed:
            output += (await self.client.output(verifier, session, len(output) + 1)).tokens
        del output[assignment.committed :]
        last_round, digest, most = assignment.round, assignment.digest, assignment.m_init
        while True:
            proposal = Proposal(
                session=session,
                epoch=assignment.epoch,
                round=last_round + 1,
                drafter=self.client.uri,
                base=len(output),
                base_digest=digest,
                tokens=guess(prompt + output, min(most, 4)),
                status=self.status(),
            )
            try:
                verdict = await self.client.propose(verifier, proposal)
            except Problem as problem:
                if not problem.transient:
                    raise
                await asyncio.sleep(0.5)
                continue  # rounds are idempotent
            print(f"round {verdict.round}: {verdict.accepted} accepted", flush=True)
            if verdict.action not in (Action.CONTINUE, Action.REDUCE):
                return
            output += verdict.emitted
            last_round, digest, most = verdict.round, verdict.digest, verdict.m_cap


async def main(options: argparse.Namespace) -> None:
    drafter = Drafter(client := Client(options.ca, options.cert, options.key))
    async with client.receiving_assignments(drafter.accept):
        while True:
            for router in options.router:
                try:
                    await client.report(router, drafter.status())
                except Problem as problem:
                    print(problem, flush=True)
            await asyncio.sleep(TTL_MS / 3000)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--ca", "--cert", "--key"):
        parser.add_argument(name, required=True, metavar="PEM")
    parser.add_argument("--router", required=True, action="append", metavar="URL")
    with suppress(KeyboardInterrupt):
        asyncio.run(main(parser.parse_args()))
