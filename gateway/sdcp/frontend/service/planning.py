"""Turns a neutral request into the sessions that will answer it.

The work here grows with the size of the request, so it runs on a worker thread.
"""

import time
from dataclasses import dataclass, replace
from functools import partial

from sdcp.frontend.answer.metadata import AnswerMetadata
from sdcp.frontend.catalogue.served_models import ServedModel
from sdcp.frontend.catalogue.target import max_new_tokens
from sdcp.frontend.errors import ApiError
from sdcp.frontend.grammar.building import Grammar
from sdcp.frontend.model_formats.description import first_marker
from sdcp.frontend.model_formats.parser import ReplyFormat
from sdcp.frontend.prompt.quoting import quotable
from sdcp.frontend.prompt.tokenizing import check_token_ids, text_tokens, tokenize
from sdcp.frontend.request.body import Json
from sdcp.frontend.request.conversation import Conversation
from sdcp.frontend.request.generation import GenerationRequest
from sdcp.frontend.request.sampling import SamplingParams
from sdcp.frontend.sessions.contracts import default_contract
from sdcp.frontend.sessions.shards import Shards
from sdcp.frontend.tenants.access import ANYONE, Caller, author, ownership, scope, tenant_mark
from sdcp.protocol.extensions.resources import MAX_MEMO_BYTES, SessionRequest
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.messages import Options, Processors


@dataclass(frozen=True, slots=True)
class Conventions:
    """The operator's settings that apply to every request."""

    share_across_keys: bool = False
    separate_reasoning: bool = True


@dataclass(frozen=True, slots=True)
class Plan:
    model: ServedModel
    metadata: AnswerMetadata
    sessions: list[SessionRequest]
    stream: bool
    grammar: Grammar | None
    """The sessions' grammar, which has not yet been checked by compiling it."""


