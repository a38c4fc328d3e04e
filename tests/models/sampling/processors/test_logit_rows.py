"""What the logits processors make of each row, and the logprobs, which they leave alone."""

import json
import math
import re
from random import Random

import jsonschema
import numpy as np
import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import generation

from sdcp_models.interface.grammar import GrammarCompiler
from sdcp_models.interface.messages import (
    ACCEPT_ALL,
    ProcessorParams,
    SamplingParams,
)
from sdcp_models.loading.load import load
from sdcp_models.sampling.grammar.threads import MaskThreads
from sdcp_models.sampling.processors import Preparations, Processor
from tests import tiny_models
from tests.models.client import Client, positional, speculate, verify
from tests.models.sampling.processors.calls import DIGITS, PROMPT, accept, decode, ids, text_of
from tests.tiny_models import EOS, VOCAB

THREADS = MaskThreads()
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["hello", "help", "é"]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
AS_JSON = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})


def processor_for(prompt, vocab, compiler=None, **params):
    preparations = Preparations(compiler)
    while not preparations.prepare("name", ProcessorParams(**params)):
        pass
    return Processor(preparations.find("name"), prompt, vocab, THREADS)


def ask(processor, drafted, guesses, most_forced=0):
    processor.masks.ask(drafted, [guesses], most_forced)
    while not processor.masks.are_ready():
        THREADS.begin_batch(1)


# Each processor against its definition


def reference_row(row, prompt, output, temperature, params):
    """From transformers where it has the processor, and otherwise OpenAI's formula."""
    text, row = torch.tensor([prompt + output]), row[None].clone()
    steps = []
    if "min_tokens" in params:
        least, stop = params["min_tokens"], params["stop"]
        steps.append(generation.MinNewTokensLengthLogitsProcessor(len(prompt), least, stop))
    if "bias" in params:
        bias = {(token,): -math.inf if value == -100 else value for token, value in params["bias"]}
        steps.append(generation.SequenceBiasLogitsProcessor(bias))
    if "repetition_penalty" in params:
        penalise = generation.RepetitionPenaltyLogitsProcessor(params["repetition_penalty"])
        steps.append(
            lambda text, row: penalise(text[:, -params.get("repetition_window", 0) :], row)
        )
    for step in steps:
        row = step(text, row)
    for token in set(output):
        row[0, token] -= output.count(token) * params.get("frequency_penalty", 0)
        row[0, token] -= params.get("presence_penalty", 0)
    if closing := params.get("reasoning_close"):
        for start in range(params["reasoning_tokens"], len(output) + 1):
            written = len(output) - start
            if written < len(closing) and output[start:] == closing[:written]:
                token = closing[written]
                if params["reasoning_end"] not in output[:start] and row[0, token] > -math.inf:
                    row[0, torch.arange(row.shape[1]) != token] = -math.inf
                break
    if "min_p" in params:
        cut = generation.MinPLogitsWarper(params["min_p"])(text, row / temperature)
        row[cut == -math.inf] = -math.inf
    return row[0]


SETTINGS = [
    {"frequency_penalty": 0.7},
    {"presence_penalty": -1.1},
    {"repetition_penalty": 1.6},
    {"repetition_penalty": 0.5},
    {"repetition_penalty": 1.6, "repetition_window": 3},
    {"min_p": 0.2},
    {"bias": [(1, 2.5), (4, -100), (7, -0.5)]},
    {"min_tokens": 6, "stop": [2, 9]},
    {"reasoning_tokens": 3, "reasoning_end": 4, "reasoning_close": [4], "bias": [(4, -100)]},
    {"reasoning_tokens": 5, "reasoning_end": 3, "reasoning_close": [0, 3, 0]},
]


@pytest.mark.parametrize("params", [*SETTINGS, {k: v for s in SETTINGS for k, v in s.items()}])
def test_each_row_is_as_its_definition_gives_for_the_tokens_before_it(params):
    rng, generator = Random(0), torch.Generator().manual_seed(0)
    for _ in range(30):
        prompt = rng.choices(range(12), k=rng.randint(1, 5))
        output, drafted, guesses = (rng.choices(range(12), k=rng.randint(0, 4)) for _ in range(3))
        logits = 2 * torch.randn(len(guesses) + 1, 12, generator=generator)
        temperature = rng.choice([0.5, 1, 2])
        expected = [
            reference_row(row, prompt, output + drafted + guesses[:i], temperature, params)
            for i, row in enumerate(logits)
        ]
        processor = processor_for(prompt, 12, **params)
        processor.follow(output)
        processor.edits(drafted, guesses).apply(logits, SamplingParams(temperature))
        torch.testing.assert_close(logits, torch.stack(expected))


