import os
from unittest.mock import patch

import pytest
from numba.core import config
from numba.core.registry import cpu_target

from sdcp_models.hardware import detect_cpu, gpu_index


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"NUMBA_CPU_NAME": "generic"},
        {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,-avx512f"},
        {"NUMBA_CPU_NAME": "nocona"},
        {"NUMBA_CPU_NAME": "nocona", "NUMBA_ENABLE_AVX": "1"},
        {"NUMBA_ENABLE_AVX": "0"},
    ],
    ids=str,
)
def test_the_detected_cpu_is_the_one_that_numba_compiles_for(settings):
    codegen = cpu_target.target_context.codegen()
    try:
        with patch.dict(os.environ, settings):
            config.reload_config()
            name, listed = codegen._get_host_cpu_name(), codegen._get_host_cpu_features()
            cpu = detect_cpu()
    finally:
        config.reload_config()
    assert cpu.name == name
    assert cpu.features == {word[1:] for word in listed.split(",") if word.startswith("+")}


def test_gpu_index():
    assert [gpu_index(device) for device in ("auto", "cuda", "cuda:0", "cuda:12")] == [0, 0, 0, 12]
