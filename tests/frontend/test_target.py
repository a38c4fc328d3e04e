"""Which weights a front end answers from, and the context that it counts on."""

import pytest

from sdcp.frontend.api_errors import ApiError
from sdcp.frontend.target import TargetTracker, max_new_tokens
from sdcp.protocol.problems import Unavailable
from tests.frontend.stand_ins import OTHER_WEIGHTS, TOKENIZER, WEIGHTS, verifier

OURS, THEIRS = verifier(WEIGHTS, 256), verifier(OTHER_WEIGHTS, 512)


def served(tracker, *statuses):
    """The digest for a new session, or the error that its client gets."""
    tracker.observe(statuses)
    try:
        return tracker.require().digest
    except ApiError as error:
        return f"{error.status} {error}"


def test_a_front_end_answers_only_from_the_weights_that_it_names():
    tracker = TargetTracker(TOKENIZER, WEIGHTS)
    assert served(tracker).startswith("503")
    assert served(tracker, THEIRS).startswith("503 No verifier has this front end's weights, 0101")
    assert served(tracker, THEIRS, OURS) == WEIGHTS
    assert tracker.require().contexts == [256]
    assert served(tracker) == WEIGHTS, "a request may wait for a verifier that is restarting"
    assert served(tracker, THEIRS).startswith("503 No verifier has")
    assert not tracker.ready


def test_one_that_names_none_adopts_the_only_weights_and_never_guesses():
    tracker = TargetTracker(TOKENIZER, None)
    ambiguous = "503 Set api.model_digest: the verifiers have different weights (0101"
    assert served(tracker, OURS, THEIRS).startswith(ambiguous)
    assert served(tracker, OURS, verifier(OTHER_WEIGHTS, tokenizer=b"t" * 32)) == WEIGHTS
    assert served(tracker, OURS, THEIRS).startswith(ambiguous)
    assert served(tracker, THEIRS).startswith("503 No verifier has")
    assert served(tracker, OURS) == WEIGHTS


def test_a_tokenizer_that_was_saved_again_serves_the_named_weights():
    saved_again, vocabulary = b"t" * 32, b"v" * 32
    alike = verifier(tokenizer=saved_again, vocabulary=vocabulary)
    unlike = verifier(tokenizer=b"u" * 32, vocabulary=b"w" * 32)
    tracker = TargetTracker(TOKENIZER, WEIGHTS, vocabulary)
    assert served(tracker, unlike).startswith("503")
    assert served(tracker, unlike, alike) == WEIGHTS
    assert (tracker.tokenizer, tracker.known_tokenizers) == (saved_again, {TOKENIZER, saved_again})
    assert served(TargetTracker(TOKENIZER, None, vocabulary), alike).startswith("503")


def test_max_model_len_caps_every_verifiers_context():
    tracker = TargetTracker(TOKENIZER, None, max_context=250)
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
