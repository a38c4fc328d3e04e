"""One session's KV in its instance's model. The drafter and the verifier each subclass it."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from typing import Any

from sdcp.protocol.rules.draws import noise_keys, noise_seed
from sdcp.protocol.stored.pages import scope_of
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.digests import pack_tokens
from sdcp.protocol.wire.messages import Contract, Options, Processors, Sampling
from sdcp.roles.model_gateway.instance import Instance
from sdcp.roles.scheduling.failures import MAX_TRIES, ModelRefused
from sdcp.roles.scheduling.sequence import DECODE_TOKENS, Step, TokenSequence
from sdcp.runtime.node import backoff
from sdcp.runtime.ports import NoAnswer
from sdcp_models.interface.messages import (
    DecodeRequest,
    DraftRequest,
    PrepareRequest,
    ProcessorParams,
    Refusal,
    SamplingParams,
    Unprepared,
    VerifyRequest,
)


def sampling_params(sampling: Sampling) -> SamplingParams:
    temperature, top_p = sampling.temperature_milli, sampling.top_p_milli
    return SamplingParams(
        temperature=1.0 if temperature is None else temperature / 1000,
        top_k=min(sampling.top_k or 0, 2**31 - 1),
        top_p=1.0 if top_p is None else top_p / 1000,
    )


def prepare_request(processors: Processors, contract: Contract) -> PrepareRequest:
    """Build a request to compile logits processors, named by digest so sessions share the work."""
    members = processors.model_dump(exclude_none=True, exclude={"logit_bias"})
    bias = sorted((processors.logit_bias or {}).items())
    stop = [token for token in contract.stop if token < 2**32]
    name = sha256(codec.encode(processors) + pack_tokens(stop)).hexdigest()
    return PrepareRequest(name, ProcessorParams(**members, bias=bias, stop=stop))


class SessionKv:
    """A session's tokens and KV at a model. Run one step at a time, then add what committed."""

    def __init__(
        self,
        instance: Instance,
        session: bytes,
        contract: Contract,
        prompt: Sequence[int],
        processors: Processors | None = None,
        *,
        options: Options | None,
    ) -> None:
        self._instance = instance
        self._contract = contract
        self._scheduler = instance.scheduler
        shares = instance.node.limits.kv_cache != "off"
        scope = scope_of(contract, session) if shares else None
        name = instance.scheduler.health.new_name()
        tenant = options.tenant if options else None
        owner = tenant or contract.scope or b""
        self._sequence = TokenSequence(name, session, scope, list(prompt), owner, tenant)
        self._sequence.in_memory = bool(options and options.in_memory)
        self._prompt_length = len(prompt)
        self._prepare = prepare_request(processors, contract) if processors else None
        self._is_prepared = processors is None

    def __len__(self) -> int:
        return len(self._sequence.tokens)

    @property
    def tokens(self) -> Sequence[int]:
        return self._sequence.tokens

    def extend(self, committed: Sequence[int]) -> None:
        self._sequence.append(committed)

    async def prefill(self, leave: int = 0) -> None:
        """Compute the KV of all but `leave` tokens, so that the next step need not do it."""
        sequence, leave = self._sequence, max(leave, DECODE_TOKENS)
        if not sequence.step and (sequence.known_cached or sequence.num_pending > leave):
            await self._scheduler.submit(sequence, Step(None, leave=leave))

    def _noise_keys(self, count: int) -> list[int]:
        # The position is the sequence's, which is ahead of the log while a token is being appended.
        return noise_keys(noise_seed(self._contract), len(self) - self._prompt_length + 1, count)

    async def _run(
        self,
        request: Callable[..., VerifyRequest | DecodeRequest | DraftRequest],
        draft_tokens: int = 0,
        q_bytes: int = 0,
    ) -> Any:
        """Run a step, with the session's processors. A model that has lost them gets them again,
        and one that is still computing a slow grammar's masks is asked until it has them.
        """
        if prepare := self._prepare:
            request = partial(request, processors=prepare.name, prompt_tokens=self._prompt_length)
        pauses = backoff(0.002, 0.1)
        while True:
            if not self._is_prepared:
                await self._prepare_processors()
            step = Step(request, draft_tokens, q_bytes)
            reply = await self._scheduler.submit(self._sequence, step)
            if not isinstance(reply, Unprepared):
                return reply
            self._is_prepared = False
            await asyncio.sleep(next(pauses))

    async def _prepare_processors(self) -> None:
        """Poll the model until it has compiled the grammar, while it serves other sessions.

        A failed call is treated as the scheduler treats a failed pass: it is tried again a few
        times if the model is sound, so that one lost call costs a session neither its drafter nor
        its round.
        """
        health, pauses, failures = self._scheduler.health, backoff(0.005, 0.1), 0
        while self._prepare and not (self._is_prepared or self._sequence.released):
            health.require()
            try:
                (reply,) = await health.run([self._prepare])
            except NoAnswer as error:
                if await health.check(after_failed_pass=True):
                    failures += 1
                if failures == MAX_TRIES:
                    raise ModelRefused(f"it could not prepare this request: {error}") from error
                continue
            failures = 0
            if isinstance(reply, Refusal):
                raise ModelRefused(reply.error, reply.code)
            self._is_prepared = not isinstance(reply, Unprepared)
            if not self._is_prepared:
                await asyncio.sleep(next(pauses))

    def reference(self) -> str | None:
        return self._instance.prefix_cache.reference(self._sequence)

    async def release(self) -> None:
        self._instance.prefix_cache.on_release(self._sequence)
        self._scheduler.release(self._sequence)
