"""What every engine must do. To add one, give it a line in ENGINES.

The tests use only the calls of docs/models.md, and compare with float32 transformers.
"""

import json
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from sdcp_models.backends.runner import LoadedModel, SessionRunner
from sdcp_models.interface.hashes import extend_page_hashes
from sdcp_models.loading.load import load
from tests import tiny_models
from tests.engines import heads, models
from tests.models.client import Client, Recorder, positional, speculate, verify

VOCAB = tiny_models.VOCAB
TEXT = random.Random(0).choices(range(256), k=models.CONTEXT)


@dataclass(frozen=True)
class Setup:
    engine: str
    architecture: str = "llama"
    head: str | None = None
    tolerance: float = 0.002
    """The largest error in a log probability."""
    kv_mb: int = 8

    @property
    def is_weak(self):
        """Strong layers would leave a head nothing to guess, and magnify a hybrid's rounding."""
        return bool(self.head) or self.architecture == "qwen3_next"


ENGINES = {
    "native": Setup("native"),
    "llamacpp": Setup("llamacpp", tolerance=0.05),
    "vllm": Setup("vllm"),
    "vllm experts": Setup("vllm", "mixtral"),
    "vllm windows": Setup("vllm", "olmo3"),
    "vllm hybrid": Setup("vllm", "qwen3_next", tolerance=0.3, kv_mb=32),
    "vllm hybrid mtp": Setup("vllm", "qwen3_next", "mtp", tolerance=0.3, kv_mb=32),
    "vllm mamba": Setup("vllm", "granitemoehybrid", kv_mb=32),
    "vllm eagle3": Setup("vllm", head="eagle3", kv_mb=16),
    "vllm dflash": Setup("vllm", head="dflash", kv_mb=16),
}


@dataclass
class Subject:
    folder: object
    model: LoadedModel
    setup: Setup

    @property
    def computed(self):
        """On vLLM this is the count of its own scheduler."""
        runner = self.model.runner
        return (
            sum(map(sum, runner.passes)) if isinstance(runner, Recorder) else runner.tokens_computed
        )

    @property
    def block_tokens(self):
        """The step in which prefixes are shared."""
        if isinstance(self.model.runner, Recorder):
            return 16
        return max(group.block_tokens for group in self.model.runner.process.facts.groups)

    def expected(self, text, rows):
        return tiny_models.reference_logits(self.folder, text)[-rows:].log_softmax(1).numpy()

    def assert_rows(self, result, text, rows):
        """`result` has whole rows of logprobs for the last `rows` tokens of `text`."""
        found = np.zeros((rows, VOCAB))
        for row, logprobs in zip(found, result["logprobs"], strict=True):
            row[logprobs["ids"]] = logprobs["values"]
        np.testing.assert_allclose(found, self.expected(text, rows), atol=self.setup.tolerance)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ENGINES],
)
def subject(request, tmp_path_factory):
    setup = ENGINES[request.param]
    folder = tmp_path_factory.mktemp("subject") / "model"
    # Padding ids have the best logits, so a head that shares them would draft nothing else.
    padded_vocab = None if setup.head in ("mtp", "eagle3") else VOCAB + 5
    models.build(folder, setup.architecture, weak=setup.is_weak, padded_vocab=padded_vocab)
    name = models.to_gguf(folder) if setup.engine == "llamacpp" else folder
    options = models.vllm(setup.architecture) if setup.engine == "vllm" else {}
    options |= {"head": str(heads.beside(folder, setup.head))} if setup.head else {}
    model = load(str(name), kv_mb=setup.kv_mb, threads=1, **options)
    if isinstance(model.runner, SessionRunner):
        yield Subject(folder, model, setup)
        model.runner.process.close()
    else:
        yield Subject(folder, replace(model, runner=Recorder(model.runner)), setup)


@pytest.fixture
def client(subject):
    client = Client(subject.model, arrays=True)
    yield client
    client.call({"op": "release_all", "starting_with": ""})
    assert client.info()["pages_used"] == 0
    for page in range(subject.model.pages_total):  # The next test's engine starts empty.
        subject.model.on_discard(page)


