"""The program that vLLM's own Python runs. It starts vLLM, and answers the Triton model's calls.

It ends when its parent's socket closes, or at any error, since vLLM's state is then unknown.
"""

import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from sdcp_models.backends.vllm.messages import Wishes
from sdcp_models.errors import ModelError

VERSION = Path(__file__).with_name("requirements.txt").read_text("ascii").split("==")[1].strip()


def start(wishes: Wishes) -> dict[str, Callable[..., Any]]:
    """Start vLLM, and return what the parent may call."""
    _check_installation(wishes)
    try:
        from sdcp_models.backends.vllm import flags, internals
        from sdcp_models.backends.vllm.sessions import Sessions
    except ImportError as error:
        raise ModelError(f"this vLLM has changed: {error}") from error
    arguments = flags.engine_args(wishes, internals.OUTSIDE_DRAFTS, internals.WORKER_EXTENSION)
    core = internals.Core(arguments, wishes.vocab, str(Path(__file__).resolve().parents[3]))
    sessions = Sessions(core)
    return {
        "facts": core.facts,
        "release": sessions.release,
        "run": sessions.run,
        "usage": core.usage,
        "tokens_computed": lambda: core.tokens_computed,
    }


def _check_installation(wishes: Wishes) -> None:
    try:
        import vllm
    except ImportError as error:
        raise ModelError(f"{sys.executable} cannot import vLLM ({error})") from error
    if (version := vllm.__version__.partition("+")[0]) != VERSION:
        raise ModelError(f"it needs vLLM {VERSION}, and {sys.executable} has {version}")
    from vllm.platforms import current_platform

    if not (built_for := current_platform.device_type):
        raise ModelError("vLLM finds no GPU. For a CPU, see docs/engines.md")
    if wishes.device != "auto" and current_platform.is_cpu() != (wishes.device == "cpu"):
        raise ModelError(f"this vLLM is built for {built_for}, and not {wishes.device}")
    if current_platform.is_cuda() and wishes.batch_invariant:
        os.environ.setdefault("VLLM_BATCH_INVARIANT", "1")


def main() -> NoReturn:
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)  # The parent must see it close if we die.
    try:
        methods = start(parent.recv())
        parent.send((None, methods["facts"]()))
        while True:
            method, arguments, released = parent.recv()
            methods["release"](released)
            parent.send((None, methods[method](*arguments)))
    except EOFError:
        pass
    except Exception as error:
        if not isinstance(error, ModelError):
            traceback.print_exc()
        parent.send((" ".join(str(error).split())[:600] or repr(error), None))
    # vLLM's workers end when this process does, while a normal exit may wait for a dead one.
    os._exit(0)


if __name__ == "__main__":
    main()
