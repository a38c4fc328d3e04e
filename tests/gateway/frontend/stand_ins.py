"""A small tokenizer, and a router and verifier that finish every session at once."""

import asyncio
from hashlib import sha256

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from sdcp.protocol.extensions.resources import Attachment, Instances, Location, SessionRequest
from sdcp.protocol.stored.catalogue import Catalogue
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.digests import extend_digest, prompt_digest
from sdcp.protocol.wire.identifiers import parse_session_id
from sdcp.protocol.wire.messages import Logprobs, Output, Status, StatusRole, Tally
from sdcp.runtime.ports import Response

URI = "https://stand-in.invalid"
TOKENIZER, WEIGHTS, OTHER_WEIGHTS = bytes(32), b"\x01" * 32, b"\xff" * 32
CONTEXT = 4096
LONGEST_TOKEN = "=" * 64
TEMPLATE = """\
{%- for message in messages %}
{%- if message.name %}{{ raise_exception("who is " + message.name) }}{% endif %}
{{- message.role }}: {{ message.content }}<end>{% endfor %}"""


def save_tokenizer(folder, template=TEMPLATE, special=(), added=()):
    """Byte-level BPE with some long tokens, and none of two digits."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([LONGEST_TOKEN, "the quick brown fox 日本語"], trainer)
    tokenizer.add_special_tokens([AddedToken("<end>", lstrip=True, rstrip=True), *special])
    tokenizer.add_tokens(list(added))
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    return folder


def verifier(model=WEIGHTS, context=CONTEXT, tokenizer=TOKENIZER, **facts):
    facts |= {"model": model, "tokenizer": tokenizer, "context": context}
    return Status(instance=URI, role=StatusRole.VERIFIER, load=0, queue=0, ttl_ms=1000, **facts)


def running(arithmetic, configuration=bytes(32), **facts):
    """A verifier that reports its identity."""
    identity = sha256(configuration + arithmetic.encode()).digest()
    facts |= {"identity": identity, "configuration": configuration}
    return verifier(arithmetic=arithmetic.split(), **facts)


class Backend:
    """A new session gives the tokens of `script`, at most `round_tokens` in each reply."""

    def __init__(self):
        self.verifiers = [verifier()]
        self.catalogue = Catalogue()
        self.sessions = {}
        self.deleted = []
        self.script = None
        self.round_tokens = 10**6
        self.cached = 0
        self.failure = self.failure_code = None
        self.committed = None
        """While this is set, no session has more tokens than that."""
        self.refusal = None
        self.has_waiting_reader = False
        self.suspended, self.resumed, self.cancelled = {}, set(), set()
        self._scripts = {}

    @property
    def last(self):
        return list(self.sessions.values())[-1]

    async def send(self, uri, request, timeout_s):
        match request.method, request.path.split("/"):
            case "GET", ["instances"]:
                reply = Instances(instances=self.verifiers, catalogue=self.catalogue.revision)
            case "GET", ["catalogue"]:
                reply = self.catalogue
            case "POST", ["sessions"]:
                if self.refusal:
                    return Response.of_problem(self.refusal)
                reply = self.create(codec.decode(SessionRequest, request.body))
            case "GET", ["sessions", name, *part]:
                reply = self.read(parse_session_id(name), part, int(request.query.get("from", 1)))
                if isinstance(reply, Output) and not (reply.tokens or reply.final):
                    self.has_waiting_reader = True
                    await asyncio.sleep(0.005)
            case "POST", ["sessions", name, "suspend"]:
                if counted := request.query.get("counted"):
                    self.suspended[parse_session_id(name)] = int(counted)
                return Response(204)
            case "POST", ["sessions", name, "resume"]:
                counted = self.suspended.pop(session := parse_session_id(name), None)
                self.resumed.add(session)
                reply = Location(session=session, epoch=1, verifier=URI, counted=counted)
            case "DELETE", ["sessions", name]:
                self.cancelled.add(parse_session_id(name))
                return Response(204)
            case "DELETE", ["sessions", name, "stored"]:
                self.deleted.append(parse_session_id(name))
                return Response(204)
            case _:
                reply = None
        return Response(200, codec.encode(reply)) if reply else Response(404)

    def create(self, request):
        self.sessions[request.session] = request
        self._scripts[request.session] = self.script
        return Location(session=request.session, epoch=1, verifier=URI)

    def read(self, session, part, start):
        if (request := self.sessions.get(session)) is None or session in self.deleted:
            return None
        match part:
            case ["output"]:
                return self.output(request, start)
            case ["request"]:
                return request
            case ["attachment"]:
                return request.attachment and Attachment(attachment=request.attachment)
        at_rest, counted = session in self.suspended, self.suspended.get(session)
        return Location(session=session, epoch=1, verifier=URI, at_rest=at_rest, counted=counted)

    def output(self, request, start):
        limit, logprobs = request.contract.max_new, None
        whole = (self._scripts[request.session] or [40 + i % 50 for i in range(limit)])[:limit]
        is_held, whole = self.committed is not None, whole[: self.committed]
        tokens = whole[start - 1 :][: self.round_tokens]
        if (count := request.options.logprobs) is not None:
            values = [-1.0] * (1 + count)
            logprobs = [Logprobs(ids=[token, *range(count)], values=values) for token in tokens]
        return Output(
            session=request.session,
            epoch=1,
            start=start,
            tokens=tokens,
            final=start + len(tokens) > len(whole) and not is_held,
            busy=is_held,
            reason=self.failure,
            code=self.failure_code,
            committed=len(whole),
            digest=extend_digest(prompt_digest(request.contract, request.prompt), whole),
            logprobs=logprobs,
            tally=Tally(rounds=3, proposed=7, accepted=5, cached=self.cached),
        )
