"""Starts the answer to a request, and finds one again by its id.

A front end stores nothing. An answer's id is that of its first session, and the rest of what is
needed to render it is stored with that session, so any front end can serve any answer.
"""

import asyncio
import hmac
import time
from contextlib import suppress
from functools import partial

from sdcp import metrics
from sdcp.frontend.access import ANYONE, ownership, scope
from sdcp.frontend.answer import Answer
from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.contracts import default_contract
from sdcp.frontend.metadata import AnswerMetadata, id_prefix
from sdcp.frontend.pacing import Workers
from sdcp.frontend.prompts import tokenize
from sdcp.frontend.reader import SessionReader, retry
from sdcp.frontend.recent import RecentAnswers
from sdcp.frontend.requests import ChatRequest, CompletionRequest
from sdcp.frontend.stopwatch import Stopwatch
from sdcp.frontend.target import Target, TargetTracker, max_new_tokens
from sdcp.frontend.vocabulary import Vocabulary
from sdcp.protocol import codec
from sdcp.protocol.extensions import SessionRequest
from sdcp.protocol.identity import SESSION_ID_BYTES, parse_session_id
from sdcp.protocol.problems import NotFound
from sdcp.roles.node import Node, now
from sdcp.roles.rpc.peers import Routers

Request = ChatRequest | CompletionRequest


class AnswerService:
    def __init__(
        self,
        node: Node,
        model: str,
        vocabulary: Vocabulary,
        target: TargetTracker,
        share_across_keys: bool,
    ) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.routers = Routers(node.transport, node.routers, node.timing.call_timeout_s)
        self.target = target
        self.workers = Workers()
        self.recent = RecentAnswers(node.timing.retention_s)
        self._node = node
        self._share_across_keys = share_across_keys

    async def refresh_target(self) -> Target | None:
        """Ask a router which verifiers are up. The result is None if none of them is ours."""
        return self.target.observe(await self.routers.instances())

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model):
            message = f"This server has one model, {self.model}."
            raise ApiError(404, message, "model", "model_not_found")

    async def start(self, kind: type[Request], body: bytes, caller: bytes) -> tuple[Answer, bool]:
        """Create the sessions that a body asks for. Also says whether it asks for a stream."""
        asked_at = now()
        prepare = partial(self._prepare, kind, caller)
        metadata, sessions, stream = await self.workers.run(prepare, body)
        answer = self._answer(metadata, sessions)
        await answer.create()
        self.recent.note(metadata, caller)
        metrics.prompt_tokens.inc(answer.prompt_tokens)
        for choice in answer.choices:
            choice.stopwatch = Stopwatch(asked_at)
        return answer, stream

    def _prepare(
        self, kind: type[Request], caller: bytes, body: bytes
    ) -> tuple[AnswerMetadata, list[SessionRequest], bool]:
        """All the work that grows with the body. It runs on a worker thread."""
        request = kind.parse(body)
        self.check_model(request.model)
        if (choices := request.choices()) > (limit := self._node.limits.choices):
            message = f"The request asks for {choices} choices, and the limit is {limit}."
            raise ApiError(400, message, "n")
        target = self.target.require()
        prompts = tokenize(request, self.vocabulary, max(target.contexts))
        first_session = self._node.rng.randbytes(SESSION_ID_BYTES)
        metadata = AnswerMetadata(
            first_session=first_session,
            owner=ownership(caller, first_session),
            chat=isinstance(request, ChatRequest),
            model=self.model,
            created=int(time.time()),
            prompts=len(prompts),
            n=request.n,
            stop=request.stop,
            include_usage=request.stream_options.include_usage,
            continuous_usage=request.stream_options.continuous_usage_stats,
            token_ids=request.sdcp.token_ids,
            origins=request.sdcp.origins,
        )
        cache_scope = scope(ANYONE if self._share_across_keys else caller, request.cache_salt)
        sessions = [
            self._session(
                request, target, cache_scope, session, prompts[i // request.n], i % request.n
            )
            for i, session in enumerate(metadata.sessions())
        ]
        if len(sessions) > 1:
            sessions = [session.model_copy(update={"group": first_session}) for session in sessions]
        sessions[0] = sessions[0].model_copy(update={"memo": codec.encode(metadata)})
        return metadata, sessions, request.stream

    async def find(self, answer_id: str, chat: bool, caller: bytes) -> Answer:
        with suppress(NotFound):
            metadata, first = await self.owned(answer_id, chat, caller)
            others = await asyncio.gather(*map(self._recall, metadata.sessions()[1:]))
            answer = self._answer(metadata, [first, *others])
            await asyncio.gather(*(choice.reader.find() for choice in answer.choices))
            return answer
        raise no_such_answer(self._node)

    async def owned(
        self, answer_id: str, chat: bool, caller: bytes
    ) -> tuple[AnswerMetadata, SessionRequest]:
        """An answer's metadata and first session. Raises NotFound unless it is the caller's."""
        first = await self._recall(_first_session(answer_id, chat))
        metadata = codec.decode(AnswerMetadata, first.memo) if first.memo else None
        is_readable = first.contract.tokenizer == self.target.tokenizer
        if not (metadata and metadata.id == answer_id and is_readable):
            raise NotFound("the session is not an answer's first")
        if not hmac.compare_digest(metadata.owner, ownership(caller, first.session)):
            raise NotFound("the answer has another owner")
        return metadata, first

    async def _recall(self, session: bytes) -> SessionRequest:
        return await retry(partial(self.routers.recall, session), self._node.timing.stall_s)

    def _answer(self, metadata: AnswerMetadata, sessions: list[SessionRequest]) -> Answer:
        readers = [SessionReader(self._node, self.routers, session) for session in sessions]
        vocabulary = self.vocabulary
        token_bytes = vocabulary.reply_bytes if metadata.chat else vocabulary.continuation_bytes
        return Answer(metadata, readers, token_bytes)

    def _stop_tokens(self, request: Request) -> list[int]:
        """A special token has no text, so one that is named in `stop` must stop by its id."""
        special = self.vocabulary.special
        named = {special[text] for text in request.stop if text in special}
        return sorted(named.union(() if request.ignore_eos else self.vocabulary.stop_tokens))

    def _session(
        self,
        request: Request,
        target: Target,
        cache_scope: bytes,
        session: bytes,
        prompt: list[int],
        sample: int,
    ) -> SessionRequest:
        contract = default_contract(
            target.digest,
            self.target.tokenizer,
            max_new=max_new_tokens(
                target.contexts, len(prompt), request.token_limit(), request.default_token_limit
            ),
            stop=self._stop_tokens(request),
            sampling=request.sampling(sample),
            speculate=request.sdcp.speculate,
            scope=cache_scope,
        )
        return SessionRequest(
            session=session,
            contract=contract,
            prompt=prompt,
            speculate=request.sdcp.speculate,
            options=request.options(),
        )


def no_such_answer(node: Node) -> ApiError:
    """Another key's answer is refused in the same words as one that does not exist."""
    message = (
        "There is no such answer for this API key. "
        f"One is kept for {node.timing.retention_s:g} seconds after it ends."
    )
    return ApiError(404, message, code="answer_not_found")


def _first_session(answer_id: str, chat: bool) -> bytes:
    try:
        return parse_session_id(answer_id.removeprefix(id_prefix(chat)))
    except ValueError:
        raise NotFound("not an answer's id") from None
