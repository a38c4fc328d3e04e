"""The logprobs of a session's prompt, for a request that asks to have its prompt echoed.

The prompt goes through the target as a series of drafts that are accepted whole, since a prefill
computes no logits and skips whatever the cache holds. The results depend on the prompt alone and
can run to megabytes, so they are not logged: after a failover, the next reader has them computed
again.
"""

import asyncio
from functools import partial

from sdcp.protocol.rules.session import Session
from sdcp.protocol.wire.messages import M_LIMIT, Logprobs, Output
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.model_gateway.session_kv import SessionKv
from sdcp.roles.verifier.target_sequence import failure_reason
from sdcp.runtime.node import Signal
from sdcp.runtime.ports import NoAnswer
from sdcp_models.interface.messages import ACCEPT_ALL, VerifyReply, VerifyRequest


class PromptScorer(SessionKv):
    def __init__(self, verifier: Instance, session: Session) -> None:
        first, options = session.opening.prompt[:1], session.opening.options
        super().__init__(verifier, session.id, session.contract, first, options=options)
        self._sequence.scores_prompt = True
        self._session = session
        self._scored = session.opening.prompt[1:]  # Nothing predicts the first token.
        self._logprobs: list[Logprobs] = []
        self._failure: str | None = None
        self._changed = Signal()
        self.task = verifier.node.spawn(self._score())

    def stop(self) -> None:
        """Stop scoring the prompt. Unless the session has failed, its readers then ask again, at
        this verifier or at a successor.
        """
        if self.task.cancel():
            self._fail(self._session.failure_reason)

    def _fail(self, reason: str | None) -> None:
        self._failure = reason
        self._changed.notify()

    async def output(self, start: int) -> Output:
        """Return the prompt's logprobs from `start` on, where 1 is the prompt's second token."""
        await self._changed.wait_for(
            lambda: self._failure or len(self._logprobs) >= min(start, len(self._scored)),
            self._instance.node.timing.output_wait_s,
        )
        return self._session.prompt_output(self._logprobs, start, self._failure)

    async def _score(self) -> None:
        most_likely = self._session.opening.options.logprobs or 0
        try:
            while chunk := self._scored[len(self._logprobs) :][:M_LIMIT]:
                request = partial(VerifyRequest, draft=chunk, rule=ACCEPT_ALL, logprobs=most_likely)
                try:
                    reply: VerifyReply = await self._run(request, len(chunk))
                except NoAnswer:
                    await asyncio.sleep(self._instance.node.timing.check_s / 4)
                    continue
                rows = reply.logprobs()[: len(chunk)]
                self._logprobs += [Logprobs(ids=ids, values=values) for ids, values in rows]
                self.extend(chunk)
                self._changed.notify()
        except Exception as error:
            # Nobody would retry the pass, so the readers would hang.
            self._fail(failure_reason(error))
            raise
        finally:
            await self.release()
