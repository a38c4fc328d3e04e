"""Starts the answer to a request, and finds one again by its id."""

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
from sdcp.frontend.reader import SessionReader, retry
from sdcp.frontend.recent import RecentAnswers
from sdcp.frontend.requests import ChatRequest, CompletionRequest, Prompt
from sdcp.frontend.stopwatch import Stopwatch
from sdcp.frontend.vocabulary import Vocabulary
from sdcp.protocol import codec
from sdcp.protocol.extensions import SessionRequest
from sdcp.protocol.identity import SESSION_ID_BYTES, parse_session_id
from sdcp.protocol.messages import StatusRole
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
        tokenizer: bytes,
        share_across_keys: bool,
    ) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.routers = Routers(node.transport, node.routers, node.timing.call_timeout_s)
        self.target: tuple[bytes, int] | None = None  # the model's digest and context
        self.recent = RecentAnswers(node.timing.retention_s)
        self._node = node
        self._share_across_keys = share_across_keys
        self._tokenizer = tokenizer

    async def find_target(self) -> None:
        verifiers = [
            (status.model, status.context)
            for status in await self.routers.instances()
            if status.role == StatusRole.VERIFIER and status.tokenizer == self._tokenizer
            if status.model and status.context
        ]
        # The model in use stays while any verifier has it, and through a gap with none at all.
        current = [found for found in verifiers if self.target and found[0] == self.target[0]]
        self.target = max(current or verifiers, default=self.target)

    def known_target(self) -> tuple[bytes, int]:
        if self.target is None:
            raise ApiError(503, "No verifier with this model's tokenizer has come up yet.")
        return self.target

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model):
            message = f"This server has one model, {self.model}."
            raise ApiError(404, message, "model", "model_not_found")

    async def start(self, request: Request, caller: bytes) -> Answer:
        asked_at = now()
        self.check_model(request.model)
        if (choices := request.choices()) > (limit := self._node.limits.choices):
            message = f"The request asks for {choices} choices, and the limit is {limit}."
            raise ApiError(400, message, "n")
        prompts = await asyncio.to_thread(self._prompts, request)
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
        shared = scope(ANYONE if self._share_across_keys else caller, request.cache_salt)
        sessions = [
            self._session(request, shared, session, prompts[index // request.n], index % request.n)
            for index, session in enumerate(metadata.sessions())
        ]
        if len(sessions) > 1:
            sessions = [session.model_copy(update={"group": first_session}) for session in sessions]
        sessions[0] = sessions[0].model_copy(update={"memo": codec.encode(metadata)})
        answer = self._answer(metadata, sessions)
        await answer.create()
        self.recent.note(metadata, caller)
        metrics.prompt_tokens.inc(answer.prompt_tokens)
        for choice in answer.choices:
            choice.stopwatch = Stopwatch(asked_at)
        return answer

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
        if not (
            metadata and metadata.id == answer_id and first.contract.tokenizer == self._tokenizer
        ):
            raise NotFound("the session is not an answer's first")
        if not hmac.compare_digest(metadata.owner, ownership(caller, first.session)):
            raise NotFound("the answer has another owner")
        return metadata, first

    async def _recall(self, session: bytes) -> SessionRequest:
        return await retry(partial(self.routers.recall, session), self._node.timing.stall_s)

    def _answer(self, metadata: AnswerMetadata, sessions: list[SessionRequest]) -> Answer:
        readers = [SessionReader(self._node, self.routers, session) for session in sessions]
        words = self.vocabulary
        return Answer(
            metadata, readers, words.reply_bytes if metadata.chat else words.continuation_bytes
        )

    def _prompts(self, request: Request) -> list[list[int]]:
        if isinstance(request, CompletionRequest):
            return list(map(self._tokens, request.prompt))
        a_token = self.vocabulary.longest_token  # which even an empty message takes
        characters = sum(max(len(message.content), a_token) for message in request.messages)
        self._check_characters(characters, "messages")
        return [self.vocabulary.encode_chat([m.for_template() for m in request.messages])]

    def _tokens(self, prompt: Prompt) -> list[int]:
        if not prompt:
            raise ApiError(400, "The prompt is empty.", "prompt")
        if isinstance(prompt, str):
            self._check_characters(len(prompt), "prompt")
            return self.vocabulary.encode(prompt)
        if min(prompt) < 0 or max(prompt) >= self.vocabulary.size:
            raise ApiError(400, f"Token ids run from 0 to {self.vocabulary.size - 1}.", "prompt")
        return prompt

    def _check_characters(self, count: int, place: str) -> None:
        """Tokenizing megabytes would take seconds."""
        _, context = self.known_target()
        if (fewest := count // self.vocabulary.longest_token) >= context:
            raise _too_long(f"at least {fewest}", context, place)

    def _stop_tokens(self, request: Request) -> list[int]:
        """A special token has no text, so one that is named in `stop` must stop by its id."""
        special = self.vocabulary.special
        named = {special[text] for text in request.stop if text in special}
        return sorted(named.union(() if request.ignore_eos else self.vocabulary.stop_tokens))

    def _session(
        self, request: Request, shared: bytes, session: bytes, prompt: list[int], sample: int
    ) -> SessionRequest:
        target, context = self.known_target()
        if (room := context - len(prompt)) < 1:
            place = "messages" if isinstance(request, ChatRequest) else "prompt"
            raise _too_long(str(len(prompt)), context, place)
        contract = default_contract(
            target,
            self._tokenizer,
            max_new=min(request.token_limit() or room, room),
            stop=self._stop_tokens(request),
            sampling=request.sampling(sample),
            speculate=request.sdcp.speculate,
            scope=shared,
        )
        return SessionRequest(
            session=session,
            contract=contract,
            prompt=prompt,
            speculate=request.sdcp.speculate,
            options=request.options(),
        )


def no_such_answer(node: Node) -> ApiError:
    """Another's answer is refused in the same words as one that does not exist."""
    message = (
        "There is no such answer for this API key. "
        f"One is kept for {node.timing.retention_s:g} seconds after it ends."
    )
    return ApiError(404, message, code="answer_not_found")


def _too_long(tokens: str, context: int, place: str) -> ApiError:
    message = (
        f"The prompt has {tokens} tokens, and the context holds {context}, the answer included."
    )
    return ApiError(400, message, place, "context_length_exceeded")


def _first_session(answer_id: str, chat: bool) -> bytes:
    try:
        return parse_session_id(answer_id.removeprefix(id_prefix(chat)))
    except ValueError:
        raise NotFound("not an answer's id") from None
