"""Answers requests in the target's tokens with a model that has other tokens.

Each session's text is tokenised again for the draft model, and each draft again for the target. A
draft is only a guess that the target checks, so a poor translation costs speed and nothing else.

The model's distributions are over the wrong tokens, so it always drafts greedily. Under rule 2, q
then gives each drafted token a probability of 1, which is as exact as any other q.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sdcp_models.backends.runner import LoadedModel
from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.engine.engine import Engine
from sdcp_models.interface.features import RULE_FEATURES
from sdcp_models.interface.hashes import PrefixHash
from sdcp_models.interface.messages import (
    SAMPLING,
    AdoptReply,
    AdoptRequest,
    Done,
    DraftReply,
    DraftRequest,
    ExtendRequest,
    InfoReply,
    Miss,
    PrepareRequest,
    Refusal,
    Reply,
    Request,
    SaveReply,
    SaveRequest,
    SparseRows,
    VerifyRequest,
)
from sdcp_models.kv.block_tables import SessionTokens
from sdcp_models.text_drafting.translation import Settled, Translation


@dataclass(slots=True)
class _Session(SessionTokens):
    """A session's text in both vocabularies. `tokens` are the target's, with any draft last."""

    text: bytes = b""
    tokens_in_text: int = 0
    settled: Settled = field(default_factory=Settled)
    forgotten: int = 0
    """The number of leading tokens that were dropped to fit the draft model's context."""
    in_kv: list[int] = field(default_factory=list)


class TextDrafter:
    def __init__(self, target: Checkpoint, own: Checkpoint, model: LoadedModel) -> None:
        self._engine = Engine(model)
        self._context = model.context
        self._translation = Translation(target, own)
        self._tokenizer = bytes.fromhex(target.tokenizer_digest())
        self._vocabulary = target.vocabulary_digest()
        self._sessions: dict[str, _Session] = {}

    def execute(self, requests: Sequence[Request | Refusal]) -> list[Reply]:
        return [reply for part in _each_session_once(requests) for reply in self._run(part)]

    def _run(self, requests: list[Request | Refusal]) -> list[Reply]:
        translated = list(map(self._translate, requests))
        answers = iter(self._engine.execute([t for t in translated if isinstance(t, Request)]))
        replies = [
            self._translate_back(request, own, next(answers)) if isinstance(own, Request) else own
            for request, own in zip(requests, translated, strict=True)
        ]
        self._sessions = {n: s for n, s in self._sessions.items() if self._engine.has_session(n)}
        return replies

    def _translate(self, request: Request | Refusal) -> Request | Reply:
        """Return the request in the draft model's tokens, or a reply that needs no model."""
        match request:
            case VerifyRequest() | PrepareRequest() | DraftRequest(processors=str()):
                return Refusal("A model that drafts through text only drafts, with no processors.")
            case SaveRequest():
                return SaveReply(b"")
            case AdoptRequest() if request.kv:
                return Refusal("This engine takes no pages.")
            case AdoptRequest():
                return AdoptReply(request.keep)
            case ExtendRequest() | DraftRequest():
                return self._translate_pass(request)
        return request

    def _translate_pass(self, request: ExtendRequest | DraftRequest) -> Request | Reply:
        target, own = self._translation.target, self._translation.own
        hint = request.hint if isinstance(request, DraftRequest) else []
        if (highest := max(request.tokens + hint)) >= target.vocab:
            return Refusal(f"Token {highest} is outside the vocabulary of {target.vocab}.")
        if (session := self._advance(request)) is None:
            return Miss()
        tokens = self._window(session, self._translation.read(session.text, session.settled))
        keep = _common_length(session.in_kv, tokens[:-1])
        # A pass that raises leaves the KV at `keep`.
        del session.in_kv[keep:]
        position = request.session, keep, PrefixHash().of(tokens, keep), tokens[keep:]
        if isinstance(request, ExtendRequest):
            return ExtendRequest(*position, request.scope)
        return DraftRequest(
            *position,
            request.scope,
            m=request.m,
            stop=self._translation.own_stop,
            confidence_floors=request.confidence_floors,
            hint=own.encode(target.decode(hint)),
        )

    def _advance(self, request: ExtendRequest | DraftRequest) -> _Session | None:
        """Roll the session back and extend it, or return None if it lacks the request's prefix."""
        if not request.keep:
            self._sessions[request.session] = _Session(request.scope)
        session, keep = self._sessions.get(request.session), request.keep
        if not session or (keep and not session.holds(request)):
            return None
        if keep < session.tokens_in_text:
            session.text, session.tokens_in_text = b"", 0
        session.tokens[keep:] = request.tokens
        session.text += self._translation.target.decode(session.tokens[session.tokens_in_text :])
        session.tokens_in_text = len(session.tokens)
        return session

    def _window(self, session: _Session, tokens: list[int]) -> list[int]:
        """Return the tokens that fit. A long text is cut to half the context, so cuts are rare."""
        if not 0 < len(tokens) - session.forgotten <= self._context * 15 // 16:
            session.forgotten = max(0, len(tokens) - self._context // 2)
        return tokens[session.forgotten :]

    def _translate_back(self, request: Request | Refusal, own: Request, reply: Reply) -> Reply:
        if isinstance(reply, InfoReply):
            return replace(
                reply,
                tokenizer=self._tokenizer,
                vocabulary=self._vocabulary,
                vocab=self._translation.target.vocab,
                context=reply.pool_tokens,
                page_bytes=0,
                features=RULE_FEATURES,
            )
        if not isinstance(own, ExtendRequest | DraftRequest) or isinstance(reply, Miss | Refusal):
            return reply
        session = self._sessions[own.session]
        session.in_kv += own.tokens
        if not (isinstance(request, DraftRequest) and isinstance(reply, DraftReply)):
            return Done()
        session.in_kv += reply.tokens[:-1]
        # A proposal may not be empty, and a wrong token costs the verifier next to nothing.
        draft = self._translation.write(reply.tokens)[: request.m] or request.tokens[-1:]
        session.tokens += draft[:-1]
        return DraftReply(draft, q=SparseRows.one_hot(draft) if request.rule == SAMPLING else None)


def _each_session_once(requests: Sequence[Request | Refusal]) -> Iterator[list[Request | Refusal]]:
    """Split a batch wherever a session repeats, as its next request depends on its last reply."""
    part: dict[object, Request | Refusal] = {}
    for index, request in enumerate(requests):
        if (name := getattr(request, "session", index)) in part:
            yield list(part.values())
            part = {}
        part[name] = request
    yield list(part.values())


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differs[0]) if len(differs) else length
