"""What every engine must do. To add one, give it a line in ENGINES.

The tests use only the calls of docs/models.md, and compare with float32 transformers.
"""

import random
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from sdcp_models.backends.runner import LoadedModel
from sdcp_models.interface.hashes import extend_page_hashes
from sdcp_models.loading.load import load
from tests import tiny_models
from tests.engines import models
from tests.models.client import Client, positional, speculate, verify

VOCAB = tiny_models.VOCAB
# Padding ids have the best logits. With many more, vLLM would always be asked for whole rows.
PADDED = {"padded_vocab": VOCAB + 5}
TEXT = random.Random(0).choices(range(256), k=models.CONTEXT)


@dataclass(frozen=True)
class Setup:
    architecture: str = "llama"
    gguf: bool = False
    tolerance: float = 0.002
    """The largest error in a log probability."""
    recomputes: int = 0
    """The most tokens that a round may compute besides its own."""
    options: dict = field(default_factory=dict)


ENGINES = {
    "native": Setup(),
    "llamacpp": Setup(gguf=True, tolerance=0.05),
    "vllm": Setup(recomputes=31, options=models.VLLM),
}


@dataclass
class Subject:
    folder: object
    model: LoadedModel
    setup: Setup
    rows_sent: int = 0

    def forward(self, spans, drawn=None):
        self.rows_sent += sum(len(span.tokens) for span in spans)
        return self.model.runner.forward(spans, drawn)

    @property
    def max_rows(self):
        return self.model.runner.max_rows

    @property
    def computed(self):
        return getattr(self.model.runner, "tokens_computed", self.rows_sent)

    def expected(self, text, rows):
        return tiny_models.reference_logits(self.folder, text)[-rows:].log_softmax(1).numpy()

    def assert_rows(self, result, text, rows):
        """`result` answers a call from `scoring` whose whole text is `text`."""
        found = np.zeros((rows, VOCAB))
        for row, logprobs in zip(found, result["logprobs"], strict=True):
            row[logprobs["ids"]] = logprobs["values"]
        np.testing.assert_allclose(found, self.expected(text, rows), atol=self.setup.tolerance)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ENGINES],
)
def subject(request, tiny):
    setup = ENGINES[request.param]
    folder = tiny(setup.architecture, **PADDED)
    name = models.to_gguf(folder) if setup.gguf else folder
    model = load(str(name), kv_mb=8, threads=1, **setup.options)
    yield Subject(folder, model, setup)
    if hasattr(model.runner, "process"):
        model.runner.process.close()


@pytest.fixture
def client(subject):
    client = Client(replace(subject.model, runner=subject), arrays=True)
    yield client
    client.call({"op": "release_all", "starting_with": ""})
    assert client.info()["pages_used"] == 0
    for page in range(subject.model.pages_total):  # The next test's engine starts empty.
        subject.model.on_discard(page)


def scoring(session, held, tokens, draft=(), **fields):
    """A call whose result has a whole row for the last token and for each of the draft."""
    return verify(session, held, tokens, draft, rule=0, logprobs=VOCAB, **fields)


def test_info_describes_the_model(client):
    info = client.info()
    assert (info["vocab"], info["device"]) == (VOCAB, "cpu")
    assert models.CONTEXT - 1 <= info["context"] <= min(models.CONTEXT, info["pool_tokens"])
    wanted = {"rule-1", "rule-2", "rule-65280", "logprobs", "logits-processors", "grammar"}
    assert wanted <= set(info["features"])


def test_a_round_is_right_wherever_it_starts(subject, client):
    """Rounds cross each offset in a page and in a block. Every draft but one token is dropped."""
    held = 0
    for length in range(1, 70):
        draft = [TEXT[length], 1, 2, 3]
        result = client.call(scoring("s", TEXT[:held], TEXT[held:length], draft))
        subject.assert_rows(result, TEXT[:length] + draft, 5)
        held = length


def test_plain_steps_are_right_and_compute_one_token_each(subject, client):
    client.call(verify("s", [], TEXT[:20]))
    before = subject.computed
    for length in range(21, 70):
        result = client.call(scoring("s", TEXT[: length - 1], TEXT[length - 1 : length]))
        subject.assert_rows(result, TEXT[:length], 1)
    assert subject.computed - before == 49
    subject.assert_rows(client.call(scoring("s", TEXT[:69], [5], [6])), [*TEXT[:69], 5, 6], 2)


@pytest.mark.parametrize("length", [29, 32, 33, 63, 64])
@pytest.mark.parametrize("drafted", [1, 5, 70])
def test_a_repeated_round_is_right(subject, client, length, drafted):
    """The second time, the engine may have the draft's own KV, but must still give its rows."""
    client.call(positional("extend", "s", [], TEXT[: length - 1]))
    text = TEXT[: length + drafted]
    for _ in range(2):
        call = scoring("s", text[: length - 1], text[length - 1 : length], text[length:])
        subject.assert_rows(client.call(call), text, drafted + 1)


def test_a_rounds_work_does_not_grow_with_the_text(subject, client):
    held = 0
    for length in (100, 101, 128, 129, 1000, 2000, 2016, 2017):
        if length - 1 > held:
            client.call(positional("extend", "s", TEXT[:held], TEXT[held : length - 1]))
        before, held = subject.computed, length
        call = scoring("s", TEXT[: length - 1], TEXT[length - 1 : length], [9, 8, 7, 6])
        subject.assert_rows(client.call(call), [*TEXT[:length], 9, 8, 7, 6], 5)
        assert 5 <= subject.computed - before <= 5 + subject.setup.recomputes


