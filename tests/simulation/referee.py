"""Checks safety at every write to the store and every response that leaves a verifier.

It keeps its own account of each log, and shares no logic with the roles but the codec.
"""

from dataclasses import dataclass, field

from sdcp.protocol.rules.draws import noise_keys
from sdcp.protocol.stored.packing import Packed, decode_value, unpack
from sdcp.protocol.stored.records import Failure, Fence, Opening, Round, epoch_of
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.digests import extend_digest, prompt_digest
from sdcp.protocol.wire.identifiers import parse_session_id
from sdcp.protocol.wire.messages import CLOSED, Action, Assignment, Output, SessionOpen, Verdict
from tests.simulation.fakes.models import (
    PLAIN_SAMPLING,
    TWIN,
    ToyProcessor,
    distribution,
    greedy,
    logprob,
    noisy_pick,
)


class Violation(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


def processor_of(opening):
    """`opening` is anything with a contract, a prompt and options."""
    if (own := opening.options.processors) is None:
        return None
    numbers = own.frequency_penalty or 0, own.logit_bias or {}, own.min_tokens or 0
    return ToyProcessor(len(opening.prompt), *numbers, opening.contract.stop, own.grammar)


def engine_features_for(options):
    needs = {
        "logits-processors": options.processors,
        "grammar": options.processors and options.processors.grammar,
        "prompt-logprobs": options.prompt_logprobs,
    }
    return {name for name, is_needed in needs.items() if is_needed}


@dataclass
class Log:
    session: bytes
    epoch: int
    began_on_twin: bool = False
    opening: Opening | None = None
    digest: bytes = b""
    values: list = field(default_factory=list)
    records: list = field(default_factory=list)
    folded: bool = False
    tokens: list = field(default_factory=list)
    verdicts: list = field(default_factory=list)
    policies: list = field(default_factory=list)
    ending: Action | None = None

    @property
    def model(self):
        return TWIN if self.began_on_twin else self.opening.contract.target

    def must_be_greedy(self, round_):
        begun = [policy.sampling for policy in self.policies if policy.from_round <= round_]
        sampling = self.opening.contract.sampling
        if begun:
            return begun[-1].top_k == 1
        return sampling is None or sampling.temperature_milli == 0


class Referee:
    def __init__(self):
        self.logs = {}
        self.twins = set()  # the URIs of the verifiers that run TWIN
        self.opens = []
        self.assignments = []

    def on_request(self, request, server):
        if request.path == "assignments":
            self.assignments.append(codec.decode(Assignment, request.body))
        elif request.path == "sessions" and b"commit_log" in request.body:
            self.opens.append(codec.decode(SessionOpen, request.body))
            lacking = engine_features_for(self.opens[-1].options) - set(server.features)
            log = self.logs.get(self.opens[-1].session)
            is_only_read = log and log.ending and not log.opening.options.prompt_logprobs
            require(
                is_only_read or not lacking,
                f"a session was sent to a verifier that lacks {sorted(lacking)}",
            )

    def on_put(self, key, value):
        kind, name, *number = key.split("/")[3:]
        if kind == "fences":
            self._on_fence(parse_session_id(name), codec.decode(Fence, value))
        elif kind == "records" and number == ["folded"]:
            self._on_fold(self.logs[parse_session_id(name)], codec.decode(Packed, value))
        elif kind == "records":
            self._on_record(self.logs[parse_session_id(name)], int(number[0]), value)

    def on_verifier_response(self, request, response):
        if response.status != 200:
            return
        if request.path == "proposals":
            verdict = codec.decode(Verdict, response.body)
            logged = self.logs[verdict.session].verdicts[verdict.round - 1 : verdict.round]
            require(logged, "a verdict was released before its append")
            require(logged == [verdict], "a verdict differs from the one in the log")
        elif request.path.endswith("/output"):
            output = codec.decode(Output, response.body)
            log = self.logs[output.session]
            logged = log.tokens[output.start - 1 :][: len(output.tokens)]
            require(logged == output.tokens, "output was released before its append")
            if log.opening.options.logprobs is not None:
                text = log.opening.prompt + log.tokens
                first = len(log.opening.prompt) + output.start - 1
                expected = [
                    [logprob(text[:at], token, log.model)] for at, token in enumerate(logged, first)
                ]
                require([p.values for p in output.logprobs or []] == expected, "wrong logprobs")
            require(not output.final or output.finish == log.ending, "an early final output")
        elif request.path.endswith("/prompt-logprobs"):
            output = codec.decode(Output, response.body)
            log = self.logs[output.session]
            prompt = log.opening.prompt
            places = range(output.start, output.start + len(output.tokens))
            expected = [
                ([prompt[at]], [logprob(prompt[:at], prompt[at], log.model)]) for at in places
            ]
            given = [(place.ids, place.values) for place in output.logprobs]
            require(given == expected, "wrong logprobs for the prompt")

    def _on_fence(self, session, fence):
        is_twin = fence.owner in self.twins
        log = self.logs.setdefault(session, Log(session, epoch=0, began_on_twin=is_twin))
        require(log.ending or is_twin == log.began_on_twin, "an answer crossed to another identity")
        require(fence.epoch == log.epoch + 1, "a fence did not raise the epoch by one")
        log.epoch = fence.epoch

    def _on_fold(self, log, folded):
        require(log.ending or not log.opening.contract.max_new, "a running log was folded")
        whole = folded.opening, unpack(log.session, folded.opening, [folded])
        require(whole == (log.opening, log.records), "a fold changed the log")
        log.folded = True

    def _on_record(self, log, number, value):
        if log.folded and log.values[number : number + 1] == [value]:
            return  # A delayed copy of an append, which readers ignore.
        require(number == len(log.values), "a record was overwritten or skipped")
        log.values.append(value)
        if number == 0:
            log.opening = codec.decode(Opening, value)
            log.digest = prompt_digest(log.opening.contract, log.opening.prompt)
            return
        if isinstance(stored := decode_value(value), Packed):
            for record in unpack(log.session, log.opening, [*log.records, stored])[
                len(log.records) :
            ]:
                self._on_decoded(log, record)
        else:
            self._on_decoded(log, stored)

    def _on_decoded(self, log, record):
        log.records.append(record)
        require(epoch_of(record) == log.epoch, "a fenced verifier appended")
        require(log.ending is None, "a record follows the end")
        if isinstance(record, Round):
            self._on_round(log, record.verdict)
        elif isinstance(record, Failure):
            log.ending = Action.FAIL
        else:
            require(record.from_round > len(log.verdicts), "a policy reaches into the past")
            log.policies.append(record)

    def _on_round(self, log, verdict):
        contract, processor = log.opening.contract, processor_of(log.opening)
        require(verdict.round == len(log.verdicts) + 1, "rounds are not consecutive")
        require(verdict.emitted, "a round committed nothing")
        for token in verdict.emitted:
            require(not set(log.tokens[-1:]) & set(contract.stop), "a token follows a stop token")
            text = log.opening.prompt + log.tokens
            if log.must_be_greedy(verdict.round):
                expected = greedy(text, processor, log.model)
                cause = "the policy was not applied" if log.policies else "not the target's token"
                require(token == expected, cause)
            elif contract.rule == 65280:
                (key,) = noise_keys(contract.sampling.seed, len(log.tokens) + 1, 1)
                p = distribution(text, PLAIN_SAMPLING, processor=processor, model=log.model)
                require(token == noisy_pick(p, key), "not the token that the seed gives")
            elif processor:
                p = distribution(text, PLAIN_SAMPLING, processor=processor, model=log.model)
                require(p[token] > 0, "a token that the processors forbid")
            log.tokens.append(token)
        log.digest = extend_digest(log.digest, verdict.emitted)
        require((verdict.committed, verdict.digest) == (len(log.tokens), log.digest), "a bad chain")
        complete = len(log.tokens) == contract.max_new or log.tokens[-1] in contract.stop
        require(complete == (verdict.action == Action.FINISH), "the finish is misplaced")
        log.verdicts.append(verdict)
        log.ending = verdict.action if verdict.action in CLOSED else None
