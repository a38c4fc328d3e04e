"""Moves KV pages between the pool and a gateway, which keeps them in the cache's other levels."""

import numpy as np

from sdcp_models.backends.runner import LoadedModel
from sdcp_models.engine.checks import check_tokens
from sdcp_models.errors import BadRequest
from sdcp_models.interface.messages import AdoptReply, AdoptRequest, Miss, PageBytes
from sdcp_models.kv.block_tables import KvCache
from sdcp_models.kv.pages import PAGE_TOKENS


def adopt_pages(
    request: AdoptRequest, model: LoadedModel, kv: KvCache, now_s: float
) -> AdoptReply | Miss:
    pages, rest = divmod(len(request.kv), model.page_bytes or len(request.kv) + 1)
    brought = pages * PAGE_TOKENS
    if rest or request.keep % PAGE_TOKENS or brought > len(request.tokens):
        raise BadRequest("Pages are adopted whole, after whole pages, and with their tokens.")
    check_tokens(request.tokens, request.keep + len(request.tokens), model)
    if not kv.holds(request):
        return Miss()
    table = kv.open(request.session, request.scope, now_s)
    kv.roll_back(table, request.keep)
    if pages and model.pool:
        kv.reserve({request.session: request.keep + brought})
        model.pool.write(table.pages[-pages:], np.frombuffer(request.kv, np.uint8))
        table.tokens += request.tokens[:brought]
    reused = kv.share(table, len(table.tokens), request.tokens[brought:])
    return AdoptReply(len(table.tokens), reused)


def read_pages(hashes: list[str], model: LoadedModel, kv: KvCache) -> dict[str, PageBytes]:
    """Return the contents of those of the pages that the pool has, by their prefix hashes."""
    if not model.pool:
        return {}
    found = {own: page for own in hashes if (page := kv.pages.find(bytes.fromhex(own))) is not None}
    contents = model.pool.read(list(found.values())) if found else []
    return {own: page.data for own, page in zip(found, contents, strict=True)}
