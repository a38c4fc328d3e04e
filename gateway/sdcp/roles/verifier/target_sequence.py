"""One session's sequence in the target model, and the passes that score its drafts."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import cast

from sdcp.protocol.rules.draws import round_draws
from sdcp.protocol.rules.session import Score
from sdcp.protocol.wire.messages import Branch, Logprobs, Rule, Sampling
from sdcp.protocol.wire.problems import Problem, SessionClosed
from sdcp.protocol.wire.q_rows import QRows
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.model_gateway.session_kv import SessionKv, sampling_params
from sdcp.roles.scheduling.failures import ModelRefused
from sdcp.roles.verifier.commit import Committer
from sdcp_models.interface.features import DRAFT_TREES
from sdcp_models.interface.messages import AcceptanceRule, SparseRows, VerifyReply, VerifyRequest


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
        """Run a round's pass. An error that no retry would mend also fails the session."""
        q_bytes = q.ids.nbytes + q.probs.nbytes if q else 0
        # Branches change no token, so an engine that takes none scores the draft without them.
        takes_branches = DRAFT_TREES in self._scheduler.info.features
        pairs = [(b.place, b.token) for b in branches if b.place < len(draft) and takes_branches]
        try:
            request = partial(self._request(round_, sampling, draft, q), branches=pairs)
            reply: VerifyReply = await self._run(request, len(draft) + len(pairs), q_bytes)
            places = [Logprobs(ids=ids, values=values) for ids, values in reply.logprobs()]
            branch_token = None if reply.branch is None else pairs[reply.branch][1]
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
        cached = self._sequence.num_cached if round_ == 1 else None
        return Score(reply.accepted, reply.token, places or None, cached or None, branch_token)

    def _request(
        self, round_: int, sampling: Sampling, draft: Sequence[int], q: QRows | None
    ) -> partial[VerifyRequest]:
        """Build a round's verify request, drawing its random values once so retries agree."""
        session, rule = self._session, self._session.contract.rule
        request = partial(
            VerifyRequest,
            draft=list(draft),
            rule=cast(AcceptanceRule, int(rule)),
            sampling=None if rule == Rule.GREEDY else sampling_params(sampling),
            logprobs=session.opening.options.logprobs,
        )
        if rule == Rule.SAMPLING:
            unseeded = self._instance.node.rng.random
            draws = round_draws(sampling.seed, session.id, round_, len(draft), unseeded)
            rows = q and SparseRows(q.lengths, q.ids, q.probs)
            return partial(request, accept_draws=draws.acceptance, token_draws=draws.token, q=rows)
        if rule == Rule.SHARED_NOISE:
            return partial(request, noise_keys=self._noise_keys(len(draft) + 1))
        return request
