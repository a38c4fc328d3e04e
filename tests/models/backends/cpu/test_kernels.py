"""The CPU kernels against NumPy, on shapes that fit no tile."""

import os
import re
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from scipy.linalg import hadamard
from scipy.special import softmax

from sdcp_models.backends.batch import batch_of
from sdcp_models.backends.cpu.codegen import host, intrinsics
from sdcp_models.backends.cpu.codegen.intrinsics import LANES, exp, floats, load, store
from sdcp_models.backends.cpu.codegen.layout import (
    GROUP_ROWS,
    Format,
    from_blocked,
    program,
    to_blocked,
)
from sdcp_models.backends.cpu.kernels.attention import scratch_floats
from sdcp_models.backends.cpu.kernels.team import Team
from sdcp_models.backends.cpu.pool import Pool
from sdcp_models.backends.cpu.weights.matrix import Arena, Matrix
from sdcp_models.backends.cpu.weights.narrow_matrix import NarrowMatrix, NarrowPairedMatrix
from sdcp_models.backends.cpu.weights.packing import pack_matrix
from sdcp_models.backends.cpu.weights.rounded_matrix import Int8Matrix, PairedMatrix
from sdcp_models.backends.runner import Span
from sdcp_models.backends.transformers_model import AttentionLayer
from sdcp_models.interface.precision import Precision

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


@pytest.mark.parametrize("kind", [NarrowMatrix, *[NarrowPairedMatrix] * host.HAS_BF16])
@pytest.mark.parametrize(("columns", "depth"), [(75, 130), (259, 531)])
def test_12_bit_weights_lose_nothing(team, rng, kind, columns, depth):
    weight = normal(rng, columns, depth) * np.logspace(-20, 3, columns, dtype=np.float32)[:, None]
    weight[4] = 0
    weight[[0, 40, 40, 70, -1], [0, 7, 8, 3, -1]] = 0, -1e-30, 1e-39, 1e-28, 0  # outliers
    weight = torch.from_numpy(weight).to(torch.bfloat16)
    matrix = kind.of(weight, Arena())
    whole_width = Matrix if kind is NarrowMatrix else PairedMatrix
    assert 4 * matrix.memory.nbytes == 3 * whole_width(weight, Arena()).memory.nbytes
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


def rounded_to_int8(values):
    """What the kernels' rounding does to activations, in float64."""
    padded = np.pad(values.astype(float), ((0, 0), (0, -values.shape[1] % 64)))
    blocks = padded.reshape(len(values), -1, 64) @ hadamard(64)
    pairs = blocks.reshape(len(values), -1, 32, 2).sum(3)
    lengths = np.linalg.norm(blocks.reshape(len(values), -1, 4, 4, 2, 2), axis=(3, 5))
    bounds = np.abs(blocks) / 127, np.abs(pairs) / 127, lengths.reshape(len(values), -1, 8) / 160
    step = np.concatenate(bounds, 2).max(2, keepdims=True)
    return ((blocks / step).round() * step @ hadamard(64) / 64).reshape(len(values), -1)


@pytest.mark.parametrize(("columns", "depth"), [(1, 1), (75, 128), (259, 531), (250, 192)])
def test_int8_product(team, rng, columns, depth):
    sizes = np.logspace(-3, 3, columns, dtype=np.float32)[:, None]
    weight = normal(rng, columns, depth) * sizes
    weight[4:5] = 0
    matrix = Int8Matrix(torch.from_numpy(weight), Arena())
    held = matrix.look_up(range(columns))
    assert np.sqrt(np.mean(((held - weight) / sizes) ** 2)) < 0.007
    x = normal(rng, 61, depth)  # enough for wide tiles, where the panels come in pairs
    whole = matrix.multiply(x, team)
    assert np.sqrt(np.mean(((whole - x @ weight.T) / sizes.T) ** 2)) < 0.01 * depth**0.5
    if depth % 64 == 0:
        assert np.median(np.abs(whole - rounded_to_int8(x) @ held.T) / sizes.T) < 1e-5
    for rows in (*ROW_COUNTS, 47, 48, 49):
        np.testing.assert_array_equal(matrix.multiply(x[:rows], team), whole[:rows])


def test_a_huge_int8_activation_leaves_its_neighbours_their_share(team, rng):
    weight, x = normal(rng, 64, 64), normal(rng, 50, 64)
    weight[:, 0], x[:, 0] = 0, 300
    matrix = Int8Matrix(torch.from_numpy(weight), Arena())
    error = matrix.multiply(x, team) - x @ matrix.look_up(range(64)).T
    # Without the rotation, most neighbours would round to 0, and this would be about 5.
    assert error.std() < 2


