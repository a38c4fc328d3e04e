"""Turns a request into the sessions that will answer it.

This is all the work that grows with a request's body, so it runs on a worker thread.
"""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from sdcp.frontend.answer.metadata import AnswerMetadata
from sdcp.frontend.catalogue.served_models import ServedModel
from sdcp.frontend.catalogue.target import max_new_tokens
from sdcp.frontend.dialects.openai.fields import ChatRequest, CompletionRequest, SdcpOptions
from sdcp.frontend.errors import ApiError
from sdcp.frontend.formats.parser import END_THINK, THINK, ReplyFormat
from sdcp.frontend.grammar.building import Grammar
from sdcp.frontend.prompt.tokenizing import check_token_ids, text_tokens, tokenize
from sdcp.frontend.request.tools import AllowedCalls
from sdcp.frontend.sessions.contracts import default_contract
from sdcp.frontend.sessions.shards import Shards
from sdcp.frontend.tenants.access import ANYONE, Caller, author, ownership, scope, tenant_mark
from sdcp.protocol.extensions.resources import SessionRequest
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.messages import Options
from sdcp.runtime.node import Node

Request = ChatRequest | CompletionRequest

_END_OF_PROMPT_TOKENS = 32  # enough to hold an empty block of reasoning


@dataclass(frozen=True, slots=True)
class Conventions:
    """What the operator has chosen for every request."""

    share_across_keys: bool = False
    separate_reasoning: bool = True


@dataclass(frozen=True, slots=True)
class Plan:
    model: ServedModel
    metadata: AnswerMetadata
    sessions: list[SessionRequest]
    stream: bool
    grammar: Grammar | None
    """It has yet to be checked."""

    def with_attachment(self, attachment: bytes) -> Self:
        first, *others = self.sessions
        return replace(
            self, sessions=[first.model_copy(update={"attachment": attachment}), *others]
        )