class Speculating:
    """A session whose rounds accept as much of any draft as the test wants, and give whole rows.

    At so high a temperature, rule 2 accepts every token with a draw of 0, and none with 0.999.
    """

    def __init__(self, subject, name, prompt):
        self.subject, self.name, self.text, self.held = subject, name, list(prompt), 0

    def call(self, draft, accepted):
        self.draft, self.accepted, m = draft, accepted, len(draft)
        draws = [0] * accepted + [0.999] * (m - accepted)
        fields = {"accept_draws": draws, "token_draws": [len(self.text) * 0.37 % 1] * (m + 1)}
        fields |= {"rule": 2, "sampling": {"temperature": 100}, "q_lengths": [1] * m}
        held, new = self.text[: self.held], self.text[self.held :]
        return verify(self.name, held, new, draft, logprobs=VOCAB, **fields)

    def check(self, result):
        assert result["accepted"] == self.accepted
        self.text += self.draft[: self.accepted]
        self.subject.assert_rows(result, self.text, self.accepted + 1)
        self.held = len(self.text)
        self.text.append(result["token"])

    def round(self, client, draft, accepted):
        """Return how many tokens the round computed."""
        before, call = self.subject.computed, self.call(draft, accepted)
        self.check(client.call(call, q_ids=draft, q_probs=[1] * len(draft)))
        return self.subject.computed - before


def scoring(session, held, tokens, draft=(), **fields):
    """A call whose result has a whole row for the last token and for each of the draft."""
    return verify(session, held, tokens, draft, rule=0, logprobs=VOCAB, **fields)


def test_info_describes_the_model(client):
    info = client.info()
    assert (info["vocab"], info["device"]) == (VOCAB, "cpu")
    assert models.CONTEXT - 1 <= info["context"] <= min(models.CONTEXT, info["pool_tokens"])
    wanted = {"rule-1", "rule-2", "rule-65280", "logprobs", "logits-processors", "grammar"}
    assert wanted <= set(info["features"])


def test_a_round_of_m_drafts_is_right_and_computes_m_plus_one_tokens(subject, client):
    """The rounds cross the ends of pages and blocks, with every length and outcome of a draft."""
    rng = random.Random(3)
    for before_end in (2, 7, 30):
        session = Speculating(subject, "s", TEXT[: 2 * subject.block_tokens - before_end])
        session.round(client, [], 0)
        for m in rng.choices(range(4), k=25):
            assert session.round(client, rng.choices(range(256), k=m), rng.randint(0, m)) == m + 1


@pytest.mark.parametrize("accepted", [0, 1, 4, 5, 6, 17, 18, 39, 40])
def test_a_draft_longer_than_a_step_holds_is_right(subject, client, accepted):
    """The first of these comes with the prompt."""
    session = Speculating(subject, "s", TEXT[:20])
    assert session.round(client, TEXT[50:90], accepted) <= 20 + 40
    assert session.round(client, TEXT[90:130], accepted) <= 41
    assert session.round(client, [], 0) == 1


def test_rounds_are_right_beside_prefills_and_sessions_that_sit_out(subject, client):
    rng, block = random.Random(4), subject.block_tokens
    lengths = rng.choices([1, 2, block - 4, block - 1, block, block + 1], k=10)
    sessions = [
        Speculating(subject, str(n), rng.choices(range(256), k=k)) for n, k in enumerate(lengths)
    ]
    for step in range(24):
        batch = rng.sample(sessions[: 3 + step], rng.randint(1, 3))
        drafts = [rng.choices(range(256), k=rng.choice([0, 1, 3, 3, 7])) for _ in batch]
        pairs = zip(batch, drafts, strict=True)
        calls = [session.call(draft, rng.randint(0, len(draft))) for session, draft in pairs]
        ids = [token for draft in drafts for token in draft]
        results = client.send(*calls, q_ids=ids, q_probs=[1] * len(ids))
        for session, result in zip(batch, results, strict=True):
            session.check(result)


@pytest.mark.parametrize("length", [1, 2, 5, 7, 17])
def test_a_plain_step_after_accepted_drafts_is_right_beside_a_short_prompt(subject, client, length):
    """vLLM orders a batch by its requests' lengths, and treats K + 1 tokens specially."""
    first, second = Speculating(subject, "a", TEXT[:20]), Speculating(subject, "b", TEXT[:length])
    first.round(client, [], 0)
    first.round(client, [1, 2, 3], 3)
    results = client.send(second.call([], 0), first.call([], 0))
    second.check(results[0])
    first.check(results[1])


