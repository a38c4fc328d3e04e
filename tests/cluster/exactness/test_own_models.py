"""A user's own model in a cluster: a LoRA adapter on a base that was saved again."""

import asyncio
import json
import shutil
from collections import Counter

import aiohttp
import pytest
import torch
from scipy.stats import chisquare
from transformers import PreTrainedTokenizerFast

from sdcp_models.checkpoints.locating import find_checkpoint
from tests import own_models, tiny_models
from tests.cluster.harness import Cluster, Refused, one_start_at_a_time

LAST = tiny_models.VOCAB
"""The first added token. The second has no embedding."""
TEMPLATE = "{% for message in messages %}<tool>{{ message.content }}\n{% endfor %}A:"
FLAGS = {"--served-model-name": "mine", "--max-model-len": 3000}


@pytest.fixture(scope="module")
def own(tmp_path_factory, llama):
    """With the family's drafter, and one that drafts through text."""
    folder = tmp_path_factory.mktemp("own")
    original = tiny_models.build(folder / "original", context=4096)
    base = own_models.saved_again(original, folder / "base", embedded=1)
    (base / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 9}))
    tuned = own_models.lora(base, folder / "adapter", target_modules=["q_proj"], lora_alpha=2)
    drafts = [llama[1], own_models.with_ids_reversed(llama[1], folder / "other")]
    (template := folder / "chat.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    cluster = Cluster(folder, folder / "adapter", drafts, target_kv_mb=1)
    cluster.environment["HF_ASSETS_CACHE"] = str(folder / "assets")
    cluster.digests = [find_checkpoint(str(draft)).weights_digest() for draft in drafts]
    cluster.logits = lambda tokens: tuned(torch.tensor([tokens])).logits[0].detach()
    flags = [f"{name}={value}" for name, value in (FLAGS | {"--chat-template": template}).items()]
    with one_start_at_a_time():
        cluster.said = cluster.sdcp(
            "up", "--config", cluster.config_file, "--detach", *flags
        ).stderr
    cluster.up = lambda: None
    with cluster:
        yield cluster


def through(own, drafter):
    return {"sdcp": {"drafter": own.digests[drafter], "token_ids": True}}


def assert_pefts_greedy_text(own, prompt, tokens):
    rows = own.logits([*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    assert (rows.amax(1) - rows[range(len(tokens)), tokens]).max() <= tiny_models.EPSILON


async def test_the_start_says_what_a_user_would_not_expect(own):
    said = " ".join(own.said.split())
    assert "has another vocabulary, so it drafts through text" in said
    assert "The context is 2048 tokens, where --max-model-len allows 3000" in said
    async with aiohttp.request("GET", f"{own.api}/v1/models") as response:
        (model,) = (await response.json())["data"]
    assert (model["id"], model["max_model_len"]) == ("mine", 2048)


@pytest.mark.parametrize("drafter", [0, 1])
async def test_greedy_and_seeded_text_do_not_depend_on_the_drafter(own, drafter):
    prompt = [1, LAST, 3]
    greedy = await own.stream(prompt, 80, **through(own, drafter))
    assert_pefts_greedy_text(own, prompt, greedy.tokens)
    seeded = {"temperature": 0.7, "seed": 4, "top_k": 0}
    drafted = await own.stream(prompt, 80, **seeded, **through(own, drafter))
    assert drafted.tokens == (await own.stream(prompt, 80, speculate=False, **seeded)).tokens
    assert min(greedy.drafts[0], drafted.drafts[0]) > 0


@pytest.mark.parametrize("drafter", [0, 1])
async def test_rule_2_samples_the_target_and_never_a_token_without_an_embedding(own, drafter):
    """The draws are not seeded, so the bar is one false alarm in a million."""
    prompt, options = [5, 6, 7], through(own, drafter)
    flat = await own.stream(prompt, 150, temperature=2, top_k=0, **options)
    assert (len(flat.tokens), max(flat.tokens) <= LAST) == (150, True)

    def top_two(tokens):
        best = own.logits(tokens)[-1].topk(2)
        return zip(best.indices.tolist(), torch.softmax(best.values.double() / 2, 0), strict=True)

    answers = []
    for _ in range(20):
        group = (own.stream(prompt, 2, temperature=2, top_k=2, **options) for _ in range(6))
        answers += await asyncio.gather(*group)
    expected = {
        (first, second): float(p * q * len(answers))
        for first, p in top_two(prompt)
        for second, q in top_two([*prompt, first])
    }
    seen = Counter(tuple(answer.tokens) for answer in answers)
    assert all(map(sum, zip(*(answer.drafts for answer in answers), strict=True)))
    assert chisquare([seen[pair] for pair in expected], list(expected.values())).pvalue > 1e-6
    with pytest.raises(Refused, match="no embedding for the token </tool>"):
        await own.stream("a </tool>", 1)


async def test_a_chat_takes_the_given_template_and_the_models_defaults(own):
    body = {"model": "mine", "messages": [{"role": "user", "content": "Hi"}]}
    async with own.post("/v1/chat/completions", body | through(own, 1)) as response:
        (choice,) = (await response.json())["choices"]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(own.config_file.with_name("base"))
    assert len(choice["token_ids"]) == 9
    assert_pefts_greedy_text(own, tokenizer.encode("<tool>Hi\nA:"), choice["token_ids"])


async def test_the_models_defaults_can_be_turned_off(own):
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "ignore_eos": True}
    async with (
        own.another_front_end("--generation-config", "off", "--max-model-len", 40) as (url, _),
        own.post("/v1/chat/completions", body, url) as response,
    ):
        assert (await response.json())["usage"]["total_tokens"] == 40


def test_draft_try_measures_each_candidate_and_ranks_them(llama, tmp_path):
    useless = str(tiny_models.build(tmp_path / "useless", seed=9, context=2048))
    cluster = Cluster(tmp_path, llama[0], [])
    flags = "--config", cluster.config_file, "--draft", useless, "--draft", llama[0]
    with one_start_at_a_time():
        rows = cluster.sdcp_json("draft", "try", *flags, "--limit", 2, "--max-tokens", 40)
    acceptance = {row["draft"]: row["acceptance"] for row in rows}
    assert acceptance[useless] < 0.3 < 0.7 < acceptance[str(llama[0])]
    assert rows[0]["speed_up"] >= rows[1]["speed_up"] > 0


def test_draft_try_asks_for_a_base_models_template_before_it_starts(llama, tmp_path):
    base = shutil.copytree(llama[0], tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    cluster = Cluster(tmp_path, base, [])
    flags = "--config", cluster.config_file, "--draft", "lookup"
    assert "--chat-template" in cluster.sdcp("draft", "try", *flags, succeeds=False).stderr