class Planner:
    def __init__(
        self, node: Node, model: ServedModel, shards: Shards, conventions: Conventions
    ) -> None:
        self._node = node
        self._model = model
        self._vocabulary = model.vocabulary
        self._target = model.target
        self._shards = shards
        self._conventions = conventions

    def plan(self, request: Request, caller: Caller, response: bool = False) -> Plan:
        """`response` says that the request stands for one to the Responses API."""
        request = self._model.defaults.fill(request)
        self._check_fields(request)
        target, vocabulary = self._target.require(), self._vocabulary
        calls = request.allowed_calls() if isinstance(request, ChatRequest) else None
        prompts = tokenize(request, vocabulary, max(target.contexts))
        reply = self._reply_format(request, prompts[0], calls)
        grammar = vocabulary.grammars.build(request, calls, reply)
        if grammar and request.ignore_eos:
            raise grammar.refusal("with ignore_eos, the answer could not end.")
        options = self._options(request, caller, grammar, max(target.contexts))
        sharer = ANYONE if self._conventions.share_across_keys else caller
        own_scope = scope(sharer, request.cache_salt, request.end_user())
        default_limit = request.default_token_limit or self._model.defaults.token_limit
        limits = [
            max_new_tokens(target.contexts, len(prompt), request.token_limit(), default_limit)
            for prompt in prompts
        ]
        context = max(len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True))
        digests = target.digest, self._target.tokenizer
        model = target.identity or target.digest, digests[1]
        first_session = self._shards.new_session(model, context, own_scope, prompts[0])
        metadata = self._metadata(request, caller, first_session, len(prompts)).with_members(
            unstored=request.store is False,
            response=response,
            reply=None if reply == ReplyFormat() else reply,
        )
        stop_tokens = self._stop_tokens(request)
        sessions = []
        for index, session in enumerate(metadata.sessions()):
            prompt = prompts[index // request.n]
            contract = default_contract(
                *digests,
                max_new=limits[index // request.n],
                stop=stop_tokens,
                sampling=request.sampling(index % request.n),
                speculate=request.sdcp.speculate,
                scope=own_scope,
                has_prediction=options.prediction is not None,
                drafter=self._drafter(request.sdcp),
            )
            if request.min_tokens > contract.max_new:
                message = f"min_tokens is over this answer's limit of {contract.max_new} tokens."
                raise ApiError(400, message, "min_tokens")
            sessions.append(
                SessionRequest(
                    session=session,
                    contract=contract,
                    identity=target.identity,
                    prompt=prompt,
                    speculate=request.sdcp.speculate,
                    options=options,
                    stored=request.sdcp.background if request.store is None else request.store,
                    memo=None if index else codec.encode(metadata),
                    group=metadata.first_session if request.choices() > 1 else None,
                )
            )
        return Plan(self._model, metadata, sessions, request.stream, grammar)

    def _check_fields(self, request: Request) -> None:
        """The faults that take more than one field to see, or the model's vocabulary."""
        vocabulary = self._vocabulary
        of_a_chat = (
            (request.allowed_calls, request.prompt_ending)
            if isinstance(request, ChatRequest)
            else ()
        )
        ApiError.raise_together(
            partial(self._check_choices, request.choices()),
            partial(self._drafter, request.sdcp),
            *of_a_chat,
            request.alternatives,
            request.token_limit,
            partial(request.processors, None),
            partial(check_token_ids, list(map(int, request.logit_bias)), vocabulary, "logit_bias"),
            partial(check_token_ids, request.stop_token_ids, vocabulary, "stop_token_ids"),
        )

    def _check_choices(self, choices: int) -> None:
        if choices > (limit := self._node.limits.choices):
            message = f"The request asks for {choices} choices, and the limit is {limit}."
            raise ApiError(400, message, "n")

    def _drafter(self, options: SdcpOptions) -> bytes | None:
        """The digest of the draft model that is asked for. While that one is down, none drafts."""
        if not (options.drafter and self._target.ready):
            return None
        if not options.speculate:
            raise ApiError(400, "sdcp.drafter needs sdcp.speculate to be true.", "sdcp.drafter")
        digest = self._target.draft_names.get(options.drafter, options.drafter)
        if digest not in self._target.known_draft_models:
            message = "sdcp.drafter names no draft model of this server. /v1/models lists them."
            raise ApiError(400, message, "sdcp.drafter")
        return bytes.fromhex(digest)

    def _reply_format(
        self, request: Request, prompt: list[int], calls: AllowedCalls | None
    ) -> ReplyFormat:
        template = self._vocabulary.chat_template
        if not (template and isinstance(request, ChatRequest)):
            return ReplyFormat()
        end = b"".join(map(self._vocabulary.bytes_of, prompt[-_END_OF_PROMPT_TOKENS:]))
        reasoning = template.reasoning_after(end.decode(errors="replace"))
        if request.continue_final_message:
            begun = request.messages[-1].content or ""
            is_open = template.reasoning_after("") and begun.rfind(THINK) > begun.rfind(END_THINK)
            reasoning = "open" if is_open else None
        reasoning = reasoning if self._conventions.separate_reasoning else None
        if not (calls and (form := template.call_format)):
            return ReplyFormat(reasoning=reasoning)
        names = None if form.opener else [function.name for function in calls.functions]
        return ReplyFormat(reasoning=reasoning, calls=form.name, names=names)

    def _options(
        self, request: Request, caller: Caller, grammar: Grammar | None, context: int
    ) -> Options:
        expected = request.prediction.content if request.prediction else ""
        prediction = None
        if expected:
            prediction = text_tokens(expected, self._vocabulary, context, "prediction", False)
        alternatives = request.alternatives()
        is_echoed = isinstance(request, CompletionRequest) and request.echo
        labels = None if request.store is False else request.user_labels()
        return Options(
            logprobs=alternatives,
            background=request.sdcp.background,
            processors=request.processors(grammar.text if grammar else None),
            prediction=prediction,
            prompt_logprobs=(is_echoed and alternatives is not None) or None,
            author=author(caller, labels) if labels else None,
            in_memory=request.stays_in_memory() or None,
            drafters=self._target.allowed_drafters,
            tenant=tenant_mark(caller),
        )

    def _metadata(
        self, request: Request, caller: Caller, first_session: bytes, prompts: int
    ) -> AnswerMetadata:
        metadata = AnswerMetadata(
            first_session=first_session,
            owner=ownership(caller, first_session),
            chat=isinstance(request, ChatRequest),
            model=self._model.name,
            created=int(time.time()),
            prompts=prompts,
            n=request.n,
            stop=request.stop,
            include_usage=request.stream_options.include_usage,
            continuous_usage=request.stream_options.continuous_usage_stats,
            token_ids=request.sdcp.token_ids,
            origins=request.sdcp.origins,
        ).with_members(special_tokens=not request.skip_special_tokens)
        if isinstance(request, ChatRequest):
            return metadata.with_members(continues=request.continue_final_message)
        echo = "alone" if request.max_tokens == 0 else "before"
        return metadata.with_members(echo=request.echo and echo)

    def _stop_tokens(self, request: Request) -> list[int]:
        """A special token has no text, so one that is named in `stop` must stop by its id."""
        vocabulary = self._vocabulary
        named = {vocabulary.special[text] for text in request.stop if text in vocabulary.special}
        own = () if request.ignore_eos else vocabulary.stop_tokens
        return sorted(named.union(own, request.stop_token_ids))
