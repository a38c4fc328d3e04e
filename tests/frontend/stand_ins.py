"""A small tokenizer, and a router and verifier that finish every session at once."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from sdcp.ports import Response
from sdcp.protocol import codec
from sdcp.protocol.digests import extend_digest, prompt_digest
from sdcp.protocol.extensions import Instances, Location, SessionRequest
from sdcp.protocol.identity import parse_session_id
from sdcp.protocol.messages import Logprobs, Output, Status, StatusRole

URI = "https://stand-in.invalid"
TOKENIZER, WEIGHTS, OTHER_WEIGHTS = bytes(32), b"\x01" * 32, b"\xff" * 32
CONTEXT = 4096
LONGEST_TOKEN = "=" * 64
TEMPLATE = """\
{%- for message in messages %}
{%- if message.name %}{{ raise_exception("who is " + message.name) }}{% endif %}
{{- message.role }}: {{ message.content }}<end>{% endfor %}"""


def save_tokenizer(folder):
    """Byte-level BPE with some long tokens, and none of two digits."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([LONGEST_TOKEN, "the quick brown fox 日本語"], trainer)
    tokenizer.add_special_tokens([AddedToken("<end>", lstrip=True, rstrip=True)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def verifier(model=WEIGHTS, context=CONTEXT, tokenizer=TOKENIZER):
    facts = {"model": model, "tokenizer": tokenizer, "context": context}
    return Status(instance=URI, role=StatusRole.VERIFIER, load=0, queue=0, ttl_ms=1000, **facts)


class Backend:
    def __init__(self):
        self.verifiers = [verifier()]
        self.sessions = {}

    async def send(self, uri, request, timeout_s):
        match request.method, request.path.split("/"):
            case "GET", ["instances"]:
                reply = Instances(instances=self.verifiers)
            case "POST", ["sessions"]:
                reply = self.create(codec.decode(SessionRequest, request.body))
            case "GET", ["sessions", name, "output"]:
                reply = _output(self.sessions[parse_session_id(name)])
            case "DELETE", _:
                return Response(204)
        return Response(200, codec.encode(reply))

    def create(self, request):
        self.sessions[request.session] = request
        return Location(session=request.session, epoch=1, verifier=URI)


def _output(request):
    tokens, logprobs = [40 + i % 50 for i in range(request.contract.max_new)], None
    if (count := request.options.logprobs) is not None:
        logprobs = [Logprobs(ids=[t, *range(count)], values=[-1.0] * (1 + count)) for t in tokens]
    return Output(
        session=request.session,
        epoch=1,
        start=1,
        tokens=tokens,
        final=True,
        committed=len(tokens),
        digest=extend_digest(prompt_digest(request.contract, request.prompt), tokens),
        logprobs=logprobs,
    )
