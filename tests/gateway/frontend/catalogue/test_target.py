"""Which weights a front end answers from, and the context that it counts on."""

import pytest

from sdcp.frontend.catalogue.target import Target, TargetTracker, max_new_tokens
from sdcp.frontend.errors import ApiError
from sdcp.protocol.rules.model_matching import Wanted
from sdcp.protocol.wire.problems import Unavailable
from tests.gateway.frontend.stand_ins import OTHER_WEIGHTS, TOKENIZER, WEIGHTS, running, verifier

OURS, THEIRS = verifier(WEIGHTS, 256), verifier(OTHER_WEIGHTS, 512)


def served(tracker, *statuses):
    """The digest for a new session, or the error that its client gets."""
    tracker.observe(statuses)
    try:
        return tracker.require().digest
    except ApiError as error:
        return f"{error.status} {error}"


def test_a_front_end_answers_only_from_the_weights_that_it_names():
    tracker = TargetTracker(TOKENIZER, Wanted(WEIGHTS))
    assert served(tracker).startswith("503")
    assert served(tracker, THEIRS).startswith("503 No verifier runs")
    assert served(tracker, THEIRS, OURS) == WEIGHTS
    assert tracker.require().contexts == [256]
    assert served(tracker) == WEIGHTS, "a request may wait for a verifier that is restarting"
    assert served(tracker, THEIRS).startswith("503 No verifier runs")
    assert not tracker.ready


def test_a_name_keeps_the_only_identity_that_fits_it_and_never_guesses():
    cpu, gpu = running("native cpu", context=256), running("native gpu", context=512)
    tracker = TargetTracker(TOKENIZER, Wanted(WEIGHTS))
    refusal = served(tracker, cpu, gpu)
    assert refusal.startswith("503 The verifiers of this model's weights give different logits")
    assert "api.model_digest" in refusal
    assert f"{gpu.identity.hex()} (native gpu)" in refusal
    for statuses in ([cpu], [gpu, cpu]):
        assert served(tracker, *statuses) == WEIGHTS
        assert tracker.require() == Target(WEIGHTS, cpu.identity, [256])
    assert served(tracker, gpu).startswith("503 No verifier runs")


@pytest.mark.parametrize(
    "wanted",
    [
        Wanted(running("vllm gpu").identity, configurations=[OTHER_WEIGHTS]),
        Wanted(WEIGHTS, configurations=[bytes(32)], arithmetic=["vllm"]),
    ],
)
def test_a_name_never_takes_another_configuration_or_arithmetic(wanted):
    own, others = running("vllm gpu"), [running("native gpu"), running("vllm gpu", OTHER_WEIGHTS)]
    tracker = TargetTracker(TOKENIZER, wanted)
    for other in others:
        assert served(tracker, other).startswith("503")
    assert served(tracker, *others, own) == WEIGHTS
    assert tracker.require().identity == own.identity


def test_a_tokenizer_that_was_saved_again_serves_the_named_weights():
    saved_again, vocabulary = b"t" * 32, b"v" * 32
    alike = verifier(tokenizer=saved_again, vocabulary=vocabulary)
    unlike = verifier(tokenizer=b"u" * 32, vocabulary=b"w" * 32)
    tracker = TargetTracker(TOKENIZER, Wanted(WEIGHTS), vocabulary)
    assert served(tracker, unlike).startswith("503")
    assert served(tracker, unlike, alike) == WEIGHTS
    assert (tracker.tokenizer, tracker.known_tokenizers) == (saved_again, {TOKENIZER, saved_again})
    assert served(TargetTracker(TOKENIZER, Wanted(OTHER_WEIGHTS), vocabulary), alike).startswith(
        "503"
    )


def test_max_model_len_caps_every_verifiers_context():
    tracker = TargetTracker(TOKENIZER, Wanted(WEIGHTS), max_context=250)
    tracker.observe([verifier(context=256), verifier(context=240)])
    assert sorted(tracker.require().contexts) == [240, 250]


@pytest.mark.parametrize(
    ("prompt", "asked", "default", "expected"),
    [
        (10, None, None, 230),
        (10, 240, None, 240),
        (10, 1000, None, 246),
        (240, None, None, 16),
        (10, None, 16, 16),
        (230, None, 16, 10),
    ],
)
def test_the_token_limit_with_unequal_verifiers(prompt, asked, default, expected):
    assert max_new_tokens([256, 240], prompt, asked, default) == expected


async def test_a_chat_without_a_limit_fits_every_verifier(http, backend, service):
    backend.verifiers = [verifier(context=256), verifier(context=240)]
    await service.models.refresh()
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    reply = await (await http.post("/v1/chat/completions", json=chat)).json()
    assert reply["usage"]["total_tokens"] == 240


async def test_the_listed_context_is_never_a_remembered_one(http, backend, monkeypatch):
    async def context():
        (model,) = (await (await http.get("/v1/models")).json())["data"]
        return model.get("max_model_len")

    async def unreachable(*_):
        raise Unavailable("no router answers")

    for verifiers, expected in [([OURS], 256), ([], None), ([verifier(context=128)], 128)]:
        backend.verifiers = verifiers
        assert await context() == expected
    monkeypatch.setattr(backend, "send", unreachable)
    assert await context() is None
