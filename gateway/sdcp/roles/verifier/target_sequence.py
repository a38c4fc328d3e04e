"""One session's side of the target model: turns a draft into a model request, and back."""

from collections.abc import Sequence
from typing import Any

from sdcp.protocol.draws import noise_keys, noise_seed, round_draws
from sdcp.protocol.messages import Logprobs, Rule, Sampling
from sdcp.protocol.pages import scope_of
from sdcp.protocol.q_rows import QRows
from sdcp.protocol.session import Score, Session
from sdcp.roles.instance import Instance
from sdcp.roles.scheduling.kv_cursor import KvCursor, model_sampling


class TargetSequence(KvCursor):
    def __init__(self, verifier: Instance, session: Session, referred: bool) -> None:
        scope = scope_of(session.contract, session.id)
        super().__init__(verifier, scope, session.opening.prompt + session.output, referred)
        self._session = session
        self._rng = verifier.node.rng

    async def score(
        self, round_: int, sampling: Sampling, draft: Sequence[int] = (), q: QRows | None = None
    ) -> Score:
        opening, rule = self._session.opening, self._session.contract.rule
        call: dict[str, Any] = {"op": "verify", "draft": draft, "rule": rule}
        call |= {"sampling": model_sampling(sampling), "logprobs": opening.options.logprobs}
        if rule == Rule.SAMPLING:
            unseeded = self._rng.random
            draws = round_draws(sampling.seed, self._session.id, round_, len(draft), unseeded)
            call |= {"accept_draws": draws.acceptance, "token_draws": draws.token}
            call["q_lengths"] = q.lengths if q else []
        elif rule == Rule.SHARED_NOISE:
            # By the cursor, which is ahead of the log while a self-decoded token is appended.
            first = len(self) - len(opening.prompt) + 1
            call["noise_keys"] = noise_keys(noise_seed(opening.contract), first, len(draft) + 1)
        result = (await self.call(call, q)).fields
        self.speculated(draft)
        logprobs = [Logprobs(**place) for place in result.get("logprobs", ())]
        cached = self.cached_tokens if round_ == 1 else None
        return Score(result["accepted"], result["token"], logprobs or None, cached or None)
