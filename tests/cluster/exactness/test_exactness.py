"""Output through the cluster is the target model's own."""

import asyncio
import os
import random
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import PreTrainedTokenizerFast

from tests import tiny_models
from tests.cluster.harness import Cluster
from tests.cluster.protocol.outsider import Outsider

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Set this to check a larger model of the family; its reference takes 4 bytes a weight.
REAL_TARGET = os.environ.get("EXACTNESS_TARGET", SMOL)


def prompts(count, longest):
    rng = random.Random(0)
    return [rng.choices(range(256), k=rng.randint(1, longest)) for _ in range(count)]


async def check_greedy(cluster, prompts, max_tokens, **options):
    """All at once. Returns the accepted and rejected drafts."""
    answers = await asyncio.gather(*(cluster.stream(p, max_tokens, **options) for p in prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.tokens) == max_tokens
        tiny_models.assert_greedy(cluster.target, prompt, answer.tokens)
    return [sum(counts) for counts in zip(*(answer.drafts for answer in answers), strict=True)]


async def test_llama_with_eight_sessions_at_once(cluster):
    accepted, rejected = await check_greedy(cluster, prompts(8, longest=400), 60)
    assert accepted > 0
    assert rejected > 0


async def test_the_target_alone(cluster):
    assert await check_greedy(cluster, prompts(8, longest=400), 60, speculate=False) == [0, 0]


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.0001}, {"temperature": 0.0001}])
async def test_sampling_from_one_token_is_greedy(cluster, narrow):
    accepted, _ = await check_greedy(cluster, prompts(2, 20), 40, **{"temperature": 1} | narrow)
    assert accepted > 0


async def test_rule_2_samples_the_target_through_drafter_cache_and_verifier(cluster):
    """The drafter's draws are not seeded here, so the bar is one false alarm in a million."""
    prompt, samples = [5, 6, 7], 360

    def top_three(tokens):
        best = tiny_models.reference_logits(cluster.target, tokens)[-1].topk(3)
        return zip(best.indices.tolist(), torch.softmax(best.values.double() / 2, 0), strict=True)

    expected = {
        (first, second): float(p * q * samples)
        for first, p in top_three(prompt)
        for second, q in top_three([*prompt, first])
    }
    answers = []
    for _ in range(samples // 6):
        group = (cluster.stream(prompt, 2, temperature=2, top_k=3) for _ in range(6))
        answers += await asyncio.gather(*group)
    seen = Counter(tuple(answer.tokens) for answer in answers)
    assert all(map(sum, zip(*(answer.drafts for answer in answers), strict=True)))
    assert chisquare([seen[pair] for pair in expected], list(expected.values())).pvalue > 1e-6


async def test_qwen2_with_padded_embeddings_and_a_drafter_of_shorter_context(tmp_path):
    target = tiny_models.build(tmp_path / "target", "qwen2", context=128, padded_vocab=320)
    draft = tiny_models.build(tmp_path / "draft", "qwen2", context=32, padded_vocab=272)
    with Cluster(tmp_path, target, [draft]) as cluster:
        accepted, _ = await check_greedy(cluster, [[1] * 30, *prompts(7, longest=20)], 50)
        assert accepted > 0
        sampled = await cluster.stream([1], 100, temperature=2)
        assert len(sampled.tokens) == 100
        assert max(sampled.tokens) < tiny_models.VOCAB


async def test_gpt2_with_a_drafter_that_proposes_nonsense_up_to_the_end_of_its_context(tmp_path):
    target = tiny_models.build(tmp_path / "target", "gpt2", context=64)
    with Cluster(tmp_path, target, [tiny_models.build(tmp_path / "draft", seed=9)]) as cluster:
        accepted, rejected = await check_greedy(cluster, prompts(8, longest=20), 40)
        assert rejected > 10 * accepted

        prompt = list(range(62))
        answer = await cluster.stream(prompt, 50)
        assert (len(answer.tokens), answer.finish_reason) == (2, "length")
        tiny_models.assert_greedy(target, prompt, answer.tokens)
        outsider = Outsider(cluster)
        session = outsider.session(prompt, max_new=2).start().fail_over(outsider.verifier)
        verdict = session.propose(answer.tokens + [0] * 6).message
        assert (verdict["epoch"], verdict["emitted"], verdict["action"]) == (2, answer.tokens, 4)


async def test_a_real_model_in_chat(tmp_path):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOL)
    topics = ["rain", "bread", "Paris", "prime numbers", "Python", "owls", "tides", "chess"]
    chats = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in topics]

    async def check(messages):
        body = {"messages": messages, "max_tokens": 16, "temperature": 0}
        async with cluster.post(
            "/v1/chat/completions", body | {"sdcp": {"token_ids": True}}
        ) as http:
            reply = await http.json()
        return reply["choices"][0], reply["usage"]

    with Cluster(tmp_path, REAL_TARGET, [SMOL], target_kv_mb=512, draft_kv_mb=256) as cluster:
        replies = await asyncio.gather(*map(check, chats))
    for messages, (choice, usage) in zip(chats, replies, strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        tokens = choice["token_ids"]
        assert usage["prompt_tokens"] == len(prompt)
        assert usage["sdcp"]["accepted_draft_tokens"] > 0
        tiny_models.assert_greedy(REAL_TARGET, prompt, tokens)
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        assert choice["message"]["content"] == text.removesuffix("\N{REPLACEMENT CHARACTER}")
