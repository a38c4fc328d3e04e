"""One session's sequence in the target model, and the passes that score its drafts."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from sdcp.protocol.rules.draws import Draws, round_draws
from sdcp.protocol.rules.session import Score
from sdcp.protocol.wire.messages import Branch, Logprobs, Rule, Sampling
from sdcp.protocol.wire.problems import Problem, SessionClosed
from sdcp.protocol.wire.q_rows import QRows
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.model_gateway.session_kv import SessionKv, sampling_params
from sdcp.roles.scheduling.failures import ModelRefused
from sdcp.roles.verifier.commit import Committer
from sdcp_models.interface.features import DECODE, DRAFT_TREES
from sdcp_models.interface.messages import (
    DecodeReply,
    DecodeRequest,
    SparseRows,
    VerifyReply,
    VerifyRequest,
)


class Burst(NamedTuple):
    """The limits of one decode request."""

    rounds: int
    m: int
    max_tokens: int


def failure_reason(error: Exception) -> str:
    """Return what a client is told about a pass that the model refused or that hit a bug."""
    if isinstance(error, ModelRefused):
        return str(error) if error.code else f"the target model failed: {error}"
    return "the verifier failed, and its log says why"


class TargetSequence(SessionKv):
    def __init__(self, verifier: Instance, committer: Committer, known_cached: bool) -> None:
        session = self._session = committer.session
        prompt, options = session.opening.prompt, session.opening.options
        super().__init__(
            verifier, session.id, session.contract, prompt, options.processors, options=options
        )
        self.extend(session.output)
        self._sequence.known_cached = known_cached
        self._committer = committer
        self.lock = asyncio.Lock()
        """The lock that gives the sequence to one prefill, round or self-decoding period."""

    async def score(
        self,
        round_: int,
        sampling: Sampling,
        draft: Sequence[int] = (),
        q: QRows | None = None,
        branches: Sequence[Branch] = (),
    ) -> Score:
        q_bytes = q.ids.nbytes + q.probs.nbytes if q else 0
        # Branches change no token, so an engine that takes none scores the draft without them.
        takes_branches = DRAFT_TREES in self._scheduler.info.features
        pairs = [(b.place, b.token) for b in branches if b.place < len(draft) and takes_branches]
        async with self._failing_the_session():
            request = partial(self._request(round_, sampling, draft, q), branches=pairs)
            reply: VerifyReply = await self._run(request, len(draft) + len(pairs), q_bytes)
            places = _logprobs(reply)
            branch_token = None if reply.branch is None else pairs[reply.branch][1]
        return Score(
            reply.accepted, reply.token, places or None, self._cached(round_), branch_token
        )

    async def decode(self, round_: int, sampling: Sampling, most: Burst) -> list[Score]:
        """Run rounds with no drafter, from `round_` on: one, or as many as the engine gets to."""
        if DECODE not in self._scheduler.info.features:
            return [await self.score(round_, sampling)]
        async with self._failing_the_session():
            reply: DecodeReply = await self._run(
                self._decode_request(round_, sampling, most), most.m
            )
            tokens, places, scores = iter(reply.tokens), iter(_logprobs(reply)), []
            for number, (m, count) in enumerate(
                zip(reply.drafted, reply.emitted, strict=True), round_
            ):
                *accepted, token = islice(tokens, count)
                own = list(islice(places, count)) or None
                scores.append(Score(count - 1, token, own, self._cached(number), None, accepted, m))
        return scores

    def _cached(self, round_: int) -> int | None:
        return (self._sequence.num_cached or None) if round_ == 1 else None

    @asynccontextmanager
    async def _failing_the_session(self) -> AsyncIterator[None]:
        """Fail the session at an error that no retry would mend."""
        try:
            yield
        except ModelRefused as refusal:
            await self._committer.fail(failure_reason(refusal), refusal.code)
            raise SessionClosed(str(refusal)) from refusal
        except SessionClosed:
            self._committer.check_not_fenced()
            raise
        except Exception as error:
            # Anything else is a bug. Nobody would retry the pass, so the session would hang.
            if not isinstance(error, Problem):
                await self._committer.fail(failure_reason(error))
            raise

    def _request(
        self, round_: int, sampling: Sampling, draft: Sequence[int], q: QRows | None
    ) -> partial[VerifyRequest]:
        """Build a round's verify request, drawing its random values once so retries agree."""
        rule = self._contract.rule
        request = partial(VerifyRequest, draft=list(draft), **self._settings(sampling))
        if rule == Rule.SAMPLING:
            draws = self._draws(round_, sampling, len(draft))
            rows = q and SparseRows(q.lengths, q.ids, q.probs)
            return partial(request, accept_draws=draws.acceptance, token_draws=draws.token, q=rows)
        if rule == Rule.SHARED_NOISE:
            return partial(request, noise_keys=self._noise_keys(len(draft) + 1))
        return request

    def _decode_request(
        self, first: int, sampling: Sampling, most: Burst
    ) -> partial[DecodeRequest]:
        rule, stop = self._contract.rule, [token for token in self._contract.stop if token < 2**32]
        request = partial(DecodeRequest, **most._asdict(), stop=stop, **self._settings(sampling))
        if rule == Rule.SAMPLING:
            draws = [self._draws(first + n, sampling, most.m) for n in range(most.rounds)]
            accept_draws = [draw for own in draws for draw in own.acceptance]
            token_draws = [draw for own in draws for draw in own.token]
            return partial(request, accept_draws=accept_draws, token_draws=token_draws)
        if rule == Rule.SHARED_NOISE:
            return partial(request, noise_keys=self._noise_keys(most.max_tokens))
        return request

    def _settings(self, sampling: Sampling) -> dict[str, Any]:
        rule = self._contract.rule
        params = None if rule == Rule.GREEDY else sampling_params(sampling)
        return {
            "rule": int(rule),
            "sampling": params,
            "logprobs": self._session.opening.options.logprobs,
        }

    def _draws(self, round_: int, sampling: Sampling, m: int) -> Draws:
        return round_draws(
            sampling.seed, self._session.id, round_, m, self._instance.node.rng.random
        )


def _logprobs(reply: VerifyReply | DecodeReply) -> list[Logprobs]:
    return [Logprobs(ids=ids, values=values) for ids, values in reply.logprobs()]
