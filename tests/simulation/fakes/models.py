"""A toy language model that answers the real call interface from the KV that it was sent."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import accumulate, chain
from random import Random

import numpy as np

from sdcp.protocol.wire.q_rows import QRows
from sdcp.runtime.ports import NoAnswer
from sdcp_models.interface.features import (
    DECODE,
    DRAFT_TREES,
    GRAMMAR,
    LOGPROBS,
    PROCESSORS,
    PROMPT_LOGPROBS,
    RULE_FEATURES,
)
from sdcp_models.interface.hashes import PrefixHash, extend_page_hashes
from sdcp_models.interface.messages import (
    ACCEPT_ALL,
    NO_TOKEN_LEFT,
    RUNNERS_UP,
    AdoptReply,
    AdoptRequest,
    DecodeReply,
    DecodeRequest,
    Done,
    DraftReply,
    DraftRequest,
    InfoReply,
    InfoRequest,
    Miss,
    PassRequest,
    PrepareRequest,
    Processed,
    Refusal,
    ReleaseAllRequest,
    ReleaseRequest,
    SamplingParams,
    SaveReply,
    SaveRequest,
    SparseRows,
    Unprepared,
    VerifyReply,
    VerifyRequest,
)
from tests.simulation.fakes.network import RESET

VOCAB = 16
TARGET = sha256(b"target").digest()
OTHER_TARGET = sha256(b"other target").digest()
TWIN = sha256(b"twin").digest()  # the weights of TARGET, in arithmetic that gives other logits
TOKENIZER = sha256(b"tokenizer").digest()
IDLE_S = 8
PAGE_TOKENS = 4
PLAIN_SAMPLING = SamplingParams()
FREE_ROWS = 12  # beyond these, a pass grows with its rows
_SHARED_BY_ROUNDS = ("rule", "sampling", "logprobs", "processors", "prompt_tokens")
ADDED_FEATURES = (PROCESSORS, GRAMMAR, PROMPT_LOGPROBS, DRAFT_TREES)


@dataclass(frozen=True)
class ToyProcessor:
    """Its grammar is a pattern that repeats: a digit forces that token, and a dot allows any."""

    prompt_tokens: int
    frequency_penalty: float
    bias: dict
    min_tokens: int
    stop: list
    grammar: str | None

    def forced(self, tokens):
        pattern = self.grammar or "."
        mark = pattern[(len(tokens) - self.prompt_tokens) % len(pattern)]
        return None if mark == "." else int(mark)

    def apply(self, tokens, weights):
        output, forced = tokens[self.prompt_tokens :], self.forced(tokens)
        for token, weight in enumerate(weights):
            bias = self.bias.get(token, 0)
            too_soon = token in self.stop and len(output) < self.min_tokens
            allowed = forced in (None, token) and bias > -100 and not too_soon
            yield allowed * weight * math.exp(bias - self.frequency_penalty * output.count(token))


class NoTokenLeft(Exception):
    pass


def distribution(tokens, sampling=None, error=0.0, processor=None, model=TARGET):
    """It depends on every token, so a wrong KV shows. A drafter is wrong at a share of places."""
    noise = sha256(bytes(tokens) + model * (model in (OTHER_TARGET, TWIN))).digest()
    weights = [(1 + byte) ** 4 for byte in (noise[16:] if noise[-1] < 256 * error else noise[:16])]
    if processor and not any(weights := list(processor.apply(tokens, weights))):
        raise NoTokenLeft
    if sampling is None or sampling.top_k == 1 or sampling.temperature == 0:
        best = weights.index(max(weights))
        return [float(token == best) for token in range(VOCAB)]
    if sampling.top_k:
        least = sorted(weights)[-sampling.top_k]
        weights = [weight ** (1 / sampling.temperature) * (weight >= least) for weight in weights]
    total = sum(weights)
    return [weight / total for weight in weights]


def greedy(tokens, processor=None, model=TARGET):
    return distribution(tokens, processor=processor, model=model).index(1.0)


def logprob(tokens, token, model=TARGET):
    return math.log(distribution(tokens, PLAIN_SAMPLING, model=model)[token])


def pick(weights, draw):
    cumulative = list(accumulate(weights))
    return bisect_right(cumulative, draw * cumulative[-1])


def noisy_pick(weights, key):
    """Like rule 65280, a function of the distribution and the key alone."""
    return pick(weights, key / 2**64 % 1)


class ToyServer:
    """Stands for a Triton server."""

    def __init__(self, loop, error=None, context=256, model=TARGET):
        self.up = True
        self._loop = loop
        self._error = error
        self._context = context
        self._digest = model if error is None else sha256(str(error).encode()).digest()
        self._kv = {}
        self._believed = {}
        self.pool_tokens = 10_000
        self.misses = self.adopted_tokens = 0
        self.features = (*RULE_FEATURES, LOGPROBS, *ADDED_FEATURES)
        self.device, self.batch_tokens = "cpu", 240
        self.head_tokens, self.head_error = 0, 0.2
        self.max_sessions = self.session_tokens = self.window_tokens = self.window_share = 0
        self.compile_s = 0.3
        self._prepared = {}  # each name's settings, and when they are ready
        self.fails_on = lambda tokens: False  # whether a pass over this text raises
        self.only_drafts = False  # as a drafter that works through text does
        self.batches = []
        self.busy_until = self.busy_s = 0
        self.pages = {}  # a page holds its own tokens, so a wrong one shows

    def become_vllm(self, head_tokens=0, head_error=0.2):
        """Take decode requests, and draft for them with a head if `head_tokens` is not 0."""
        self.features = (*self.features, DECODE)
        self.head_tokens, self.head_error = head_tokens, head_error

    def lose_kv(self):
        self._kv.clear()
        self.pages.clear()
        self._prepared.clear()

    def sessions(self):
        return sum(self._loop.time() - used < IDLE_S for _, used in self._kv.values())

    def run(self, requests):
        self.batches.append(requests)
        if self.only_drafts and any(isinstance(request, VerifyRequest) for request in requests):
            return [Refusal("It only drafts.")] * len(requests)
        for request in requests:
            if isinstance(request, PassRequest):
                kept = self._believed.get(request.session, [])[: request.keep]
                if self.fails_on(kept + request.tokens):
                    return NoAnswer("the engine failed")
        return list(map(self._execute, requests))

    def _execute(self, request):
        match request:
            case InfoRequest():
                return InfoReply(
                    TARGET if self._digest == TWIN else self._digest,
                    TOKENIZER,
                    VOCAB,
                    self._context,
                    page_tokens=PAGE_TOKENS,
                    page_bytes=PAGE_TOKENS,
                    kv_format="twin" if self._digest == TWIN else "toy",
                    configuration="00" * 32,
                    arithmetic="twin" if self._digest == TWIN else "toy",
                    pool_tokens=self.pool_tokens,
                    pages_used=len(self._kv),
                    pages_spare=0,
                    features=self.features,
                    device=self.device,
                    batch_tokens=self.batch_tokens,
                    head_tokens=self.head_tokens,
                    max_sessions=self.max_sessions,
                    session_tokens=self.session_tokens,
                    window_tokens=self.window_tokens,
                    window_share=self.window_share,
                )
            case ReleaseAllRequest(start):
                self._kv = {name: kv for name, kv in self._kv.items() if not name.startswith(start)}
                return Done()
            case SaveRequest(page):
                return SaveReply(self.pages.get(bytes.fromhex(page), b""))
            case ReleaseRequest(session):
                self._kv.pop(session, None)
                return Done()
            case PrepareRequest(name, params):
                needed = GRAMMAR if params.grammar else PROCESSORS
                assert needed in self.features, f"a model without {needed} was asked for it"
                ready_at = self._loop.time() + (self.compile_s if params.grammar else 0)
                self._prepared.setdefault(name, (params, ready_at))
                return Done() if self._is_prepared(name) else Unprepared()
            case Processed(processors=str(name)):
                if not self._is_prepared(name):
                    return Unprepared()
        try:
            return self._extend(request)
        except NoTokenLeft:
            self._kv.pop(request.session)
            return Refusal("The toy has nothing to say.", NO_TOKEN_LEFT)

    def _is_prepared(self, name):
        return name in self._prepared and self._prepared[name][1] <= self._loop.time()

    def _processor(self, request):
        if request.processors is None:
            return None
        own, _ = self._prepared[request.processors]
        settings = own.frequency_penalty, dict(own.bias), own.min_tokens, own.stop, own.grammar
        return ToyProcessor(request.prompt_tokens, *settings)

    def _extend(self, request):
        held, _ = self._kv.pop(request.session, ([], 0))
        kept = held[: request.keep]
        # As in a real pool, nothing says whether adopted pages are those of their tokens.
        believed = self._believed.pop(request.session, [])[: len(kept)]
        if request.keep and PrefixHash().of(believed, len(believed)) != request.prefix:
            self.misses += 1
            return Miss()
        text, hashes = believed + request.tokens, []
        extend_page_hashes(hashes, request.scope or "", text, PAGE_TOKENS)
        adopts = isinstance(request, AdoptRequest)
        kv = kept + list(request.kv if adopts else request.tokens)
        self.adopted_tokens += len(request.kv) if adopts else 0
        self._kv[request.session] = kv, self._loop.time()
        for index, digest in enumerate(hashes[: len(kv) // PAGE_TOKENS]):
            self.pages[digest] = bytes(kv[index * PAGE_TOKENS :][:PAGE_TOKENS])
        match request:
            case VerifyRequest():
                reply = self._verify(kv, request)
            case DecodeRequest():
                reply = self._decode(kv, request)
            case DraftRequest():
                reply = self._draft(kv, request)
            case _:  # Level 1 of the cache is left to the real engine's tests.
                reply = AdoptReply(len(kv)) if adopts else Done()
        self._believed[request.session] = (text + kv[len(text) :])[: len(kv)]
        while sum(len(held) for held, _ in self._kv.values()) > self.pool_tokens:
            del self._kv[next(iter(self._kv))]  # the least recently used
        assert len(kv) <= self._context, "a pass ran past the context"
        return reply

    def _verify(self, kv, request):
        prefix, draft = list(kv), request.draft
        kv += draft
        reply = VerifyReply(*self._accept(prefix, request))
        assert DRAFT_TREES in self.features or not request.branches, "branches were not offered"
        if (won := (reply.accepted, reply.token)) in request.branches:
            path = [*draft[: reply.accepted], reply.token]
            keys = request.noise_keys[len(path) :][:1]
            step = replace(request, draft=[], branches=[], noise_keys=keys)
            _, token = self._accept(prefix + path, step)
            reply = VerifyReply(len(path), token, branch=request.branches.index(won))
            kv[:] = prefix + path
        if request.logprobs is not None:
            reply.logprob_ids = emitted = [*reply.accepted_of(request), reply.token]
            reply.logprob_values = [
                logprob(prefix + emitted[:i], t, self._digest) for i, t in enumerate(emitted)
            ]
        return reply

    def _decode(self, kv, request):
        assert DECODE in self.features, "decode requests were not offered"
        assert request.m <= self.head_tokens, "the head was asked for too long a draft"
        reply, m = DecodeReply(), request.m
        for round_ in range(request.rounds):
            text, draft = kv + reply.tokens, []
            while len(draft) < min(m, request.max_tokens - len(reply.tokens) - 1):
                draft.append(distribution(text + draft, error=self.head_error).index(1.0))
            step = VerifyRequest(
                *("", 0, "", [0]),
                **{name: getattr(request, name) for name in _SHARED_BY_ROUNDS},
                draft=draft,
                q=SparseRows.one_hot(draft) if draft else None,
                accept_draws=request.accept_draws[round_ * m :][: len(draft)],
                token_draws=request.token_draws[round_ * (m + 1) :][: len(draft) + 1],
                noise_keys=request.noise_keys[len(reply.tokens) :][: len(draft) + 1],
            )
            try:
                verdict = self._verify(text, step)
            except NoTokenLeft:
                if not reply.tokens:
                    raise
                break
            emitted = [*draft[: verdict.accepted], verdict.token]
            reply.tokens += emitted
            reply.drafted.append(len(draft))
            reply.emitted.append(len(emitted))
            reply.logprob_ids += verdict.logprob_ids
            reply.logprob_values += verdict.logprob_values
            if len(reply.tokens) == request.max_tokens or set(emitted) & set(request.stop):
                break
        kv += reply.tokens[:-1]
        return reply

    def _accept(self, prefix, request):
        draft, q = request.draft, request.q
        if request.rule == ACCEPT_ALL:
            assert PROMPT_LOGPROBS in self.features, "a model was asked for a rule that it lacks"
            return len(draft), 0
        sampling = request.sampling if request.rule != 1 else None
        processor = self._processor(request)
        dense = q and QRows(VOCAB, q.lengths, q.ids, q.probs).to_dense()
        rows = q and np.frombuffer(dense, "<f4").reshape(-1, VOCAB).tolist()
        for i, token in enumerate([*draft, None]):
            p = distribution(prefix + draft[:i], sampling, processor=processor, model=self._digest)
            if request.rule != 2:
                own = noisy_pick(p, request.noise_keys[i]) if sampling else p.index(1.0)
                if token != own:
                    return i, own
            elif token is None or request.accept_draws[i] >= p[token] / rows[i][token]:
                if token is not None:
                    residual = [max(0, a - b) for a, b in zip(p, rows[i], strict=True)]
                    p = residual if any(residual) else p
                return i, pick(p, request.token_draws[i])
        raise AssertionError("unreachable")

    def _draft(self, kv, request):
        tokens, rows, forced, processor = [], [], [], self._processor(request)
        floors = [0, *request.confidence_floors]
        confidence = max(0.5, 1 - self._error)  # a poor model is also too sure of itself
        while len(tokens) < request.m:
            chosen = len(tokens) - len(forced)
            if confidence**chosen < floors[chosen]:
                break
            if processor and processor.forced(kv + tokens) is not None:
                forced.append(len(tokens))
            rows.append(distribution(kv + tokens, request.sampling, self._error, processor))
            if request.noise_keys:
                tokens.append(noisy_pick(rows[-1], request.noise_keys[len(tokens)]))
            else:
                tokens.append(pick(rows[-1], request.draws[len(tokens)] if request.draws else 0.5))
            if tokens[-1] in request.stop:
                break
        kv += tokens[:-1]
        if not request.draws and self._error == 1:  # Among so few tokens, guesses would be of use.
            return DraftReply(tokens, forced=forced)
        if not request.draws:
            # Its runners-up are guesses, so some branches win and most lose.
            rng = Random(bytes(kv))
            others = (rng.sample(sorted({*range(VOCAB)} - {t}), RUNNERS_UP) for t in tokens)
            ids, confidences = list(chain.from_iterable(others)), [confidence] * len(tokens)
            chances = [(1 - confidence) / RUNNERS_UP] * len(ids)
            return DraftReply(tokens, confidences, None, 0, forced, ids, chances)
        q = QRows.from_dense(np.array(rows, "<f4").tobytes(), VOCAB)
        return DraftReply(tokens, q=SparseRows(q.lengths, q.ids, q.probs), forced=forced)


class SimulatedModel:
    def __init__(self, server, network, client, pass_s, timeout_s):
        self._server = server
        self._network = network
        self._client = client
        self._pass_s = pass_s
        self._timeout_s = timeout_s

    async def run(self, requests):
        def serve(reply):
            if not self._server.up:
                reply(RESET)
                return
            passes = [request for request in requests if isinstance(request, PassRequest)]
            rows = sum(len(r.tokens) + len(getattr(r, "draft", ())) for r in passes)
            rows += sum(len(getattr(r, "branches", ())) for r in passes)
            rows += sum(r.m for r in passes if isinstance(r, DecodeRequest))
            replies = self._server.run(requests)
            answered = [] if isinstance(replies, NoAnswer) else replies
            steps = max((len(r.emitted) for r in answered if isinstance(r, DecodeReply)), default=1)
            # Like Triton, the server runs one batch at a time.
            start = max(self._network.loop.time(), self._server.busy_until)
            step_s = rows and self._pass_s * max(1, rows / FREE_ROWS)
            self._server.busy_until = start + steps * step_s
            self._server.busy_s += self._server.busy_until - start
            self._network.loop.call_at(self._server.busy_until, reply, replies)

        triton = f"triton of {self._client}"
        replies = await self._network.call(self._client, triton, serve, self._timeout_s)
        if isinstance(replies, NoAnswer):
            raise replies
        return replies
