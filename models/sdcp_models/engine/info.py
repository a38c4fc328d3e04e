"""The reply to an info request: what the engine serves, what it can do, and how full it is."""

from sdcp_models.backends.runner import LoadedModel, PoolCosts, SessionRunner
from sdcp_models.interface import as_arrays, features
from sdcp_models.interface.messages import InfoReply
from sdcp_models.kv.block_tables import KvCache
from sdcp_models.kv.pages import PAGE_TOKENS

_FEATURES = (features.LOGPROBS, features.PROMPT_LOGPROBS, features.PROCESSORS)


def info_of(model: LoadedModel, kv: KvCache) -> InfoReply:
    model.check()
    runner = model.runner if isinstance(model.runner, SessionRunner) else None
    costs = runner.pool_costs if runner else PoolCosts(kv.pages.total * PAGE_TOKENS)
    pages_total = costs.pool_tokens // PAGE_TOKENS
    pages_used = round(runner.usage() * pages_total) if runner else kv.pages.held
    optional = {
        features.GRAMMAR: model.grammars,
        features.DRAFT_TREES: model.runs_branches,
        features.DECODE: runner,
    }
    offered = [name for name, is_offered in optional.items() if is_offered]
    return InfoReply(
        model=bytes.fromhex(model.weights_digest),
        tokenizer=bytes.fromhex(model.tokenizer_digest),
        vocabulary=model.vocabulary_digest,
        configuration=model.configuration_digest,
        arithmetic=" ".join(model.arithmetic),
        vocab=model.vocab,
        context=model.context,
        page_tokens=PAGE_TOKENS,
        page_bytes=model.page_bytes,
        kv_format=model.kv_format,
        pages_used=pages_used,
        pages_spare=min(kv.pages.spare, pages_total - pages_used),
        pages_total=pages_total,
        sessions=len(kv),
        device=model.runs_on or str(model.device),
        runs_ahead=model.runs_ahead,
        features=(*features.RULE_FEATURES, *_FEATURES, *offered),
        batch_tokens=model.runner.max_rows,
        array_formats=(as_arrays.VERSION,),
        head_tokens=runner.head_tokens if runner else 0,
        head_s=runner.head_s if runner else 0,
        **costs._asdict(),
    )
