"""The opening of a session at a verifier, whether it is new, resumed or taken over.

The verifier checks that it can serve the session and has room, and then claims the commit log.
Opening is idempotent: a session that is open in the same epoch is returned as it is.
"""

from sdcp.protocol.rules import features
from sdcp.protocol.rules.session import check_prompt
from sdcp.protocol.stored.records import Fence, Opening
from sdcp.protocol.wire.messages import SessionOpen
from sdcp.protocol.wire.problems import BadContract, Conflict, Overloaded, StaleEpoch, Unavailable
from sdcp.roles.commit_log import CommitLogs, History, LogWriter
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.verifier.held_sessions import HeldSessions
from sdcp.roles.verifier.live_session import LiveSession

# A verifier may go this many times over its limit for sessions that a failed one had accepted.
_FAILOVER_HEADROOM = 2
_OTHER_OPENING = "the session exists with another contract or prompt"


class Opener:
    def __init__(self, verifier: Instance, logs: CommitLogs, held: HeldSessions) -> None:
        self._verifier = verifier
        self._logs = logs
        self._held = held
        self._claiming = 0  # Sessions whose logs are being claimed count towards the limit.

    async def open(self, message: SessionOpen) -> LiveSession:
        if message.commit_log != self._logs.reference(message.session):
            raise BadContract(f"commit_log must have the form {self._logs.template}")
        prompt = await self._verifier.objects.tokens(message.prompt)
        opening = Opening(contract=message.contract, prompt=prompt, options=message.options)
        try:
            self._check_can_serve(opening)
        except BadContract:
            # An ended session is opened only to be read, which needs no model and takes no room.
            if not await self._logs.has_ended(message.session):
                raise
        if live := self._already_open(message, opening):
            return live
        if self._verifier.draining:
            raise Unavailable("this verifier is shutting down")
        if self._is_full(message.epoch) and not await self._logs.has_ended(message.session):
            raise Overloaded("this verifier is full")
        self._claiming += 1
        try:
            history = await self._claim_log(message, opening)
        finally:
            self._claiming -= 1
        if live := self._already_open(message, opening):
            return live
        writer = LogWriter(self._logs, message.session, history)
        cached = bool(message.prompt_kv or (message.resume and message.resume.target_kv))
        return self._held.add(message.session, history, writer, cached)

    def _check_can_serve(self, opening: Opening) -> None:
        contract, prompt, info = opening.contract, opening.prompt, self._verifier.scheduler.info
        if contract.target != info.model:
            raise BadContract("the target digest is not this verifier's model")
        if contract.tokenizer != info.tokenizer:
            raise BadContract("the tokenizer digest is not this verifier's tokenizer")
        check_prompt(contract, prompt, info.vocab)
        if missing := features.missing_for(opening, self._verifier.features()):
            raise BadContract(f"this verifier lacks support for {' and '.join(missing)}")
        if len(prompt) + contract.max_new > info.context:
            raise BadContract(
                f"{len(prompt)} prompt tokens and {contract.max_new} new ones "
                f"pass the context of {info.context}"
            )

    def _already_open(self, message: SessionOpen, opening: Opening) -> LiveSession | None:
        live = self._held.all.get(message.session)
        if live is None or live.committer.fenced or live.session.epoch < message.epoch:
            return None
        if live.session.epoch > message.epoch:
            raise StaleEpoch(f"the session is in epoch {live.session.epoch}")
        if live.session.opening != opening:
            raise Conflict(_OTHER_OPENING)
        return live

    def _is_full(self, epoch: int) -> bool:
        capacity = self._verifier.node.limits.sessions * (1 if epoch == 1 else _FAILOVER_HEADROOM)
        return self._verifier.sessions() + self._claiming >= capacity

    async def _claim_log(self, message: SessionOpen, opening: Opening) -> History:
        """Claim the commit log for this verifier. The log overrides the message's `resume`."""
        logs, session = self._logs, message.session
        history, own = await logs.read(session), self._verifier.status().identity
        identity = (history and history.fence.identity) or own
        # An ended session is only read, but its prompt's logprobs would be computed again.
        if own not in (None, identity) and (
            opening.options.prompt_logprobs or not await logs.has_ended(session)
        ):
            raise Unavailable("the session began under another configuration or arithmetic")
        mine = Fence(epoch=message.epoch, owner=self._verifier.node.uri, identity=identity)
        if history is None and message.epoch == 1:
            await logs.store.transact([logs.absent(session)], logs.creation(session, mine, opening))
            history = await logs.read(session)
        if history and history.opening != opening:
            raise Conflict(_OTHER_OPENING)
        if history and history.fence.epoch + 1 == message.epoch:
            # A router that knows only the spec does not write to our store, so we write the fence.
            guard = logs.held_by(session, history.fence)
            await logs.store.transact([guard], [logs.fencing(session, mine)])
            history = await logs.read(session)
        if not history or history.fence.epoch != mine.epoch or history.fence.owner != mine.owner:
            raise StaleEpoch(f"the commit log does not give epoch {message.epoch} to this verifier")
        return history
