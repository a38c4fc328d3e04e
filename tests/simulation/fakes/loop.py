"""An event loop with a virtual clock, on which whole processes can be paused and killed."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

CURRENT = contextvars.ContextVar("process", default=None)


class Process:
    """Owns every callback that is scheduled in its context."""

    def __init__(self, name):
        self.name = name
        self.dead = False
        self.paused = False
        self.terminating = False
        self.deferred = []
        self.context = contextvars.Context()
        self.context.run(CURRENT.set, self)


class _Handle:
    __slots__ = ("args", "callback", "context")

    def __init__(self, callback, args, context):
        self.callback = callback
        self.args = args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.callback = None


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self):
        self.failure = None
        self._now = 0.0
        self._ready = deque()
        self._timers = []
        self._order = itertools.count()
        # Held to the end, or the garbage collector would run a dead process's `finally` blocks.
        self._tasks = []

    def time(self):
        return self._now

    def get_debug(self):
        return False

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        task = asyncio.Task(coro, loop=self, context=context)
        self._tasks.append(task)
        return task

    def call_soon(self, callback, *args, context=None):
        handle = _Handle(callback, args, context)
        self._ready.append(handle)
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = _Handle(callback, args, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def call_exception_handler(self, context):
        """Only destructors call this, about tasks of processes that were killed."""

    def resume(self, process):
        process.paused = False
        self._ready.extend(process.deferred)
        process.deferred.clear()

    def fail(self, error):
        self.failure = self.failure or error

    def run(self, main):
        asyncio._set_running_loop(self)
        try:
            task = self.create_task(main)
            while not (task.done() or self.failure):
                self._step()
            if self.failure:
                raise self.failure
            return task.result()
        finally:
            self._discard_tasks()
            asyncio._set_running_loop(None)

    def _step(self):
        if self._ready:
            handle = self._ready.popleft()
        else:
            when, _, handle = heapq.heappop(self._timers)
            self._now = max(self._now, when)
        if handle.callback is None:
            return
        process = handle.context.get(CURRENT)
        if process is None or not (process.dead or process.paused):
            handle.context.run(handle.callback, *handle.args)
        elif not process.dead:
            process.deferred.append(handle)

    def _discard_tasks(self):
        for task in self._tasks:  # grows, as `finally` blocks spawn more
            if not task.done():
                task.get_coro().close()
