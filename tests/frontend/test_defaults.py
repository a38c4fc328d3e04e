"""What a model's own files set: sampling defaults and the chat template."""

import pytest

from sdcp.frontend.defaults import Defaults
from sdcp.frontend.vocabulary import Vocabulary
from tests.frontend.stand_ins import save_tokenizer

STORED = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def defaults():
    return Defaults.of(STORED | {"max_new_tokens": 7, "do_sample": True})


@pytest.mark.parametrize(
    ("route", "body"),
    [("chat/completions", CHAT), ("completions", {"prompt": "Hi"}), ("responses", {"input": "Hi"})],
)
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
