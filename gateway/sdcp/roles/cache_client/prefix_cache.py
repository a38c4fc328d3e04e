"""A scheduler's link to the cache, which fetches prefixes and publishes newly computed pages."""

from contextlib import suppress
from functools import partial

from sdcp.protocol.extensions.resources import Level
from sdcp.protocol.wire.problems import Unavailable
from sdcp.roles.cache_client.page_loader import PageLoader
from sdcp.roles.cache_client.page_publisher import PagePublisher
from sdcp.roles.cache_client.stored_pages import StoredPages
from sdcp.roles.scheduling.sequence import DECODE_TOKENS, TokenSequence
from sdcp.runtime import metrics
from sdcp.runtime.node import Node
from sdcp_models.interface.messages import AdoptReply, AdoptRequest

# Publishing during a prefill delays every first token, and only the rare failover gains from it.
# So it is kept for prompts that would take long to compute again.
_LONG_PROMPT_CHUNKS = 4


class SharedPrefixCache:
    """The prefix cache at the cache gateways. It skips sequences of up to one prefill chunk, which
    are cheaper to compute. An `in_memory` sequence is fetched, but never published.
    """

    def __init__(self, node: Node, stored: StoredPages, publisher: PagePublisher) -> None:
        self._scheduler = stored.scheduler
        self._batcher = stored.scheduler.batcher
        self._stored = stored
        self._publisher = publisher
        self._loader = PageLoader(node, stored)
        self._hit_tokens = self._missed_tokens = 0  # These count prompt tokens at level 1.

    def worth_fetching(self, sequence: TokenSequence) -> bool:
        least = 1 if sequence.known_cached else self._batcher.chunk_tokens
        return sequence.scope is not None and len(sequence.tokens) > least

    async def fetch(self, sequence: TokenSequence) -> None:
        """Take what the model's own pool has, and then what the cache gateways have.

        If another session is already loading the same pages, this waits for it, and then finds
        them in the pool.
        """
        sequence.known_cached = False
        page_tokens, adopt = self._scheduler.info.page_tokens, partial(self._adopt, sequence)
        hashes = sequence.hash_pages(page_tokens)[: (len(sequence.tokens) - 1) // page_tokens]
        tried_from = None
        while await adopt([]) and sequence.num_computed != tried_from:
            tried_from = sequence.num_computed
            missing = hashes[tried_from // page_tokens :]
            if not missing or await self._loader.load(missing, adopt):
                return

    def on_computed(self, sequence: TokenSequence, keep: int, reused: int, end: int) -> None:
        if is_prefill := end - keep > DECODE_TOKENS:
            self._count(end - keep, reused)
        self._offer(sequence, keep + reused, urgent=False)
        is_long = len(sequence.tokens) > _LONG_PROMPT_CHUNKS * self._batcher.chunk_tokens
        # A GPU computes a prompt faster than its pages can be copied out between the passes.
        on_cpu = self._scheduler.info.device == "cpu"
        self._offer(sequence, end, urgent=is_prefill and is_long and on_cpu)

    def on_release(self, sequence: TokenSequence) -> None:
        # The cache may have dropped the first pages while level 1 served them, so offer all again.
        self._publisher.offer(sequence.page_hashes[: sequence.pages_offered])

    def reference(self, sequence: TokenSequence) -> str | None:
        """Return the URI of the last page of the longest prefix that is known to be cached."""
        hashes, published = sequence.page_hashes, sequence.pages_published
        while published < len(hashes) and hashes[published] in self._publisher.published:
            published += 1
        sequence.pages_published = published
        if published:
            with suppress(Unavailable):
                return self._stored.reference(hashes[published - 1])
        return None

    def level_1(self) -> Level:
        info = self._scheduler.info
        return Level(
            level=1,
            used_bytes=(info.pages_used + info.pages_spare) * info.page_bytes,
            budget_bytes=info.pool_tokens // info.page_tokens * info.page_bytes,
            hits=self._hit_tokens // info.page_tokens,
            misses=self._missed_tokens // info.page_tokens,
        )

    async def _adopt(self, sequence: TokenSequence, pages: list[bytes]) -> bool:
        """Add fetched pages to the sequence's KV or, given none, reuse the pool's cached pages."""
        keep, brought = sequence.num_computed, len(pages) * self._scheduler.info.page_tokens
        end = keep + brought if pages else len(sequence.tokens) - 1
        if end <= keep:
            return False
        request = sequence.request(partial(AdoptRequest, kv=b"".join(pages)), end)
        reply = await self._scheduler.transfers.submit(request)
        if not isinstance(reply, AdoptReply):
            return False
        sequence.mark_computed(reply.held)
        sequence.num_cached += brought + reply.reused
        self._count(reply.held - keep, reply.reused)
        self._offer(sequence, reply.held, urgent=False)
        return True

    def _count(self, prompt_tokens: int, hits: int) -> None:
        metrics.prefix_queries.inc(prompt_tokens)
        metrics.prefix_hits.inc(hits)
        self._hit_tokens += hits
        self._missed_tokens += prompt_tokens - hits

    def _offer(self, sequence: TokenSequence, tokens: int, urgent: bool) -> None:
        page_tokens = self._scheduler.info.page_tokens
        pages = 0 if sequence.in_memory else tokens // page_tokens
        if pages > sequence.pages_offered and len(sequence.tokens) > self._batcher.chunk_tokens:
            new = sequence.hash_pages(page_tokens)[sequence.pages_offered : pages]
            sequence.pages_offered = pages
            (self._publisher.publish_now if urgent else self._publisher.offer)(new)