def test_the_last_place_of_the_context_can_be_used(subject, client):
    text = TEXT[: client.info()["context"]]
    subject.assert_rows(client.call(scoring("s", [], text[:-2], text[-2:])), text, 3)
    subject.assert_rows(client.call(scoring("s", text[:-1], text[-1:])), text, 1)
    assert "context" in client.call(verify("s", text, [1]))["error"]


def test_sessions_that_share_batches_and_prefixes_stay_apart(subject, client):
    """More of them than llama.cpp has sequences, and with more text than the pool holds."""
    rng, texts = random.Random(1), {}
    for count in [150, *[6] * 40]:
        calls, wholes = [], []
        for name in map(str, rng.sample(range(150), count)):
            earlier = texts.get(name, [])
            held = earlier[: max(0, len(earlier) - rng.choice([0, 0, 0, 2, 20]))]
            new = [] if held else TEXT[: rng.choice([0, 16, 40])]
            new += rng.choices(range(3), k=rng.choice([1, 1, 2, 30]))
            draft = rng.choices(range(3), k=rng.choice([0, 0, 3]))
            calls.append(scoring(name, held, new, draft, scope=f"scope {int(name) % 2}"))
            wholes.append(held + new + draft)
        for call, whole, result in zip(calls, wholes, client.send(*calls), strict=True):
            texts[call["session"]] = [] if "miss" in result else whole
            if "miss" not in result:
                subject.assert_rows(result, whole, len(call["draft"]) + 1)


def test_a_prefix_is_reused_within_its_scope_only(subject, client):
    def computed(session, scope):
        before = subject.computed
        result = client.call(scoring(session, [], TEXT[300:400], scope=scope))
        subject.assert_rows(result, TEXT[300:400], 1)
        client.call({"op": "release", "session": session})
        return subject.computed - before

    scopes = ["ours", "ours", "theirs", None, None]
    assert [computed(str(n), s) for n, s in enumerate(scopes)] == [100, 4, 100, 100, 100]


def test_saved_pages_continue_a_session_elsewhere(subject, client):
    client.call(positional("extend", "s", [], TEXT[:48], scope="here"))
    extend_page_hashes(hashes := [], "here", TEXT[:48], 16)
    sizes = client.send(*({"op": "save", "page": page.hex()} for page in hashes))
    pages = bytes(client.response.kv)
    assert sizes == [{"kv_bytes": client.info()["page_bytes"]}] * 3
    adopt = positional("adopt", "t", [], TEXT[:48], scope="there", kv_bytes=len(pages))
    held = client.call(adopt, kv=pages)["held"]
    assert held == (48 if pages else 0)
    result = client.call(scoring("t", TEXT[:held], TEXT[held:50], [1], scope="there"))
    subject.assert_rows(result, [*TEXT[:50], 1], 2)


def test_speculation_gives_the_text_of_plain_decoding(subject, client, tiny):
    drafter = Client(load(str(tiny(noise=tiny_models.DRAFT_NOISE)), kv_mb=1, quantize=True))
    output, accepted = speculate(client, drafter, TEXT[:20], 100)
    rows = subject.expected(TEXT[:20] + output[:-1], len(output))
    assert (rows.max(1) - rows[range(len(output)), output]).max() <= subject.setup.tolerance
    assert np.mean(accepted) > 1


# The tiny model's logits lie so far apart that a lower temperature draws only the best few tokens.
SAMPLINGS = [
    {"temperature": 30} | cut for cut in ({}, {"top_k": 20}, {"top_p": 0.99}, {"top_k": 255})
]


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("rule", [2, 65280])
def test_sampling_sees_every_token_that_could_be_drawn(client, sampling, rule):
    """Asking for logprobs takes whole rows from any engine, and must change no token."""
    rng, drawn = random.Random(2), set()
    for _ in range(12):
        draws = {"accept_draws": [rng.random()], "token_draws": [rng.random(), rng.random()]}
        keys = {"noise_keys": [rng.getrandbits(64) for _ in range(2)]}
        fields = draws | {"q_lengths": [1]} if rule == 2 else keys
        call = verify("s", [], TEXT[:9], [7], rule=rule, sampling=sampling, **fields)
        plain, whole = (
            client.call(one, q_ids=[7], q_probs=[1]) for one in (call, call | {"logprobs": 0})
        )
        assert (plain["accepted"], plain["token"]) == (whole["accepted"], whole["token"])
        drawn.add(plain["token"])
    assert len(drawn) > 3
    assert max(drawn) < VOCAB


def test_processors_reach_the_least_likely_token(subject, client):
    least = int(subject.expected(TEXT[:9], 1).argmin())
    fields = client.prepare(TEXT[:9], bias=[[least, 99]])
    assert client.call(verify("s", [], TEXT[:9], [least], **fields))["accepted"] == 1


def test_it_can_draft(subject, client):
    draft = client.call(positional("draft", "s", [], TEXT[:30], m=6, hint=[1, 2]))["tokens"]
    assert client.call(verify("t", [], TEXT[:30], draft))["accepted"] == 6


def test_a_bad_request_harms_no_other(subject, client):
    bad, good = client.send(verify("a", [], [VOCAB]), scoring("b", [], TEXT[:5]))
    assert "outside the vocabulary" in bad["error"]
    subject.assert_rows(good, TEXT[:5], 1)
