"""Every Prometheus metric. One that means the same as one of vLLM's has its name after `sdcp_`.

No label holds a session, a key or anything else that a client picks. The operator names keys.
"""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from sdcp.protocol.wire.identifiers import Role

_Metric = TypeVar("_Metric", Counter, Histogram)

_STEP_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.2, 0.35, 0.5, 1, 2, 5, 10)
_REQUEST_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class _Group(CollectorRegistry):
    """A registry whose known series start at zero, as Prometheus sees no increase in a new one."""

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, "sdcp", registry=self)

    def counter(self, name: str, meaning: str, **label: Sequence[object]) -> Counter:
        return _with_series(Counter(name, meaning, label, "sdcp", registry=self), label)

    def histogram(
        self, name: str, meaning: str, buckets: Sequence[float], **label: Sequence[object]
    ) -> Histogram:
        metric = Histogram(name, meaning, label, "sdcp", registry=self, buckets=buckets)
        return _with_series(metric, label)


def _with_series(metric: _Metric, label: dict[str, Sequence[object]]) -> _Metric:
    # `labels` checks its arguments and takes a lock at each call. No series is ever removed.
    metric.labels = cache(metric.labels)  # type: ignore[method-assign]
    for values in label.values():
        for value in values:
            metric.labels(value)
    return metric


_all = _Group()
ProcessCollector(registry=_all)
ready = _all.gauge("ready", "1 while the gateway can take new work", "version")
certificate_expiry = _all.gauge(
    "certificate_expiry_timestamp_seconds", "When a certificate or a CA expires", "use"
)
responses = _all.counter(
    "http_responses", "Responses, by status", status=[200, 400, 401, 403, 429, 500, 503]
)

_frontend = _Group()
requests_in_progress = _frontend.gauge("http_requests_in_progress", "API requests in progress")
queued = _frontend.gauge("sessions_queued", "Sessions that wait for room at a verifier")
model_available = _frontend.gauge("model_available", "1 while a name has a verifier", "model")
api_keys_fault = _frontend.gauge(
    "api_keys_fault", "1 for each bad line of the file of keys, or for all of it", "line"
)
api_keys_fault.labels("all")  # Without a file of keys, the alert's query then still has data.
prompt_tokens = _frontend.counter("prompt_tokens", "Prompt tokens of accepted requests")
first_token = _frontend.histogram(
    "time_to_first_token_seconds", "From a request to its first token", _REQUEST_S
)
between_tokens = _frontend.histogram(
    "inter_token_latency_seconds", "Between a choice's outputs, each of a round or more", _STEP_S
)
per_token = _frontend.histogram(
    "request_time_per_output_token_seconds", "A choice's mean after its first output", _STEP_S
)
whole_request = _frontend.histogram(
    "e2e_request_latency_seconds", "From a request to its last token", _REQUEST_S
)
finished = _frontend.counter(
    "request_success", "Choices that ended", finished_reason=["stop", "length", "abort", "error"]
)
key_requests = _frontend.counter(
    "key_requests", "Requests that ended, by their key's name", key=[], model=[], outcome=[]
)
key_tokens = _frontend.counter(
    "key_tokens", "Prompt and completion tokens, by their key's name", key=[], model=[], kind=[]
)

_router = _Group()
instances = _router.gauge("instances", "Living instances, as this router sees them", "kind")
sessions = _router.gauge("sessions", "Running sessions in the whole cluster")
suspended = _router.gauge("sessions_suspended", "Sessions that wait for a reader to come back")
etcd_full = _router.gauge("etcd_full", "1 while etcd has no space for this router's writes")
unstored_sessions = _router.gauge(
    "unstored_sessions", "Ended sessions that this router has failed to move to the object store"
)
failovers = _router.counter("failovers", "Sessions that this router moved to a new epoch")
drafter_setbacks = _router.counter(
    "drafter_setbacks", "Times that a session's drafter stalled, refused it or handed it back"
)
sessions_lost = _router.counter("sessions_lost", "Sessions that failed for want of a verifier")
self_decode_periods = _router.counter(
    "self_decode_periods",
    "Times that this router had the target decode alone",
    reason=["not_requested", "saturated", "does_not_pay", "no_drafter", "drafters_failed"],
)

