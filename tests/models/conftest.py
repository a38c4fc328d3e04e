from functools import cache

import pytest
from triton.runtime.interpreter import GridExecutor, InterpretedFunction

from tests import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny_models.build` without the folder. Each model is built once."""

    @cache
    def build(architecture="llama", **options):
        return str(tiny_models.build(tmp_path_factory.mktemp("tiny"), architecture, **options))

    return build


@pytest.fixture(scope="session", autouse=True)
def quicker_gpu_interpreter():
    """Triton's interpreter patches its whole language again at every call of a function such as
    `tl.sum`, which takes a third of its time. The first call in each launch is enough.
    """
    launch, call, called = GridExecutor.__call__, InterpretedFunction.__call__, set()

    def new_launch(self, *args, **options):
        called.clear()
        return launch(self, *args, **options)

    def quick_call(self, *args, **options):
        if self in called:
            return self.rewrite()(*args, **options)
        called.add(self)
        return call(self, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GridExecutor, "__call__", new_launch)
        patch.setattr(InterpretedFunction, "__call__", quick_call)
        yield