def test_a_prompt_in_chunks_is_computed_once(subject, client):
    session, before = Speculating(subject, "s", TEXT[700:1400]), subject.computed
    for end in (1, 2, 64, 65, 300, 699):
        held, session.held = session.text[: session.held], end
        client.call(positional("extend", "s", held, session.text[len(held) : end]))
    session.round(client, [1, 2, 3], 3)
    assert subject.computed - before == 703


def test_a_text_is_scored_in_parts(subject, client):
    for held in range(0, 900, 300):
        call = scoring("s", TEXT[:held], TEXT[held : held + 1], TEXT[held + 1 : held + 300])
        subject.assert_rows(client.call(call), TEXT[: held + 300], 300)


def test_a_rollback_to_any_length_is_right(subject, client):
    session = Speculating(subject, "s", TEXT[:40])
    for held in (38, 33, 32, 31, 1):
        session.round(client, [1, 2, 3], 2)
        session.held, session.text[held:] = held, [9]
    session.round(client, [1, 2, 3], 2)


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
    session = Speculating(subject, "s", TEXT[:2016])
    session.round(client, [], 0)
    assert [session.round(client, [9, 8, 7], accepted) for accepted in (0, 3, 1)] == [4] * 3


def test_the_last_place_of_the_context_can_be_used(subject, client):
    text = TEXT[: client.info()["context"]]
    subject.assert_rows(client.call(scoring("s", [], text[:-2], text[-2:])), text, 3)
    subject.assert_rows(client.call(scoring("s", text[:-1], text[-1:])), text, 1)
    assert "context" in client.call(verify("s", text, [1]))["error"]
    session = Speculating(subject, "t", text[:-4])
    session.round(client, [], 0)
    session.round(client, [1, 2, 3], 3)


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
    length = 3 * subject.block_tokens + 4
    text = TEXT[300:][:length]

    def computed(session, scope):
        before = subject.computed
        result = client.call(scoring(session, [], text, scope=scope))
        subject.assert_rows(result, text, 1)
        client.call({"op": "release", "session": session})
        assert result.get("reused", 0) == length - (subject.computed - before)
        return subject.computed - before

    scopes = ["ours", "ours", "theirs", None, None]
    assert [computed(str(n), s) for n, s in enumerate(scopes)] == [length, 4, *[length] * 3]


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
    similar = tiny(weak=subject.setup.is_weak, noise=tiny_models.DRAFT_NOISE)
    drafter = Client(load(str(similar), kv_mb=1, quantize=True))
    output, accepted = speculate(client, drafter, TEXT[:20], 60)
    rows = subject.expected(TEXT[:20] + output[:-1], len(output))
    assert (rows.max(1) - rows[range(len(output)), output]).max() <= subject.setup.tolerance
    assert np.mean(accepted) > 1 or subject.setup.architecture != "llama"


SCHEMA = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 9}
PROCESSORS = {
    "none": {},
    "penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.3, "min_p": 0.01},
    "grammar": {"grammar": json.dumps({"grammars": [{"json_schema": SCHEMA}]})},
}


