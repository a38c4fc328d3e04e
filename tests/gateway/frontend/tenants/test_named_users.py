"""What the requests of one key share, and what the users that it names keep to themselves."""

import pytest

from tests.gateway.frontend.streams import BODIES, CHAT, every_route


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key"])
async def test_named_users_of_one_key_share_no_cached_prefix(http, backend, field):
    scopes = []
    for name in ("ada", "ada", "bob", None):
        await http.post("/v1/chat/completions", json=CHAT | {field: name})
        scopes.append(backend.last.contract.scope)
    assert (scopes[0] == scopes[1], len(set(scopes))) == (True, 3)


async def test_a_key_has_one_turn_at_a_model_whichever_users_it_names(serving, backend):
    marks = []
    async with serving("a name=x\nb name=x\nc") as http:
        for key, user in ("a", "ada"), ("a", "bob"), ("b", None), ("c", "ada"):
            headers = {"Authorization": f"Bearer {key}"}
            await http.post("/v1/chat/completions", json=CHAT | {"user": user}, headers=headers)
            marks.append(backend.last.options.tenant)
    assert marks[0] == marks[1] == marks[2] != marks[3]


@pytest.mark.parametrize("field", ["cache_salt", "user", "safety_identifier", "prompt_cache_key"])
@every_route
async def test_only_requests_of_one_named_user_share_an_author(serving, backend, route, field):
    async with serving("a\nb") as http:

        async def author(key="a", **fields):
            headers = {"Authorization": f"Bearer {key}"}
            assert (await http.post(route, json=BODIES[route] | fields, headers=headers)).ok
            return backend.last.options.author

        ada, other = await author(**{field: "ada"}), "cache_salt" if field == "user" else "user"
        assert ada is not None
        assert await author(**{field: "ada"}) == ada
        assert await author() is await author(**{field: "ada"}, store=False) is None
        others = [
            await author(**{field: "bob"}),
            await author("b", **{field: "ada"}),
            await author(**{field: "ada", other: "x"}),
            await author(**{other: "ada"}),
        ]
        assert len({ada, *others}) == 5
