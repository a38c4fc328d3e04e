"""What is particular to vLLM."""

import shutil
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch

from benchmarks import vllm_race
from sdcp_models.backends.runner import PoolCosts
from sdcp_models.backends.vllm.messages import Ask, CacheGroup, Facts, Wishes
from sdcp_models.backends.vllm.runner import pool_costs
from sdcp_models.errors import ModelError
from sdcp_models.gpu_check.report import check_vllm
from sdcp_models.loading.load import load
from sdcp_models.sampling.rows import VerifyRows
from tests import tiny_models
from tests.engines import models
from tests.engines.test_contract import TEXT, Setup, Speculating, Subject
from tests.models.client import Client, positional, verify


@contextmanager
def running(folder, setup, flags=""):
    model = load(
        str(folder), kv_mb=setup.kv_mb, threads=1, **models.vllm(setup.architecture, flags)
    )
    with closing(model.runner.process):
        yield Subject(folder, model, setup), Client(model)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("--pipeline_parallel_size 2", "--pipeline-parallel-size cannot be set"),
        ("--distributed-executor-backend ray", "a local cluster stays on loopback"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(tiny, flags, reason):
    with pytest.raises(ModelError, match=reason):
        load(str(tiny()), kv_mb=8, **models.vllm(flags=flags))


def test_another_version_is_refused(tiny, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("__version__ = '0.35.0+cu130'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ModelError, match=r"needs vLLM 0\.36\.0, and .* has 0\.35\.0"):
        load(str(tiny()), kv_mb=8, **models.vllm())


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        (
            "v1/request.py",
            "self.next_decode_eligible_step",
            "self.renamed",
            "no Request.next_decode_eligible_step",
        ),
        # The drafts are then written where the model runner no longer looks.
        (
            "v1/worker/gpu/model_runner.py",
            "self.req_states.draft_tokens,\n            cu_num",
            "self.req_states.draft_tokens * 0,\n            cu_num",
            "other logits for a draft",
        ),
    ],
)
def test_a_change_inside_vllm_stops_the_start(tiny, tmp_path, monkeypatch, file, old, new, reason):
    change_vllm(tmp_path, monkeypatch, file, old, new)
    with pytest.raises(ModelError, match=reason):
        load(str(tiny()), kv_mb=8, **models.vllm())


def test_a_layer_that_vllm_cannot_roll_back_gets_one_token_a_step(tiny, tmp_path, monkeypatch):
    file, told = (
        "v1/worker/gpu/model_states/mamba_hybrid.py",
        "   Mamba2AttentionMetadataBuilder,\n",
    )
    change_vllm(tmp_path, monkeypatch, file, told, "\n")
    setup = Setup("vllm", "granitemoehybrid", kv_mb=32)
    with running(tiny(setup.architecture), setup) as (subject, client):
        session = Speculating(subject, "s", TEXT[:20])
        assert [session.round(client, [1, 2, 3], n) for n in (0, 1, 3, 0)] == [20, 2, 4, 1]


def change_vllm(tmp_path, monkeypatch, file, old, new):
    (installed,) = models.VLLM_PYTHON.parents[1].glob("lib/*/site-packages/vllm")
    changed = shutil.copytree(installed, tmp_path / "vllm", copy_function=_link) / file
    source = changed.read_text()
    assert old in source
    changed.unlink()
    changed.write_text(source.replace(old, new))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def _link(source, destination):
    Path(destination).symlink_to(source)


@pytest.mark.parametrize(
    ("setup", "flags"),
    [
        (Setup("vllm", kv_mb=1), "--max-num-seqs 4 --max-num-batched-tokens 128"),
        (Setup("vllm", "qwen3_next", tolerance=0.3, kv_mb=4), "--max-model-len 1024"),
    ],
    ids=["dense", "hybrid"],
)
def test_sessions_go_on_when_they_do_not_all_fit(tiny, setup, flags):
    """A scheduler would not admit them all, but another gateway's might be there too."""
    with running(tiny(setup.architecture, weak=setup.is_weak), setup, flags) as (subject, client):
        info = client.info()
        count = 2 + min(info["max_sessions"], info["pool_tokens"] // (100 + info["session_tokens"]))
        sessions = [Speculating(subject, str(n), TEXT[n:][:90]) for n in range(count)]
        for _ in range(4):
            calls = [session.call([1, 2, 3], 2) for session in sessions]
            results = client.send(*calls, q_ids=[1, 2, 3] * count, q_probs=[1] * 3 * count)
            for session, result in zip(sessions, results, strict=True):
                session.check(result)
        assert subject.computed > count * (90 + 4 * 4)


@pytest.mark.parametrize("architecture", ["qwen3_next", "olmo3"])
def test_as_many_sessions_as_the_pools_costs_allow_run_with_nothing_computed_twice(
    tiny, architecture
):
    is_hybrid = architecture == "qwen3_next"
    setup = Setup("vllm", architecture, tolerance=0.3, kv_mb=8 if is_hybrid else 3)
    with running(tiny(architecture, weak=True), setup, "--max-num-batched-tokens 300") as (
        subject,
        client,
    ):
        info, length = client.info(), 600
        forgotten = info["window_share"] * (length - info["window_tokens"])
        assert info["session_tokens"] > 1000 if is_hybrid else forgotten > 200
        count = int(info["pool_tokens"] // (length + info["session_tokens"] - forgotten))
        sessions = [Speculating(subject, str(n), TEXT[n:][: length - 20]) for n in range(count)]
        for session in sessions:
            session.round(client, [], 0)
            session.round(client, [], 0)
        assert [session.round(client, [1, 2, 3], 1) for session in sessions * 2] == [4] * 2 * count
        assert client.info()["pages_used"] > 0.6 * info["pages_total"]


def test_prompts_whose_next_chunks_do_not_fit_together_all_finish(tiny):
    """vLLM never preempts for a request that waits. The asks skip our own count of pages."""
    with running(tiny(), Setup("vllm", kv_mb=1)) as (subject, client):
        texts = {name: [n, *TEXT[:599]] for n, name in enumerate("ab")}
        client.send(*(positional("extend", name, [], text[:480]) for name, text in texts.items()))
        asks = [
            Ask(name, None, 480, text[480:], 480, VerifyRows(1, []), None)
            for name, text in texts.items()
        ]
        asks.append(Ask("c", None, 0, TEXT[:100], 0, None, None))
        answers = subject.model.runner.process.call("run", asks, 0)
        for text, answer in zip(texts.values(), answers, strict=False):
            tiny_models.assert_greedy(subject.folder, text, [answer.verdict.token])


def test_a_long_prefix_that_vllm_has_lost_is_a_miss_and_is_not_reported_as_reused(tiny):
    with running(tiny(), Setup("vllm", kv_mb=1), "--max-num-batched-tokens 128") as (
        subject,
        client,
    ):
        text = TEXT[:400]
        client.call(positional("extend", "first", [], text, scope="s"))
        client.call({"op": "release", "session": "first"})
        # Each of these takes one of our pages, and one of vLLM's blocks, which are twice as large.
        for number in range(32):
            client.call(verify(f"other {number}", [], [number]))
        assert client.call(positional("extend", "s", [], text[:320], scope="s")) == {"reused": 320}
        assert client.call(verify("s", text[:320], text[320:], scope="s")) == {"miss": True}
        before = subject.computed
        assert client.call(positional("extend", "s", [], text[:100], scope="s")) == {}
        assert subject.computed - before == 99
        token = client.call(verify("s", text[:100], text[100:], scope="s"))["token"]
        tiny_models.assert_greedy(subject.folder, text, [token])


def test_the_pools_share_is_of_what_the_weights_and_other_models_leave():
    sizes = {"pool_bytes": 1, "pool_share": 0.5, "weight_bytes": 40, "others_bytes": 20}
    wishes = Wishes("model", [], "cuda", True, 10, {}, 4, **sizes)
    assert wishes.memory_flags(gpu_bytes=100) == {"gpu_memory_utilization": 0.6}
    assert wishes.memory_flags(gpu_bytes=None) == {"kv_cache_memory_bytes": 1}


def test_a_model_with_only_recurrent_layers_costs_the_same_at_any_length():
    facts = Facts("cuda", "bfloat16", None, 4096, 10, 512, 8, 4, 60, [CacheGroup(100, None, 6)])
    assert pool_costs(facts) == PoolCosts(6000, 8, 600, 0, 1)


def test_the_gpu_check_passes_on_vllm(capsys):
    assert check_vllm(torch.device("cpu"), models.VLLM_PYTHON)
    assert capsys.readouterr().out.count("  ok  ") == 3


def test_the_race_prints_a_row_for_each_system(tiny, capsys):
    draft = tiny(noise=tiny_models.DRAFT_NOISE)
    words = ["--target", tiny(), "--draft", draft, "--vllm-python", models.VLLM_PYTHON]
    words += ["--kv-mb", 16, "--streams", 2, "--max-tokens", 4, "--runs", 1]
    vllm_race.main([*map(str, words), f"--engine-args={models.vllm()['engine_args']}"])
    rows = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()[-4:]]
    assert rows == ["sdcp", "sdcp, plain", "vllm, speculating", "vllm, plain"]