def test_reasoning_is_closed_once_at_its_budget_whether_drafted_or_not(client):
    closing = ids("a>a")
    fields = client.prepare(
        PROMPT, reasoning_tokens=4, reasoning_end=closing[1], reasoning_close=closing
    )
    free, limited = decode(client, 4), decode(client, 14, **fields)
    assert limited[:7] == free + closing
    assert limited[7] == client.call(verify("free", [], PROMPT + limited[:7]))["token"]
    reply = client.call(verify("s", [], PROMPT, [*limited[:6], closing[1]], **fields))
    assert reply == {"accepted": 6, "token": closing[2]}


def test_min_p_at_temperature_zero_leaves_the_greedy_token_whatever_the_noise(client):
    fields = client.prepare(PROMPT, min_p=0.5) | {"rule": 65280, "sampling": {"temperature": 0}}
    calls = [verify(str(key), [], PROMPT, noise_keys=[key], **fields) for key in range(5)]
    assert {result["token"] for result in client.send(*calls)} == set(decode(client, 1))


def test_min_p_applies_to_a_call_that_gives_no_sampling_profile(client):
    fields, (best,) = client.prepare(PROMPT, min_p=1), decode(client, 1)
    assert accept(client, [best ^ 1], **fields) == {"accepted": 0, "token": best}


def test_settings_far_past_the_vocabulary_and_the_context_are_harmless(client):
    far = 2**64 - 1
    fields = client.prepare(PROMPT, bias=[(far, 5)], stop=[far], min_tokens=far)
    assert decode(client, 3, **fields) == decode(client, 3)


def test_logprobs_are_the_models_own(tiny, client):
    fields = client.prepare(PROMPT, grammar=DIGITS, bias=[(ids("7")[0], 100)])
    (place,) = client.call(verify("s", [], PROMPT, logprobs=1, **fields))["logprobs"]
    row = tiny_models.reference_logits(tiny(), PROMPT)[-1].log_softmax(0)
    assert place["ids"] == [*ids("7"), row.argmax()]
    np.testing.assert_allclose(place["values"], row[place["ids"]], atol=1e-3)


