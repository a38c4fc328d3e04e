"""What a model's own files set: sampling defaults and the chat template."""

import json

import pytest

from sdcp.frontend.catalogue.defaults import Defaults
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.request.conversation import Conversation, Turn
from sdcp_models.interface.messages import BAN
from tests.gateway.frontend.stand_ins import save_tokenizer

STORED = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
every_route = pytest.mark.parametrize(
    ("route", "body"),
    [("chat/completions", CHAT), ("completions", {"prompt": "Hi"}), ("responses", {"input": "Hi"})],
)


@pytest.fixture
def defaults():
    return Defaults.of(STORED | {"max_new_tokens": 7, "do_sample": True})


@every_route
async def test_defaults_fill_only_what_a_request_leaves_out(http, backend, route, body):
    async def session(**fields):
        response = await http.post(f"/v1/{route}", json=body | fields)
        assert response.ok, await response.text()
        return backend.last.contract.sampling, backend.last.options

    defaults = await session()
    assert defaults == await session(temperature=None)
    assert defaults == await session(temperature=0.6, top_p=0.9)
    assert defaults[0].top_k == 20
    assert defaults != await session(temperature=1)
    assert defaults != await session(top_p=1)


async def test_a_default_penalty_and_limit_give_way_to_a_requests_own(http, backend):
    async def session(**fields):
        await http.post("/v1/chat/completions", json=CHAT | fields)
        return backend.last.contract.max_new, backend.last.model_dump_json(include={"options"})

    limit, options = await session()
    assert (limit, options) == await session(repetition_penalty=1.1)
    assert options != (await session(repeat_penalty=1))[1]
    assert (limit, (await session(max_tokens=9))[0]) == (7, 9)


def test_a_default_that_no_request_could_have_is_named():
    with pytest.raises(ValueError, match="top_p"):
        Defaults.of({"top_p": 9})


@pytest.mark.parametrize(
    ("template", "words"), [("{% for %}", "template"), ("chatml", "leaves the messages out")]
)
def test_a_template_that_cannot_render_a_question_says_why(tmp_path, template, words):
    assert words in Vocabulary(save_tokenizer(tmp_path), template).chat_template.fault()


class TestBans:
    @pytest.fixture
    def defaults(self):
        stored = {"suppress_tokens": [5, 6, 9999], "bad_words_ids": [[7], [8]], "eos_token_id": 8}
        return Defaults.of(stored, vocab=256)

    @every_route
    async def test_no_request_lifts_them(self, http, backend, route, body):
        bias = {"5": 100, "06": 100, "9": 1}
        response = await http.post(f"/v1/{route}", json=body | {"logit_bias": bias})
        assert response.ok, await response.text()
        assert backend.last.options.processors.logit_bias == {5: BAN, 6: BAN, 7: BAN, 9: 1}

    async def test_they_count_towards_the_limit_on_biases(self, http):
        bias = {str(token): 1 for token in range(10, 1033)}
        response = await http.post("/v1/chat/completions", json=CHAT | {"logit_bias": bias})
        assert "suppresses" in (await response.json())["error"]["message"]


class TestStopStrings:
    @pytest.fixture
    def defaults(self):
        return Defaults.of({"stop_strings": "fox"})

    async def test_they_end_an_answer(self, client, say):
        say("the fox ran")
        answer = await client.chat.completions.create(model="tiny", **CHAT)
        assert answer.choices[0].message.content == "the "


@pytest.mark.parametrize(
    "stored",
    [
        {"begin_suppress_tokens": [1]},
        {"bad_words_ids": [[1, 2]]},
        {"sequence_bias": [[[1], 2.0]]},
        {"no_repeat_ngram_size": 3},
        {"forced_eos_token_id": 0},
        {"num_beams": 4},
        {"suppress_tokens": ["a"]},
        {"suppress_tokens": list(range(1025))},
        {"general.sampling.mirostat": 2},
    ],
    ids=lambda stored: next(iter(stored)),
)
def test_a_setting_that_we_cannot_apply_is_named(stored):
    with pytest.raises(ValueError, match=next(iter(stored))):
        Defaults.of(stored)


@every_route
@pytest.mark.parametrize("defaults", [Defaults.of({"min_new_tokens": 5})])
async def test_min_new_tokens_is_the_default_of_min_tokens_within_the_limit(
    http, backend, route, body
):
    limit = "max_output_tokens" if route == "responses" else "max_tokens"
    for fields, expected in [({}, 5), ({limit: 3}, 3), ({"min_tokens": 1}, 1)]:
        response = await http.post(f"/v1/{route}", json=body | fields)
        assert response.ok, await response.text()
        assert backend.last.options.processors.min_tokens == expected


def test_the_values_that_old_releases_of_transformers_saved_ask_for_nothing():
    stored = {"num_beams": 1, "typical_p": 1.0, "min_length": 0, "no_repeat_ngram_size": 0}
    stored |= {"begin_suppress_tokens": None, "bad_words_ids": None, "suppress_tokens": []}
    assert Defaults.of(stored | {"length_penalty": 2.0, "max_length": 20}) == Defaults()


def test_a_stop_token_that_the_model_cannot_write_is_left_out(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [-1, 3, 50256]}))
    vocabulary = Vocabulary(save_tokenizer(tmp_path))
    assert vocabulary.stop_tokens == [3, vocabulary.special["<end>"]]


@pytest.mark.parametrize(("own", "expected"), [(None, "A"), ("{{ 'B' }}", "B")])
def test_chat_template_json_serves_a_tokenizer_without_a_template(tmp_path, own, expected):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 'A' }}"}))
    template = Vocabulary(save_tokenizer(tmp_path, own)).chat_template
    assert template.render(Conversation([Turn("user", "")]))[0] == expected
