"""Execution: one batch is sent to the model, and its replies end the steps that they answer.

When a batch fails, `health` checks the model. If the model is sound, the batch's sequences are
tried again, and `failures` narrows down the one at fault. If not, their steps fail with NoAnswer,
the instance withdraws its status, and routers move its sessions.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from sdcp.roles.scheduling.batch import Batch, Scheduled
from sdcp.roles.scheduling.failures import Failures, ModelRefused
from sdcp.roles.scheduling.health import ModelHealth, expect
from sdcp.roles.scheduling.pass_times import PassTimes
from sdcp.roles.scheduling.prefill_share import PrefillShare
from sdcp.roles.scheduling.transfers import PrefixCache
from sdcp.runtime import metrics
from sdcp.runtime.node import now
from sdcp.runtime.ports import NoAnswer
from sdcp_models.interface.messages import (
    DecodeReply,
    DecodeRequest,
    Done,
    DraftReply,
    DraftRequest,
    ExtendRequest,
    Miss,
    PassRequest,
    Refusal,
    ReleaseRequest,
    Reply,
    Request,
    Unprepared,
    VerifyReply,
    VerifyRequest,
)

log = logging.getLogger(__name__)

_Result = Done | VerifyReply | DecodeReply | DraftReply
_REPLY_TO: dict[type, type[_Result]] = {
    ExtendRequest: Done,
    VerifyRequest: VerifyReply,
    DecodeRequest: DecodeReply,
    DraftRequest: DraftReply,
}


@dataclass
class Executor:
    health: ModelHealth
    times: PassTimes
    prefill_share: PrefillShare
    failures: Failures
    cache: PrefixCache
    last_ended_at: float = 0

    async def run(self, batch: Batch, runs_alone: bool) -> None:
        """Send a batch and apply its replies. Only a batch that waits behind no other is timed."""
        requests: list[Request] = [ReleaseRequest(sequence.name) for sequence in batch.releases]
        requests += [member.request for member in batch.members]
        decodes = [request for request in requests if isinstance(request, DecodeRequest)]
        most_passes, started = max((request.rounds for request in decodes), default=1), now()
        try:
            expected_s = most_passes * self.times.expected_s(batch.tokens)
            replies = await self.health.run(requests, expected_s)
            ended = now()
            if batch.prefill_tokens:
                seconds = ended - max(started, self.last_ended_at)
                self.prefill_share.charge(seconds * batch.prefill_tokens / batch.tokens)
            pairs = zip(batch.members, replies[len(batch.releases) :], strict=True)
            batch.answered = [m.sequence for m, reply in pairs if self._apply(m, reply, ended)]
            if runs_alone:
                self._record_time(batch, decodes, replies, now() - started)
        except Exception as error:
            await self._handle_failure(batch, error)
        self.last_ended_at = now()

    def _apply(self, member: Scheduled, reply: Reply, ended: float) -> bool:
        """Apply one reply to its sequence. Return whether that gave the session its result."""
        sequence, step, request = member
        sequence.last_used_at = ended
        if sequence.released:
            return False
        if isinstance(reply, Miss):
            step.misses += 1
            sequence.lose_kv()
        elif isinstance(reply, Refusal):
            sequence.end_step(ModelRefused(reply.error, reply.code))
        elif isinstance(reply, Unprepared):
            sequence.end_step(reply)
        else:
            result = expect(_REPLY_TO[type(request)], reply)
            self.failures.record_success(sequence.session, member.end)
            sequence.num_cached += result.reused
            sequence.mark_computed(member.end)
            self.cache.on_computed(sequence, request.keep, result.reused, member.end)
            # The session may have given up this step, and added tokens, while the batch ran.
            if not (isinstance(result, Done) or step.reply.done()):
                if member.end == len(sequence.tokens):
                    sequence.draft_in_kv = _draft_in_kv(request, result)
                sequence.end_step(result)
                return True
        return False

    def _record_time(
        self, batch: Batch, decodes: list[DecodeRequest], replies: Sequence[Reply], seconds: float
    ) -> None:
        """Record the batch's pass or, if it decoded many rounds, their average without the head."""
        results = [reply for reply in replies if isinstance(reply, _Result)]
        if len(results) < len(replies):
            return
        decoded = [result for result in results if isinstance(result, DecodeReply)]
        rows = batch.tokens - sum(result.reused for result in results)
        rows += sum(sum(own.drafted) + len(own.drafted) for own in decoded)
        rows -= sum(request.m + 1 for request in decodes)  # The batch had planned for these.
        passes = max((len(own.drafted) for own in decoded), default=1)
        head_s = self.health.info.head_s * max((request.m for request in decodes), default=0)
        if (rows := rows // passes) > 0 and seconds / passes >= head_s:
            self.times.record(rows, seconds / passes - head_s)
            metrics.pass_rows.observe(rows)

    async def _handle_failure(self, batch: Batch, error: Exception) -> None:
        if isinstance(error, NoAnswer):
            log.warning("a batch of %d sessions failed: %s", len(batch.members), error)
        else:
            log.error("a batch's replies could not be applied", exc_info=error)
        model_is_sound = await self.health.check(after_failed_pass=True)
        for member in batch.members:
            session = member.sequence.session
            self.failures.record_failure(session, member.end, len(batch.members))
            if refusal := self.failures.refusal(session):
                member.sequence.end_step(refusal)
            elif not model_is_sound:
                member.sequence.end_step(NoAnswer(str(error)))


def _draft_in_kv(request: PassRequest, reply: VerifyReply | DecodeReply | DraftReply) -> list[int]:
    """Return the new tokens that have KV. A model never runs the last token that it generates."""
    if not isinstance(reply, VerifyReply):
        return reply.tokens[:-1]
    return reply.accepted_of(request) if isinstance(request, VerifyRequest) else []