_instance = _Group()
running = _instance.gauge("num_requests_running", "Sessions that have their KV pages")
waiting = _instance.gauge("num_requests_waiting", "Sessions that wait for KV pages")
session_limit = _instance.gauge("session_limit", "The setting limits.sessions")
model_up = _instance.gauge("model_up", "1 while Triton answers, with the model that it first had")
kv_usage = _instance.gauge("kv_cache_usage_perc", "The share of the KV pool in use, from 0 to 1")
prefix_queries = _instance.counter("prefix_cache_queries", "Prefix tokens that a model needed")
prefix_hits = _instance.counter("prefix_cache_hits", "Prefix tokens found in the model's pool")
pass_rows = _instance.histogram(
    "iteration_tokens", "Tokens in one Triton call", [2**n for n in range(11)]
)
stage = _instance.histogram(
    "round_stage_seconds",
    "A round's time, by stage",
    _STEP_S,
    stage=["draft", "propose", "fetch_q", "score", "commit"],
)

_verifier = _Group()
generation_tokens = _verifier.counter("generation_tokens", "Committed tokens")
self_decoded_tokens = _verifier.counter("self_decoded_tokens", "Tokens committed with no draft")
branch_tokens = _verifier.counter("branch_tokens", "Tokens that a draft tree's branch supplied")
drafts = _verifier.counter("spec_decode_num_drafts", "Proposals judged", drafter=[])
draft_tokens = _verifier.counter("spec_decode_num_draft_tokens", "Proposed tokens", drafter=[])
accepted_tokens = _verifier.counter(
    "spec_decode_num_accepted_tokens", "Accepted tokens", drafter=[]
)
draft_tokens_at = _verifier.counter(
    "spec_decode_num_draft_tokens_per_pos", "Proposed tokens, by position from 0", position=[]
)
accepted_tokens_at = _verifier.counter(
    "spec_decode_num_accepted_tokens_per_pos", "Accepted tokens, by position from 0", position=[]
)
draft_length = _verifier.histogram(
    "spec_decode_draft_length", "M, the tokens in a proposal", (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64)
)
plain_step = _verifier.gauge("plain_step_seconds", "A target pass without drafts, at this load")
timed_round_seconds = _verifier.counter(
    "timed_round_seconds", "Commit to commit, of rounds that followed another of the same drafter"
)
timed_plain_seconds = _verifier.counter(
    "timed_plain_seconds", "The estimate for the timed rounds' tokens without drafts"
)
escalations = _verifier.counter(
    "escalations",
    "Steps down the fallback list",
    action=["reduce", "switch", "self_decode", "fail"],
)
append = _verifier.histogram("commit_append_seconds", "One append to the commit log", _STEP_S)
sessions_fenced = _verifier.counter("sessions_fenced", "Sessions that another verifier took over")

_cache = _Group()
cache_used = _cache.gauge("cache_used_bytes", "What a level holds", "level")
cache_budget = _cache.gauge("cache_budget_bytes", "What a level may hold", "level")
cache_lookups = _cache.counter(
    "cache_lookups", "Pages that readers looked for, by where they were", found=[2, 3, "nowhere"]
)
store_faults = _cache.counter("store_faults", "Failed calls to the object store")

_cache_user = _Group()
cache_faults = _cache_user.counter("cache_faults", "Silent caches, and lost or damaged pages")

OF_ROLE: dict[Role, Sequence[CollectorRegistry]] = {
    Role.FRONTEND: [_all, _frontend],
    Role.ROUTER: [_all, _router, _cache_user],
    Role.DRAFTER: [_all, _instance, _cache_user],
    Role.VERIFIER: [_all, _instance, _verifier, _cache_user],
    Role.CACHE: [_all, _cache],
}
