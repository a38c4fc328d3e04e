"""The requests that wait on a session: for output, for a prompt's logprobs, or for a turn to draft.

Each is a long poll, which is answered when there is news or after `timing.output_wait_s`.
"""

from sdcp.protocol.rules.session import SELF_DECODING
from sdcp.protocol.wire.messages import Action, Output
from sdcp.protocol.wire.problems import NotFound, Unavailable
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.verifier.commit import Committer
from sdcp.roles.verifier.prompt_scorer import PromptScorer
from sdcp.runtime.node import Signal, now


class Readers:
    def __init__(self, verifier: Instance, committer: Committer) -> None:
        self.read_at = now()
        """When a front end or an operator last asked for the session's output."""
        self.output_changed = Signal()
        self.phase_changed = Signal()
        self._verifier = verifier
        self._timing = verifier.node.timing
        self._session = committer.session
        self._committer = committer
        self._scorer: PromptScorer | None = None

    def have_gone(self) -> bool:
        """Return whether the front end that read the session seems to have left without a word."""
        allowed_s = self._timing.output_wait_s + 2 * self._timing.stall_s
        return now() - self.read_at > allowed_s and not self._session.opening.options.background

    async def output(self, start: int) -> Output:
        await self.output_changed.wait_for(
            lambda: not self._committer.running or len(self._session.output) >= max(start, 1),
            self._timing.output_wait_s,
        )
        self._committer.check_not_fenced()
        return self._session.output_from(start)

    async def wait_for_turn(self) -> None:
        """Hold a standby drafter's request while the session self-decodes."""
        await self.phase_changed.wait_for(
            lambda: self._committer.fenced or self._session.phase != SELF_DECODING,
            self._timing.output_wait_s,
        )

    async def prompt_logprobs(self, start: int) -> Output:
        output = await self.score_prompt().output(start)
        self._committer.check_not_fenced()
        return output

    def score_prompt(self) -> PromptScorer:
        """Return the scorer of the session's prompt, which the first call starts."""
        if self._session.contract.target != self._verifier.scheduler.info.model:
            raise Unavailable("this verifier has another model, and can only give the output")
        if not self._session.opening.options.prompt_logprobs:
            raise NotFound("the session did not ask for its prompt's logprobs")
        if self._scorer is None:
            self._scorer = PromptScorer(self._verifier, self._session)
            if self._committer.fenced or self._session.phase == Action.FAIL:
                self.stop_scoring()
        return self._scorer

    def stop_scoring(self) -> None:
        if self._scorer:
            self._scorer.stop()
