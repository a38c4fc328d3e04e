import gc
import os
import sys
from pathlib import Path

import pytest

# The Triton language reads this when it is imported, and transformers may import it.
os.environ["TRITON_INTERPRET"] = "1"
# `make test` puts the programs that this machine lacks beside Python.
os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
# In each of the hundreds of processes that import numpy, a second thread would spin for 0.1 s.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """A full garbage collection would take half a second to walk what the tests import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def wait_for_all_masks(monkeypatch):
    """An engine puts off a request whose grammar masks are late, and a gateway sends it again.
    Tests that call an engine directly send it once, so their engine waits however busy the host is.
    """
    monkeypatch.setattr("sdcp_models.sampling.grammar.threads._MOST_WAIT_S", 60)
    monkeypatch.setattr("sdcp_models.sampling.grammar.threads.Worker.is_slow", False)
