import dataclasses

import pytest

from sdcp_models.loading.load import load
from tests.models.client import Client


@pytest.fixture(scope="module")
def loaded(tiny):
    return load(tiny(), kv_mb=1)


@pytest.fixture(params=["step by step", "running ahead"])
def model(loaded, request):
    return dataclasses.replace(loaded, runs_ahead=request.param == "running ahead")


@pytest.fixture
def client(loaded):
    return Client(loaded, arrays=True)