# A row depends on the tokens before it, and on nothing else


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """A tokenizer whose tokens cross the grammar's terminals, and its compiler. Token 0 stops."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=290, initial_alphabet=alphabet, special_tokens=["<|end|>"], show_progress=False
    )
    lines = [f'{{"name":"{c}","age":{n},"tags":["hello","help"]}}' for n, c in enumerate("abcdefg")]
    tokenizer.train_from_iterator(lines, trainer)
    tokenizer.enable_truncation(2)  # Some published files ask for this, and it must be ignored.
    tokenizer.save(str(file := tmp_path_factory.mktemp("merged") / "tokenizer.json"))
    return tokenizer, GrammarCompiler(file, tokenizer.get_vocab_size())


def is_valid_json(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


@pytest.mark.parametrize(
    ("source", "is_valid"),
    [
        (AS_JSON, is_valid_json),
        ("start: /(hel(lo|p),){1,9}[0-9]{2}/", re.compile("(hel(lo|p),){1,9}[0-9]{2}").fullmatch),
    ],
    ids=["schema", "regex"],
)
def test_rollback_and_replay_give_the_rows_of_a_fresh_start(merged, source, is_valid):
    tokenizer, compiler = merged
    vocab, prompt = tokenizer.get_vocab_size(), [5, 6]
    params = {"grammar": source, "stop": [0], "frequency_penalty": 1, "repetition_penalty": 2}
    used = processor_for(prompt, vocab, compiler, **params)

    def fresh_row(output):
        row, fresh = (
            torch.ones(1, vocab),
            Processor(used.prepared, prompt, vocab, THREADS),
        )
        fresh.follow(output)
        ask(fresh, [], [])
        fresh.edits([], []).apply(row, None)
        return row[0]

    for seed in range(12):
        rng, output = Random(seed), []
        while output[-1:] != [0]:
            if rng.random() < 0.1:
                output = output[: rng.randint(0, len(output))]
            # A draft goes on to a stop token, a forbidden token, or its length.
            draft, expected = [], [fresh_row(output)]
            for _ in range(rng.randint(1, 20)):
                draft.append(rng.choice(np.flatnonzero(expected[-1].isfinite()).tolist()))
                if draft[-1] == 0:
                    break
                expected.append(fresh_row(output + draft))
            split = rng.randrange(len(expected))
            guesses = [*draft[split:], *rng.choices(range(vocab), k=rng.randint(0, 2))]
            for _ in range(rng.randint(1, 2)):
                used.follow(output)
                ask(used, draft[: rng.randint(0, len(draft))], [], 8)
                ask(used, draft[:split], guesses)
                rows = torch.ones(len(guesses) + 1, vocab)
                used.edits(draft[:split], guesses).apply(rows, None)
                assert rows[: len(expected) - split].equal(torch.stack(expected[split:])), seed
            output = output + draft[: rng.randint(1, len(draft))]
        assert is_valid(tokenizer.decode(output[:-1])), seed


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_speculation_with_processors_gives_the_text_of_plain_decoding(tiny, architecture):
    target = Client(load(tiny(architecture), kv_mb=1), arrays=True)
    drafter = Client(load(tiny(architecture, noise=tiny_models.DRAFT_NOISE), kv_mb=1), arrays=True)
    params = {"grammar": 'start: ("[" /[a-z]{3}/ "]=(" /[0-9]{1,3}/ ");")+', "presence_penalty": 2}
    fields = target.prepare(PROMPT, **params)
    drafter.prepare(PROMPT, **params)
    output, accepted = speculate(target, drafter, PROMPT, 60, m=6, **fields)
    assert output == decode(target, len(output), **fields)
    assert re.match(r"(\[[a-z]{3}\]=\([0-9]{1,3}\);){4}", text_of(output))
    assert min(accepted) < 6 == max(accepted)


def test_a_replayed_round_counts_each_draft_before_a_row_once(tiny, client):
    (a,) = ids("a")
    rows = tiny_models.reference_logits(tiny(), [*PROMPT, a, a, a])[-4:]
    leads = rows[:, a] - rows.index_fill(1, torch.tensor(a), -math.inf).amax(1)
    for counted in range(3):
        # With this bias, `a` wins the row by 1 at the right count, and loses it at one more.
        bias = 2 * counted + 1 - float(leads[counted])
        for change in (0, -2):
            fields = client.prepare(PROMPT, frequency_penalty=2, bias=[(a, bias + change)])
            wins = (leads + bias + change - 2 * torch.arange(4) > 0).tolist()
            first, replayed = (
                client.call(verify("s", [], PROMPT, [a] * 3, **fields)) for _ in "12"
            )
            assert first == replayed
            assert first["accepted"] == [*wins[:3], False].index(False)
            emitted = [a] * first["accepted"] + [first["token"]]
            assert emitted == decode(client, len(emitted), **fields)


def test_a_session_with_processors_changes_no_other_in_its_batch(model):
    client = Client(model, arrays=True)
    fields = client.prepare(PROMPT, grammar='start: "ab" /[0-9]/ "cd"', stop=[EOS])
    calls = [
        positional("draft", "a", [], PROMPT, m=5, sampling={}, draws=[0.3] * 5),
        verify("b", [], PROMPT, ids("ab"), **fields),
        positional("draft", "c", [], PROMPT, m=8, stop=[EOS], **fields),
        verify("d", [], PROMPT, [1], logprobs=1),
        positional("draft", "e", [], PROMPT, m=3),
    ]
    assert client.send(*calls) == [client.call(call) for call in calls]


# A prompt's logprobs


def test_a_prompts_logprobs_are_those_of_transformers_even_if_its_pages_are_cached(tiny, client):
    text, places = Random(0).choices(range(VOCAB), k=100), []
    client.call(positional("extend", "earlier", [], text, scope="shared"))
    for start in range(0, len(text) - 1, 40):
        chunk = text[start + 1 :][:40]
        call = verify("s", text[:start], [text[start]], chunk, rule=ACCEPT_ALL, logprobs=2)
        places += client.call(call | {"scope": "shared"})["logprobs"][: len(chunk)]
    rows = tiny_models.reference_logits(tiny(), text[:-1]).log_softmax(1)
    expected = torch.cat([torch.tensor(text[1:])[:, None], rows.topk(2).indices], 1)
    assert [place["ids"] for place in places] == expected.tolist()
    np.testing.assert_allclose([p["values"] for p in places], rows.gather(1, expected), atol=1e-3)


@pytest.mark.parametrize("opening", ["", "call:"], ids=["a choice first", "forced text first"])
def test_a_mask_is_not_one_that_a_rejected_draft_left_behind(tmp_path, opening):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([":a", ":b", '",', '"}'], trainer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocab = tokenizer.get_vocab_size()
    compiler = GrammarCompiler(tmp_path / "tokenizer.json", vocab)
    # Both strings are the same lexeme at the same depth, but different tokens can end them.
    grammar = f'start: "{opening}a" TEXT "," | "{opening}b" TEXT "}}"\nTEXT: /"[xy]*"/'
    rejected, committed = (tokenizer.encode(f'{opening}{own}"xy').ids for own in "ab")

    def mask_after(*drafts):
        processor = processor_for([0], vocab, compiler, grammar=grammar)
        for draft in drafts:
            ask(processor, [], draft)
        processor.follow(committed)
        ask(processor, [], [])
        return np.unpackbits(processor.masks.rows([], [])[0], bitorder="little")

    assert mask_after()[tokenizer.token_to_id('"}')]
    assert (mask_after(rejected) == mask_after()).all()
