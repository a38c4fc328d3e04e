"""The engine's side of vLLM. It sends each span with its sampling settings, and gets verdicts."""

from collections.abc import Sequence
from itertools import takewhile

from sdcp_models.backends.runner import PoolCosts, SessionRunner, SessionSpan
from sdcp_models.backends.vllm.messages import Answer, Ask, Facts
from sdcp_models.backends.vllm.process import VllmProcess
from sdcp_models.interface.messages import VerifyReply


class VllmRunner(SessionRunner):
    def __init__(self, process: VllmProcess, vocab: int, has_head: bool) -> None:
        self.process = process
        self.max_rows = process.facts.batch_tokens
        self.pool_costs = pool_costs(process.facts)
        self.head_tokens = process.facts.draft_tokens if has_head else 0
        self.head_s = 0
        self._vocab = vocab

    @property
    def tokens_computed(self) -> int:
        """The number of tokens that vLLM's scheduler has put in all steps so far."""
        return int(self.process.call("tokens_computed"))

    def run(self, batch: Sequence[SessionSpan], head_tokens: int) -> list[int]:
        asks = list(map(self._ask, batch))
        answers: list[Answer] = self.process.call("run", asks, min(head_tokens, self.head_tokens))
        for (_, table, _, rows, _), ask, answer in zip(batch, asks, answers, strict=True):
            verdict = answer.verdict
            table.synced = ask.keep + len(ask.tokens)
            table.synced += verdict.accepted if isinstance(verdict, VerifyReply) else 0
            # A head may draft a padding token, or -1 where it has nothing.
            table.head_draft = list(takewhile(lambda t: 0 <= t < self._vocab, answer.head_draft))
            if rows:
                rows.verdict = verdict
        return [answer.lost for answer in answers]

    def release(self, session: str) -> None:
        self.process.released.append(session)

    def usage(self) -> float:
        return float(self.process.call("usage"))

    def _ask(self, own: SessionSpan) -> Ask:
        session, table, span, rows, may_miss = own
        undrafted = span.tokens[: len(span.tokens) - len(rows.guesses)] if rows else span.tokens
        tokens = [*table.tokens[table.synced : span.start], *undrafted]
        most_lost = self.max_rows if may_miss else None
        return Ask(session, table.scope, table.synced, tokens, span.start, rows, most_lost)


def pool_costs(facts: Facts) -> PoolCosts:
    """Express vLLM's blocks in tokens of text, which is how a gateway counts the pool."""
    growing = [group for group in facts.groups if group.state_blocks is None]
    # Each request holds its recurrent states, and on top of its text up to a block in each group.
    session_blocks = len(growing) + sum(group.state_blocks or 0 for group in facts.groups)
    if not growing:
        size = facts.groups[0].block_tokens
        return PoolCosts(facts.blocks * size, facts.max_sessions, session_blocks * size, 0, 1)
    blocks_a_token = sum(1 / group.block_tokens for group in growing)
    windowed = [
        group for group in growing if (group.window_tokens or facts.context) < facts.context
    ]
    window_share = sum(1 / group.block_tokens for group in windowed) / blocks_a_token
    # A window's layers keep the whole of a prompt's last chunk until its next step.
    passing_tokens = window_share * min(facts.batch_tokens, facts.context)
    return PoolCosts(
        pool_tokens=max(facts.context, round(facts.blocks / blocks_a_token - passing_tokens)),
        max_sessions=facts.max_sessions,
        session_tokens=round(session_blocks / blocks_a_token),
        window_tokens=max((group.window_tokens or 0 for group in windowed), default=0),
        window_share=window_share,
    )
