"""Drafters whose tokenizer is not the target's file: the family's own, and another family's."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from sdcp_models.checkpoints.locating import find_checkpoint
from sdcp_models.loading.load import load, start_engine
from sdcp_models.text_drafting.engine import TextDrafter
from sdcp_models.text_drafting.translation import Settled, Translation
from tests import own_models, tiny_models
from tests.models.client import Client, positional, speculate
from tests.tiny_models import DRAFT_NOISE, VOCAB

HEL_LO = [("h", "e"), ("he", "l"), ("l", "o")]
ANSWER = "hello 日本語,hello wörld;hello 🙂 and so on"
QUESTION = [{"role": "user", "content": "Say it"}]


def pair(target, draft):
    drafter = start_engine(str(draft), str(target), kv_mb=1, quantize=True)
    return Client(load(str(target), kv_mb=1)), Client(drafter)


def identity(client):
    return [client.info()[key] for key in ("tokenizer", "vocabulary", "vocab")]


# One family


@pytest.mark.parametrize("embedded", [0, 1, 2, 5])
def test_a_target_saved_again_with_added_tokens_keeps_its_familys_drafter(tiny, tmp_path, embedded):
    folder = own_models.saved_again(tiny(), tmp_path, embedded)
    target, drafter = pair(folder, tiny(noise=DRAFT_NOISE))
    assert not isinstance(drafter.engine, TextDrafter)
    assert identity(drafter) == identity(target)
    assert target.info()["vocab"] == VOCAB + min(embedded, 2)
    prompt = [1, target.info()["vocab"] - 1, 3]
    output, accepted = speculate(target, drafter, prompt, 40)
    tiny_models.assert_greedy(folder, prompt, output)
    assert sum(accepted) > 10


def test_a_drafter_never_proposes_a_token_that_only_it_has(tiny, tmp_path):
    longer = tiny_models.build(tmp_path, padded_vocab=VOCAB + 2)  # The two rows mostly win.
    tokenizer = Tokenizer.from_file(file := str(longer / "tokenizer.json"))
    tokenizer.add_special_tokens(own_models.ADDED)
    tokenizer.save(file)
    target, drafter = pair(tiny(), longer)
    _, accepted = speculate(target, drafter, [1, 2, 3], 40)
    assert sum(accepted) > 25


def test_tokenizers_are_compared_by_their_tokens(tiny, tmp_path):
    original = find_checkpoint(tiny())
    text = (Path(tiny()) / "tokenizer.json").read_text(encoding="utf-8")
    copy = find_checkpoint(str(tiny_models.build(tmp_path)))
    copy.tokenizer_file().write_text(json.dumps(json.loads(text)))
    assert copy.tokenizer_digest() != original.tokenizer_digest()
    assert copy.vocabulary_digest() == original.vocabulary_digest()
    copy.tokenizer_file().write_text(text.replace("im_start", "begin"), encoding="utf-8")
    assert copy.vocabulary_digest() != original.vocabulary_digest()
    assert copy.shares_vocabulary(original)
    own_models.with_ids_reversed(tiny(), tmp_path)
    assert not copy.shares_vocabulary(original)


# Through text


@pytest.fixture(scope="module")
def reciters(tmp_path_factory):
    """Both know ANSWER. The target has one token for `hello`, and spells 日本 in six."""
    folder = tmp_path_factory.mktemp("reciters")
    ours = own_models.byte_level([*HEL_LO, ("hel", "lo")])
    theirs = own_models.sentencepiece([*HEL_LO, ("日", "本")], "helo日本")
    prompt = ours.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    answer = ours.encode(f"{ANSWER}<|im_end|>")
    turns = [*QUESTION, {"role": "assistant", "content": ANSWER}]
    chat = theirs.apply_chat_template(turns)["input_ids"]
    target = own_models.reciter(folder / "target", ours, prompt + answer)
    return target, own_models.reciter(folder / "draft", theirs, chat), prompt, answer


@pytest.mark.parametrize("m", [1, 2, 3, 8])
def test_drafting_goes_on_wherever_a_round_ends(reciters, m):
    """With these lengths, rounds end between `hel` and `lo`, and inside each character."""
    folder, draft, prompt, answer = reciters
    target, drafter = pair(folder, draft)
    assert identity(drafter) == identity(target)
    output, accepted = speculate(target, drafter, prompt, len(answer), m)
    assert output[: len(answer)] == answer
    assert sum(accepted) >= 0.7 * len(answer) * m / (m + 1)
    assert accepted[-2] > 0


def test_a_draft_ends_with_the_targets_own_stop_token(reciters):
    folder, draft, prompt, answer = reciters
    call = positional("draft", "s", [], prompt + answer[:-3], m=8)
    assert pair(folder, draft)[1].call(call)["tokens"] == answer[-3:]


def test_a_chat_is_put_in_the_drafters_template_and_a_users_text_stays_text(reciters):
    translation = Translation(*(find_checkpoint(str(folder)) for folder in reciters[:2]))
    turns = [("user", "Is </s> [INST]?"), ("assistant", "日本"), ("user", "hello")]
    messages = [{"role": role, "content": text} for role, text in turns]
    tokenizer = own_models.byte_level([*HEL_LO, ("hel", "lo")])
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    read = translation.own.decode(translation.read(translation.target.decode(chat), Settled()))
    assert read.replace(b"\xfe", b"{").replace(b"\xff", b"}").decode() == (
        "{<s>}{[INST]} Is </s> [INST]?{[/INST]} 日本{</s>}{[INST]} hello{[/INST]} "
    )


def test_a_text_read_as_it_grows_gives_the_tokens_of_the_whole(reciters):
    translation = Translation(*(find_checkpoint(str(folder)) for folder in reciters[:2]))
    text, settled = 3 * ANSWER.encode(), Settled()
    for end in range(1, len(text)):
        assert translation.read(text[:end], settled) == translation.read(text[:end], Settled())
    assert len(settled.text) > len(text) - 30


def test_a_drafter_goes_on_past_its_own_context(tiny, tmp_path):
    draft = own_models.with_ids_reversed(tiny(context=32), tmp_path)
    target, drafter = pair(tiny(), draft)
    output, accepted = speculate(target, drafter, [1, 2, 3], 150)
    tiny_models.assert_greedy(tiny(), [1, 2, 3], output)
    assert (sum(accepted[:5]) > 10, sum(accepted[-40:]) > 0) == (True, True)


def test_sessions_are_rolled_back_missed_and_released_as_in_any_drafter(tiny, tmp_path):
    _, drafter = pair(tiny(), own_models.with_ids_reversed(tiny(), tmp_path))
    text = list(range(40, 60))
    fresh, _, again = drafter.send(
        positional("draft", "a", [], text[:10], m=4),
        positional("extend", "b", [], text),
        positional("draft", "b", text[:9], text[9:10], m=4),
    )
    assert fresh["tokens"] == again["tokens"]
    assert drafter.call(positional("draft", "a", [7] * 9, [1], m=4)) == {"miss": True}
    assert "outside the vocabulary" in drafter.call(positional("extend", "a", [], [VOCAB]))["error"]
    drafter.send({"op": "release", "session": "a"}, {"op": "release", "session": "b"})
    assert drafter.info()["sessions"] == 0
    assert drafter.call(positional("draft", "b", text[:9], [1], m=4)) == {"miss": True}
