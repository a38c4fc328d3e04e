"""Keeps one large request from holding up the others.

One event loop serves every stream, so whatever runs on it without a break pauses them all. A
thread is only half a cure: Python code hands the GIL over every few milliseconds, but one call into
C or Rust, such as `json.loads` or a pydantic validation, may keep it until it returns. So:

- A request is parsed, validated and tokenized on a thread of `Workers`, in calls that are short
  (see json_body.py) or that release the GIL (see vocabulary.py).
- The garbage collector keeps the GIL while it walks objects, of which a body can make hundreds of
  thousands. It is paused while a large body is in use, and no cycle keeps one alive afterwards.
- What must run on the loop is cut into slices of a millisecond or so. The choices of one answer
  take `Turns`, and a reply is serialized as it is sent (see sending.py).
"""

import asyncio
import gc
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from sdcp.frontend.errors import ApiError
from sdcp.frontend.tenants.access import Caller

T = TypeVar("T")

_SMALL_BODY_BYTES = 16 << 10
_LARGE_BODY_BYTES = 256 << 10


class Workers:
    """Worker threads, one for each size of body: under 16 KiB, under 64 KiB, and so on.

    A request therefore queues only behind others of about its own size, and however many large
    bodies arrive, only one of each class is expanded in memory at a time.
    """

    def __init__(self) -> None:
        self._threads: dict[int, _SharedThread] = defaultdict(_SharedThread)

    async def run(
        self, caller: Caller, work: Callable[[bytes], T], body: bytes, more_bytes: int = 0
    ) -> T:
        """Run `work(body)` on a thread. `more_bytes` is the size of whatever else it reads."""
        size = len(body) + more_bytes
        size_class = ((size // _SMALL_BODY_BYTES).bit_length() + 1) // 2
        task = partial(work, body)
        if size >= _LARGE_BODY_BYTES:
            task = partial(_unseen_by_the_collector, task)
        return await asyncio.wrap_future(self._threads[size_class].submit(caller.tenant_id, task))


class _SharedThread:
    """A thread at which keys take turns, so that a burst does not hold up another key's request.

    The thread picks its next task itself. If the event loop handed them out, a loop that is busy
    with many streams would leave the thread idle and new requests waiting.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._tasks_of: dict[bytes, deque[tuple[Callable[[], Any], Future[Any]]]] = {}
        """The keys that have tasks waiting, in the order of their turns."""

    def submit(self, key: bytes, task: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        with self._lock:
            self._tasks_of.setdefault(key, deque()).append((task, outcome))
        self._executor.submit(self._run_next)
        return outcome

    def _run_next(self) -> None:
        with self._lock:
            tasks = self._tasks_of.pop(key := next(iter(self._tasks_of)))
            task, outcome = tasks.popleft()
            if tasks:
                self._tasks_of[key] = tasks
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(task())
            except BaseException as error:  # A panic in a Rust library is no Exception.
                outcome.set_exception(error)
                del task, outcome  # The error's traceback holds this frame, which would be a cycle.


def _unseen_by_the_collector(work: Callable[[], T]) -> T:
    """Run `work` with garbage collection off. Any call's end turns it on, even in a flood."""
    gc.disable()
    try:
        return work()
    except ApiError as refusal:
        # The error's frames and cause hold the parsed body, and it ends up in a cycle.
        traceback.clear_frames(refusal.__traceback__)
        refusal.__cause__ = refusal.__context__ = None
        raise
    finally:
        gc.enable()


class Turns:
    """A gate that lets one of its waiting tasks go on in each iteration of the event loop."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        async with self._lock:
            await asyncio.sleep(0)