@pytest.mark.parametrize("processors", PROCESSORS.values(), ids=PROCESSORS)
@pytest.mark.parametrize("rule", [1, 2, 65280])
def test_decoding_gives_the_tokens_that_the_rules_give_for_its_rows(
    subject, client, rule, processors
):
    """Each token is worked out again here, from the row that the engine reports for it."""
    prompt, rounds, m, rng = TEXT[:9], 12, 3, random.Random(5)
    # The bias makes the target often pick the one token that the DFlash head knows.
    params = processors | {"bias": [[heads.DFLASH_GUESS, 9 * (subject.setup.head == "dflash")]]}
    fields = client.prepare(prompt, **params) | {"rule": rule, "logprobs": VOCAB, "m": m}
    fields |= {"rounds": rounds, "max_tokens": 24, "sampling": {"temperature": 0.7, "top_p": 0.95}}
    fields["accept_draws"] = [rng.random() for _ in range(rounds * m)]
    fields["token_draws"] = [rng.random() for _ in range(rounds * (m + 1))]
    fields["noise_keys"] = [rng.getrandbits(64) for _ in range(24)]
    before = subject.computed
    result = answered(client, positional("decode", "s", [], prompt, **fields))
    tokens, drafted = result["tokens"], result["drafted"]
    subject.assert_rows(result, prompt + tokens[:-1], len(tokens))
    assert subject.computed - before == len(prompt) - 1 + sum(drafted) + len(drafted)
    assert bool(sum(drafted)) == bool(subject.setup.head) or len(drafted) == 1
    if subject.setup.head and not processors:
        assert len(tokens) > len(drafted)

    replay = Client(replace(subject.model, runner=Replay(result["logprobs"], len(prompt))))
    fields |= replay.prepare(prompt, **params) | {"logprobs": None}
    text = list(prompt)
    for round_, (proposed, emitted) in enumerate(zip(drafted, result["emitted"], strict=True)):
        own = tokens[len(text) - len(prompt) :][:emitted]
        if rule == 2 and emitted <= proposed:
            own.pop()  # A correction depends on the rejected token, which no reply shows.
        if own:
            draft = own if len(own) < emitted else own[:-1]
            draws = {
                "accept_draws": fields["accept_draws"][round_ * m :][: len(draft)],
                "token_draws": fields["token_draws"][round_ * (m + 1) :][: len(draft) + 1],
                "noise_keys": fields["noise_keys"][len(text) - len(prompt) :][: len(draft) + 1],
            }
            call = verify("r", [], text, draft, **fields | draws, q_lengths=[1] * len(draft))
            verdict = answered(replay, call, q_ids=draft, q_probs=[1] * len(draft))
            assert [*draft[: verdict["accepted"]], verdict["token"]][: len(own)] == own
        text += tokens[len(text) - len(prompt) :][:emitted]


def answered(client, call, **rows):
    """A grammar's first masks may take longer than a pass waits."""
    while (result := client.call(call, **rows)).get("unprepared"):
        pass
    return result


class Replay:
    """A runner whose logits are the rows of an earlier result."""

    max_rows = 1000

    def __init__(self, logprobs, prompt_tokens):
        self.rows = torch.zeros(prompt_tokens - 1 + len(logprobs), VOCAB)
        for row, own in zip(self.rows[prompt_tokens - 1 :], logprobs, strict=True):
            row[own["ids"]] = torch.tensor(own["values"])

    def forward(self, spans, drawn=None):
        (span,) = spans
        return self.rows[: span.start + len(span.tokens)][-span.logit_rows :]


def test_decoding_stops_at_a_stop_token_and_goes_on_from_there(subject, client):
    def decode(session, held, tokens, **fields):
        fields = {"rule": 1, "m": 3, "rounds": 12, "max_tokens": 12} | fields
        return client.call(positional("decode", session, held, tokens, **fields))

    whole = decode("a", [], TEXT[:9])["tokens"]
    first = decode("b", [], TEXT[:9], stop=[whole[4]])
    assert whole[4] in first["tokens"][-first["emitted"][-1] :]
    text, before = TEXT[:9] + first["tokens"], subject.computed
    rest = decode("b", text[:-1], text[-1:], max_tokens=12 - len(first["tokens"]))
    assert first["tokens"] + rest["tokens"] == whole
    assert subject.computed - before == sum(rest["drafted"]) + len(rest["drafted"])
    assert bool(rest["drafted"][0]) == bool(subject.setup.head)
    # A repeated request must not get a draft that was made after its own first round.
    assert decode("b", text[:-1], text[-1:], rounds=1)["drafted"] == [0]


def test_processors_reach_the_least_likely_token(subject, client):
    least = int(subject.expected(TEXT[:9], 1).argmin())
    fields = client.prepare(TEXT[:9], bias=[[least, 99]])
    assert client.call(verify("s", [], TEXT[:9], [least], **fields))["accepted"] == 1


def test_it_can_draft(subject, client):
    result = client.call(positional("draft", "s", [], TEXT[:30], m=6, hint=[1, 2]))
    if subject.setup.engine == "vllm":
        assert result == {"error": "This engine cannot run a drafter."}
    else:
        assert client.call(verify("t", [], TEXT[:30], result["tokens"]))["accepted"] == 6


def test_a_bad_request_harms_no_other(subject, client):
    bad, good = client.send(verify("a", [], [VOCAB]), scoring("b", [], TEXT[:5]))
    assert "outside the vocabulary" in bad["error"]
    subject.assert_rows(good, TEXT[:5], 1)