@dataclass(frozen=True, slots=True)
class Planner:
    model: ServedModel
    shards: Shards
    conventions: Conventions
    max_choices: int

    def plan(self, request: GenerationRequest, caller: Caller, id_prefix: str) -> Plan:
        model, vocabulary = self.model, self.model.vocabulary
        asked = request.max_tokens or request.default_max_tokens
        params = model.defaults.fill(request.sampling, asked)
        request = replace(request, sampling=params)
        chat = request.prompt if isinstance(request.prompt, Conversation) else None
        self._check(request, chat)
        target, calls = model.target.require(), chat.allowed_calls() if chat else None
        prompts, reply = tokenize(request.prompt, vocabulary, max(target.contexts))
        budget = self._reasoning_budget(chat, reply)
        if not self.conventions.separate_reasoning:
            reply = reply.with_reasoning_as_text()
        if chat and calls and self._may_stop_without_an_answer(chat, reply, params):
            calls = replace(calls, must_be_enforced=True)
        grammar = vocabulary.grammars.build(request.constraints, calls, reply)
        if grammar and params.ignore_eos:
            raise grammar.refusal("with ignore_eos, the answer could not end.")
        processors = params.processors(grammar.text if grammar else None, budget)
        options = self._options(request, caller, processors, max(target.contexts))
        if chat and request.speculate:
            room = max(target.contexts) - len(prompts[0])
            options = options.model_copy(
                update={"quotable": quotable(chat, reply, vocabulary, room)}
            )
        sharer = ANYONE if self.conventions.share_across_keys else caller
        own_scope = scope(sharer, request.cache_salt, request.end_user)
        default_limit = request.default_max_tokens or model.defaults.token_limit
        limits = [
            max_new_tokens(target.contexts, len(prompt), request.max_tokens, default_limit)
            for prompt in prompts
        ]
        if short := [limit for limit in limits if limit < params.min_tokens]:
            message = f"min_tokens is over this answer's limit of {short[0]} tokens."
            raise ApiError(400, message, "min_tokens")
        context = max(len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True))
        tokenizer = model.target.tokenizer
        digests = target.identity or target.digest, tokenizer
        first_session = self.shards.new_session(digests, context, own_scope, prompts[0])
        metadata = AnswerMetadata(
            id_prefix=id_prefix,
            first_session=first_session,
            owner=ownership(caller, first_session),
            model=model.name,
            created=int(time.time()),
            prompts=len(prompts),
            n=request.n,
            stop=params.stop,
            starts_a_text=bool(chat and not chat.continue_final_message),
            notes=request.notes,
            reply=None if reply == ReplyFormat() else reply,
            special_tokens=not params.skip_special_tokens or None,
            echo=request.echo,
            unstored=request.store is False or None,
        )
        if len(memo := codec.encode(metadata)) > MAX_MEMO_BYTES:
            message = (
                f"The names of the tools and their parameters take over {MAX_MEMO_BYTES} bytes."
            )
            raise ApiError(400, message, "tools")
        stop_tokens, drafter = self._stop_tokens(params), self._drafter(request)
        sessions = [
            SessionRequest(
                session=session,
                contract=default_contract(
                    target.digest,
                    tokenizer,
                    max_new=limits[index // request.n],
                    stop=stop_tokens,
                    sampling=params.for_contract(index % request.n),
                    speculate=request.speculate,
                    scope=own_scope,
                    has_prediction=options.prediction is not None,
                    drafter=drafter,
                    has_tools=calls is not None,
                ),
                identity=target.identity,
                prompt=prompts[index // request.n],
                speculate=request.speculate,
                options=options,
                stored=request.background if request.store is None else request.store,
                memo=None if index else memo,
                attachment=request.attachment() if request.attachment and not index else None,
                group=first_session if request.choices > 1 else None,
            )
            for index, session in enumerate(metadata.sessions())
        ]
        return Plan(model, metadata, sessions, request.stream, grammar)

    def _check(self, request: GenerationRequest, chat: Conversation | None) -> None:
        """Refuse a request whose fields conflict with each other or with the vocabulary."""
        params, vocabulary = request.sampling, self.model.vocabulary
        ApiError.raise_together(
            partial(self._check_choices, request.choices),
            partial(self._drafter, request),
            *((chat.allowed_calls, chat.prompt_ending) if chat else ()),
            *request.checks,
            partial(params.processors, None),
            partial(check_token_ids, list(map(int, params.logit_bias)), vocabulary, "logit_bias"),
            partial(check_token_ids, params.stop_token_ids, vocabulary, "stop_token_ids"),
        )

    def _check_choices(self, choices: int) -> None:
        if choices > (limit := self.max_choices):
            message = f"The request asks for {choices} choices, and the limit is {limit}."
            raise ApiError(400, message, "n")

    def _drafter(self, request: GenerationRequest) -> bytes | None:
        """Return the digest of the draft model that the request names, and refuse unknown ones."""
        target = self.model.target
        if not (request.drafter and target.ready):
            return None
        if not request.speculate:
            raise ApiError(400, "sdcp.drafter needs sdcp.speculate to be true.", "sdcp.drafter")
        digest = target.draft_names.get(request.drafter, request.drafter)
        if digest not in target.known_draft_models:
            message = "sdcp.drafter names no draft model of this server. /v1/models lists them."
            raise ApiError(400, message, "sdcp.drafter")
        return bytes.fromhex(digest)

    def _may_stop_without_an_answer(
        self, chat: Conversation, reply: ReplyFormat, params: SamplingParams
    ) -> bool:
        """Return whether a grammar must lead the model from an empty list of calls to an answer."""
        form, can_be_led = reply.format.calls, self.model.vocabulary.grammars.are_supported
        is_due = chat.turns[-1].role == "tool" and not params.ignore_eos
        return bool(form and form.after_none and is_due and can_be_led)

    def _reasoning_budget(self, chat: Conversation | None, reply: ReplyFormat) -> Json | None:
        """Return the members of the logits processors that limit reasoning, if it has a limit."""
        reasoning = reply.format.reasoning
        if not (chat and chat.thinking.budget and reasoning and reply.starts_in == "reasoning"):
            return None
        end = self.model.vocabulary.backend.token_to_id(first_marker(reasoning.close[0]))
        if end is None:
            message = "A budget for reasoning is not supported, as no one token ends this model's."
            raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")
        # Given the marker without its line ends, a model tends to reason on in its answer.
        closing = self.model.vocabulary.encode(reasoning.close[0], add_special_tokens=False)
        return {
            "reasoning_tokens": chat.thinking.budget,
            "reasoning_end": end,
            "reasoning_close": closing,
        }

    def _options(
        self,
        request: GenerationRequest,
        caller: Caller,
        processors: Processors | None,
        context: int,
    ) -> Options:
        vocabulary, prediction = self.model.vocabulary, None
        if request.prediction:
            prediction = text_tokens(request.prediction, vocabulary, context, "prediction", False)
        labels, is_unstored = [request.cache_salt, *request.end_user], request.store is False
        return Options(
            logprobs=request.logprobs,
            background=request.background,
            processors=processors,
            prediction=prediction,
            prompt_logprobs=bool(request.echo and request.logprobs is not None) or None,
            author=author(caller, labels) if any(labels) and not is_unstored else None,
            in_memory=request.in_memory or is_unstored or None,
            drafters=self.model.target.allowed_drafters,
            tenant=tenant_mark(caller),
        )

    def _stop_tokens(self, params: SamplingParams) -> list[int]:
        """Return the stop token ids, with special tokens named in `stop`, which have no text."""
        vocabulary = self.model.vocabulary
        named = {vocabulary.special[text] for text in params.stop if text in vocabulary.special}
        own = () if params.ignore_eos else vocabulary.stop_tokens
        return sorted(named.union(own, params.stop_token_ids))
