"""The CPU kernels against NumPy, on shapes that fit no tile."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from scipy.special import softmax

from sdcp_models.architecture import AttentionLayer
from sdcp_models.batch import batch_of
from sdcp_models.cpu import host
from sdcp_models.cpu.attention import scratch_floats
from sdcp_models.cpu.intrinsics import LANES, exp, floats, load, store
from sdcp_models.cpu.layout import GROUP_ROWS, from_blocked, program, to_blocked
from sdcp_models.cpu.matrix import Arena, Matrix
from sdcp_models.cpu.narrow import NarrowMatrix
from sdcp_models.cpu.pool import Pool
from sdcp_models.cpu.team import Team
from sdcp_models.runner import Span

EXACT_TYPES = [torch.bfloat16, torch.float16, torch.float32]
ROW_COUNTS = [*range(1, 15), 25, 61]
LARGE = 1 << 40


@pytest.fixture(scope="module")
def team():
    return Team(3)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", EXACT_TYPES)
@pytest.mark.parametrize(("columns", "depth"), [(1, 1), (33, 17), (259, 100), (700, 531)])
def test_product(team, rng, dtype, columns, depth):
    weight = torch.from_numpy(normal(rng, columns, depth)).to(dtype)
    matrix = Matrix(weight, Arena())
    x = normal(rng, max(ROW_COUNTS), depth)
    whole = matrix.multiply(x, team)
    np.testing.assert_allclose(whole, np.einsum("rk,ck", x, weight.double().numpy()).T, atol=2e-4)
    for rows in ROW_COUNTS:
        np.testing.assert_array_equal(matrix.multiply(x[:rows], team), whole[:rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_weight_stays_exact(team, dtype):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 16)
    weight = weight.nan_to_num(0, 0, 0)
    matrix = Matrix(weight, Arena())
    identity = np.eye(16, dtype=np.float32)
    np.testing.assert_array_equal(matrix.multiply(identity, team).T, weight.float())
    np.testing.assert_array_equal(matrix.look_up(range(len(weight))), weight.float())


@pytest.mark.parametrize(("columns", "depth"), [(75, 130), (259, 531)])
def test_12_bit_weights_lose_nothing(team, rng, columns, depth):
    weight = normal(rng, columns, depth) * np.logspace(-20, 3, columns, dtype=np.float32)[:, None]
    weight[4] = 0
    weight[[0, 40, 40, 70, -1], [0, 7, 8, 3, -1]] = 0, -1e-30, 1e-39, 1e-28, 0  # outliers
    weight = torch.from_numpy(weight).to(torch.bfloat16)
    matrix = NarrowMatrix.of(weight, Arena())
    assert 4 * matrix.memory.nbytes == 3 * Matrix(weight, Arena()).memory.nbytes
    identity = np.eye(depth, dtype=np.float32)
    np.testing.assert_array_equal(matrix.multiply(identity, team).T, weight.float())
    np.testing.assert_array_equal(matrix.look_up(range(columns)), weight.float())
    x = normal(rng, max(ROW_COUNTS), depth)
    whole = matrix.multiply(x, team)
    for rows in ROW_COUNTS:
        np.testing.assert_array_equal(matrix.multiply(x[:rows], team), whole[:rows])


@pytest.mark.parametrize(
    ("where", "value"), [(np.s_[:, ::2], 0), (0, np.inf), (0, np.nan), (0, 1e-37)]
)
def test_weights_that_do_not_suit_12_bits_keep_16(rng, where, value):
    weight = normal(rng, 64, 64)
    weight[where] = value
    assert NarrowMatrix.of(torch.from_numpy(weight).to(torch.bfloat16), Arena()) is None


def test_int8_product(team, rng):
    weight = normal(rng, 75, 130) * np.logspace(-3, 3, 75, dtype=np.float32)[:, None]
    weight[4] = 0
    matrix = Matrix(torch.from_numpy(weight), Arena(), quantize=True)
    rounded = matrix.look_up(range(75))
    step = np.abs(weight).max(axis=1) / 127
    assert (np.abs(rounded - weight).max(axis=1) <= 0.501 * step).all()
    for rows in ROW_COUNTS:
        x = normal(rng, rows, 130)
        error = matrix.multiply(x, team) - np.einsum("rk,ck->rc", x, rounded.astype(float))
        assert (np.abs(error) <= 0.01 * step).all()


def test_exp():
    @numba.njit
    def exp_in_place(values):
        for i in range(0, len(values), LANES):
            pointer = floats(np.int64(values.ctypes.data))
            store(pointer, i, exp(load(pointer, i)))

    x = np.linspace(-87, 87, 16000, dtype=np.float32)
    x[:3] = -np.inf, -200, np.nan
    result = x.copy()
    exp_in_place(result)
    np.testing.assert_allclose(result, np.exp(x.astype(float)).astype(np.float32), rtol=3e-7)


def attend(team, pool, queries, keys, values, start, pages):
    blocked = [to_blocked(part.reshape(len(part), -1)) for part in (queries, keys, values)]
    target = np.empty_like(blocked[0])
    batch = batch_of([Span([0] * len(queries), start, pages, 0)], GROUP_ROWS)
    team.run(program(*pool.stages(0, *blocked, target)), batch, LARGE)
    return from_blocked(target).reshape(queries.shape)


@pytest.mark.parametrize("window", [0, 1, 8, 21])
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(1, 1, 16), (9, 3, 64), (7, 1, 48)])
def test_attention(team, rng, heads, kv_heads, width, window):
    length, pages = 53, [3, 0, 4, 1]
    pool = Pool([AttentionLayer(heads, kv_heads, width, 0.3, window)], 5)
    team.reserve_scratch(scratch_floats(width, 5))
    qkv = [normal(rng, length, count, width) for count in (heads, kv_heads, kv_heads)]
    # Whatever an earlier session left on these pages must not leak.
    poison = [np.full((80, *part.shape[1:]), np.nan, np.float32) for part in qkv]
    attend(team, pool, *poison, 0, range(5))

    cuts = [(0, 1), (1, 19), (19, 22), (22, length)]
    pieces = [attend(team, pool, *(part[a:b] for part in qkv), a, pages) for a, b in cuts]
    whole = attend(team, pool, *qkv, 0, pages)

    keys, values = (part.repeat(heads // kv_heads, axis=1).astype(float) for part in qkv[1:])
    distance = np.arange(length)[:, None] - np.arange(length)
    visible = (distance >= 0) & (distance < (window or length))
    scores = np.where(visible, 0.3 * np.einsum("qhd,khd->hqk", qkv[0], keys), -np.inf)
    expected = np.einsum("hqk,khd->qhd", softmax(scores, axis=-1), values)
    np.testing.assert_allclose(whole, expected, atol=1e-5)
    np.testing.assert_array_equal(np.concatenate(pieces), whole)


AVX2 = ("haswell", "+avx,+avx2,+fma,+f16c")


@pytest.mark.parametrize(("cpu", "features"), [("generic", ""), AVX2])
def test_on_other_cpus(pytestconfig, cpu, features):
    if features and "+avx2" not in host.FEATURES:
        pytest.skip("this CPU cannot run AVX2 code")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not other_cpus"],
        env=os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
