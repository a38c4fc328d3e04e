"""A session's hold on its instance's model. The drafter and the verifier each add their request."""

from collections.abc import Sequence

from sdcp.protocol.messages import Contract, Sampling
from sdcp.protocol.pages import scope_of
from sdcp.roles.instance import Instance
from sdcp.roles.scheduling.sequence import Step, TokenSequence
from sdcp_models.interface.messages import SamplingParams


def sampling_params(sampling: Sampling) -> SamplingParams:
    temperature, top_p = sampling.temperature_milli, sampling.top_p_milli
    return SamplingParams(
        temperature=1.0 if temperature is None else temperature / 1000,
        top_k=min(sampling.top_k or 0, 2**31 - 1),
        top_p=1.0 if top_p is None else top_p / 1000,
    )


class SessionKv:
    """A session asks for one step at a time, and then adds the tokens that were committed."""

    def __init__(
        self, instance: Instance, session: bytes, contract: Contract, tokens: Sequence[int]
    ) -> None:
        self._instance = instance
        self._scheduler = instance.scheduler
        shares = instance.node.limits.kv_cache != "off"
        scope = scope_of(contract, session) if shares else None
        name = instance.scheduler.health.new_name()
        self._sequence = TokenSequence(name, session, scope, list(tokens))

    def __len__(self) -> int:
        return len(self._sequence.tokens)

    def extend(self, committed: Sequence[int]) -> None:
        self._sequence.append(committed)

    async def prefill(self) -> None:
        """Compute the KV ahead of the next step, which would otherwise do that itself."""
        if self._sequence.is_prefilling and not self._sequence.step:
            await self._scheduler.submit(self._sequence, Step(None))

    def reference(self) -> str | None:
        return self._instance.prefix_cache.reference(self._sequence)

    async def release(self) -> None:
        self._instance.prefix_cache.on_release(self._sequence)
        self._scheduler.release(self._sequence)
