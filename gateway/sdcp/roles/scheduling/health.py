"""The health of a model, as shown by its calls, all of which go through this module.

An instance whose model is unhealthy withdraws its status, and routers then move all its sessions.
That is costly, so one failed request decides nothing: it is followed by a check, and only a failed
check makes the model unhealthy. A model that hangs fails no request until `model_timeout_s`, so
one that stays silent for far longer than its work should take is unhealthy too, until it answers.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from sdcp.protocol.wire.problems import Unavailable
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import Model, NoAnswer
from sdcp_models.interface.messages import (
    GREEDY,
    InfoReply,
    InfoRequest,
    PassRequest,
    Refusal,
    ReleaseAllRequest,
    ReleaseRequest,
    Reply,
    Request,
    VerifyRequest,
)

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Reply)

NOT_ANSWERING = "the model is not answering"
_STALLS_ALLOWED = 2
_SLOWDOWN_ALLOWED = 10


def expect(kind: type[R], reply: Reply) -> R:
    if not isinstance(reply, kind):
        raise NoAnswer(f"the model gave a {type(reply).__name__} in place of a {kind.__name__}")
    return reply


class ModelHealth:
    def __init__(self, node: Node, model: Model) -> None:
        self.latest: InfoReply | None = None
        """The model's last reply to `info`. A gateway serves only the model that it saw first."""
        self.trial: Callable[..., PassRequest] = partial(VerifyRequest, draft=[], rule=GREEDY)
        """The builder of the request that health-checks the model, of a kind that it serves."""
        self._node = node
        self._model = model
        self._name_prefix = f"{node.uri} "
        self.healthy = False
        self._needs_trial = False
        self._expected_s: list[float] = []  # Each call under way has one expected time.
        self._silent_since = 0.0

    @property
    def info(self) -> InfoReply:
        if self.latest is None:
            raise Unavailable("the model has not loaded yet")
        return self.latest

    def require(self) -> None:
        """Raise NoAnswer unless the model is healthy."""
        if not self.healthy:
            raise NoAnswer(NOT_ANSWERING)

    def new_name(self) -> str:
        """Return a unique name for a session at the model. It starts with this gateway's URI."""
        return self._name_prefix + self._node.rng.randbytes(12).hex()

    async def run(self, requests: Sequence[Request], expected_s: float = 0) -> list[Reply]:
        """Call the model. Every failure is raised as NoAnswer, so no caller is left waiting."""
        if not self._expected_s:
            self._silent_since = now()
        self._expected_s.append(expected_s)
        try:
            replies = await self._model.run(requests)
        except Exception as error:
            raise NoAnswer(str(error) or repr(error)) from error
        finally:
            # An engine runs one call at a time, so no probe returns while a pass hangs.
            self._expected_s.remove(expected_s)
            self._silent_since = now()
        if len(replies) != len(requests):
            raise NoAnswer(f"the model gave {len(replies)} replies to {len(requests)} requests")
        return replies

    async def probe(self) -> None:
        """Ask the model for `info`, since Triton can report healthy after its Python has died."""
        try:
            await self._examine()
        except NoAnswer:
            await self.check()

    async def check(self, after_failed_pass: bool = False) -> bool:
        """Examine the model after a failed call, and return whether the model itself is sound."""
        self._needs_trial |= after_failed_pass
        if self.healthy:
            try:
                await self._examine()
            except NoAnswer as error:
                if self.healthy:
                    log.warning("the model stopped answering: %s", error)
                self.healthy = False
        return self.healthy

    async def notice_hang(self) -> None:
        allowed_s = _STALLS_ALLOWED * self._node.timing.stall_s
        allowed_s += _SLOWDOWN_ALLOWED * sum(self._expected_s)
        silent_s = now() - self._silent_since
        if self.healthy and self._expected_s and silent_s > allowed_s:
            log.warning("the model has not answered for %.0f s", silent_s)
            self.healthy = False

    async def _examine(self) -> None:
        requests: list[Request] = [InfoRequest()]
        if self.latest is None:
            # If this gateway was killed, its sessions still hold their pages.
            requests.insert(0, ReleaseAllRequest(self._name_prefix))
        info = expect(InfoReply, (await self.run(requests))[-1])
        # Two replies are equal unless they differ in something that sessions or pages depend on.
        if self.latest not in (None, info):
            log.error("Triton now serves another model; restart this gateway to use it")
            self.healthy = False
            return
        self.latest = info
        if self._needs_trial:
            # An engine whose device has failed still answers `info`, so it must run one token.
            name = self.new_name()
            reply, _ = await self.run([self.trial(name, 0, "", [0]), ReleaseRequest(name)])
            if isinstance(reply, Refusal):
                raise NoAnswer(f"it refused a trial: {reply.error}")
            self._needs_trial = False
        self.healthy = True