def test_no_int8_sum_overflows(team, rng):
    """Each row's product with itself is as large as a sum of that many values can be."""
    rotated = rng.choice([-1.0, 1.0], (256, 1)) * (np.arange(64) < rng.integers(1, 20, (256, 1)))
    rotated[::2] *= rng.choice([-1, 1], (128, 64))
    rotated[::3] *= rng.uniform(0.5, 1, (86, 64))
    rows = (rotated @ hadamard(64)).astype(np.float32)
    product = Int8Matrix(torch.from_numpy(rows), Arena()).multiply(rows, team)
    lengths = np.linalg.norm(rows, axis=1)
    assert (np.abs(product - rows @ rows.T) < 0.03 * np.outer(lengths, lengths)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int8_hides_no_bad_activation(team, rng, value):
    x = normal(rng, 3, 100)
    x[1, 70], x[2] = value, 0
    product = Int8Matrix(torch.from_numpy(normal(rng, 9, 100)), Arena()).multiply(x, team)
    assert np.isfinite(product).sum(1).tolist() == [9, 0, 9]


@pytest.mark.parametrize("pruned", [0, 100], ids=["in 12 bits", "in 16 bits"])
def test_bf16_product(team, rng, pruned):
    weight, x = torch.from_numpy(normal(rng, 259, 531)), normal(rng, max(ROW_COUNTS), 531)
    weight[:, :pruned] = 0
    matrix = pack_matrix(weight, Arena(), Precision.BF16)
    held = weight.bfloat16().float().numpy()
    np.testing.assert_array_equal(matrix.look_up(range(259)), held)
    seen = in_bfloat16(x) if host.HAS_BF16 else x
    whole = matrix.multiply(x, team)
    np.testing.assert_allclose(whole, seen.astype(float) @ held.T, atol=2e-4)
    for rows in ROW_COUNTS:
        np.testing.assert_array_equal(matrix.multiply(x[:rows], team), whole[:rows])


def in_bfloat16(values):
    return torch.from_numpy(values).bfloat16().float().numpy()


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


@pytest.mark.parametrize("format", [Format.FLOAT32, Format.BFLOAT16])
@pytest.mark.parametrize("window", [0, 1, 8, 21])
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(1, 1, 16), (9, 3, 64), (7, 1, 48)])
def test_attention(team, rng, heads, kv_heads, width, window, format):
    length, pages = 53, [3, 0, 4, 1]
    pool = Pool([AttentionLayer(heads, kv_heads, width, 0.3, window)], 5, format)
    team.reserve_scratch(scratch_floats(width, 5))
    qkv = [normal(rng, length, count, width) for count in (heads, kv_heads, kv_heads)]
    # Whatever an earlier session left on these pages must not leak.
    poison = [np.full((80, *part.shape[1:]), np.nan, np.float32) for part in qkv]
    attend(team, pool, *poison, 0, range(5))

    cuts = [(0, 1), (1, 19), (19, 22), (22, length)]
    pieces = [attend(team, pool, *(part[a:b] for part in qkv), a, pages) for a, b in cuts]
    whole = attend(team, pool, *qkv, 0, pages)

    if format == Format.BFLOAT16:
        qkv[1:] = map(in_bfloat16, qkv[1:])
    keys, values = (part.repeat(heads // kv_heads, axis=1).astype(float) for part in qkv[1:])
    distance = np.arange(length)[:, None] - np.arange(length)
    visible = (distance >= 0) & (distance < (window or length))
    scores = np.where(visible, 0.3 * np.einsum("qhd,khd->hqk", qkv[0], keys), -np.inf)
    expected = np.einsum("hqk,khd->qhd", softmax(scores, axis=-1), values)
    np.testing.assert_allclose(whole, expected, atol=1e-5)
    np.testing.assert_array_equal(np.concatenate(pieces), whole)


AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
GENERIC = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
AVX512 = "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq,+evex512"


def run_python(folder, settings, *args):
    run = subprocess.run(
        [sys.executable, *args],
        env=os.environ | settings,
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.parametrize("cpu", [GENERIC, AVX2], ids=["generic", "avx2"])
@pytest.mark.slow
def test_on_other_cpus(pytestconfig, cpu):
    if cpu is AVX2 and "avx2" not in host.FEATURES:
        pytest.skip("this CPU cannot run AVX2 code")
    run_python(pytestconfig.rootpath, cpu, "-m", "pytest", __file__, "-k", "not other_cpus")


def test_a_cached_function_is_compiled_again_when_the_kernels_change(tmp_path, monkeypatch):
    """Numba alone would not notice, since the function's own file stays the same."""
    (file := tmp_path / "packer.py").write_text("def pack():\n    return BITS\n")

    def packed(sources, bits):
        monkeypatch.setattr(intrinsics, "_SOURCES", sources)
        names = {"__name__": __name__, "BITS": bits}
        exec(compile(file.read_text(), file, "exec"), names)
        return intrinsics.entry_point()(names["pack"])()

    assert [packed("old", 12), packed("old", 13), packed("new", 13)] == [12, 12, 13]


@pytest.mark.slow
def test_the_paired_products_of_other_cpus_in_emulation(pytestconfig, tmp_path):
    chosen = ["-p", "tests.models.backends.cpu.emulated_dots", __file__, "-k", "bf16"]
    # No CPU runs this code for real, so optimising it would only double the test's time.
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_OPT": "0"}
    run_python(pytestconfig.rootpath, settings, "-m", "pytest", *chosen)


@pytest.mark.parametrize(
    ("cpu", "features", "instructions"),
    [
        ("znver4", f"{AVX512},+avx512vnni,+avx512bf16", ["vpdpbusd.*zmm", "vdpbf16ps.*zmm"]),
        ("skylake-avx512", AVX512, ["vpmaddubsw.*zmm"]),
        ("alderlake", "+avx,+avx2,+fma,+f16c,+avxvnni", ["vpdpbusd.*ymm"]),
    ],
    ids=["zen4", "skylake", "alder-lake"],
)
def test_other_cpus_get_their_own_instructions(pytestconfig, cpu, features, instructions):
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assembly = run_python(
        pytestconfig.rootpath, settings, "-m", "tests.models.backends.cpu.compile_dots"
    )
    assert [name for name in instructions if not re.search(name, assembly)] == []
