"""One pass on a runner that keeps the sessions' KV itself, and may have lost some of it."""

from sdcp_models.backends.runner import SessionRunner, SessionSpan
from sdcp_models.engine.work import Work
from sdcp_models.interface.messages import Miss
from sdcp_models.kv.block_tables import KvCache
from sdcp_models.kv.pages import PAGE_TOKENS
from sdcp_models.sampling.rows import DraftRows


def run_sessions(runner: SessionRunner, running: list[Work], kv: KvCache) -> list[Work]:
    """Run the pass, and return the work that was in it. The rest has been answered with a miss."""
    batch, in_pass = [], []
    for work in running:
        assert not isinstance(work.rows, DraftRows)
        batch.append(
            SessionSpan(work.request.session, work.table, work.span, work.rows, work.may_miss)
        )
    lost_tokens = runner.run(batch, max(work.head_tokens for work in running))
    for work, lost in zip(running, lost_tokens, strict=True):
        if work.may_miss and lost > runner.max_rows:
            # So long a prefill would stop every stream. The caller sends it again in chunks.
            kv.pages.forget(work.table.pages[(work.span.start - lost) // PAGE_TOKENS :])
            work.reply = Miss()
        else:
            work.reused = max(0, work.reused - lost)
            in_pass.append(work)
    return in_pass
