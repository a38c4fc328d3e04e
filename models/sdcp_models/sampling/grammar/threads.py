"""The threads that do grammars' work, and how long a forward pass waits for them.

Nearly all masks take microseconds, and the pass simply waits for those. Each session has a small
credit of CPU time, which its work uses up and each step of that work tops up. A session that is out
of credit is slow. No pass waits for it, and it rests after each step, for so long that all slow
sessions together take a third of one core. That leaves the other cores and the GIL to the model.

The credit counts CPU time, so a busy machine makes no grammar slow. It decides only when a session
runs, and never which tokens it gets. A session that has the engine to itself is not held back.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

CREDIT_S = 0.01
_CREDIT_PER_STEP_S = 0.0005
_SLOW_SHARE = 1 / 3
# No session may queue behind another's step. The pool starts a thread only when none is free.
_MOST_THREADS = 4096
_MOST_WAIT_S = 0.25
"""The wall time that all the passes of one batch may wait."""
_POLL_S = 0.002


class MaskThreads:
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_MOST_THREADS, "masks")
        self.slow_compilations = threading.Semaphore(2)
        self.slow_workers: set[Worker] = set()
        self.is_shared = False
        """Whether the engine has more than one session."""
        self.wait_left_s = _MOST_WAIT_S

    def begin_batch(self, sessions: int) -> None:
        self.is_shared, self.wait_left_s = sessions > 1, _MOST_WAIT_S


@dataclass(slots=True)
class _Job:
    steps: Iterator[None]
    done: Future[None] = field(default_factory=Future)


class Worker:
    """Runs one session's work, on one thread at a time."""

    def __init__(
        self, threads: MaskThreads, compiles_slowly_next: Callable[[], bool], turn: threading.Lock
    ) -> None:
        """Set up the worker. `turn` is the lock that one grammar's sessions compile under."""
        self._turn = turn
        self._threads = threads
        self._compiles_slowly_next = compiles_slowly_next
        self._credit_s = CREDIT_S
        self._lock = threading.Lock()  # guards `_job` and `_has_thread`
        self._job: _Job | None = None
        self._has_thread = False
        self._step_began: tuple[int, float] | None = None  # a thread's CPU clock, and its time

    @property
    def is_slow(self) -> bool:
        spent_s = 0.0
        if began := self._step_began:
            spent_s = time.clock_gettime(began[0]) - began[1]
        is_in_debt = spent_s > self._credit_s
        return self._threads.is_shared and (is_in_debt or self._compiles_slowly_next())

    def start(self, steps: Iterator[None]) -> Future[None]:
        """Run the steps on a thread. Any earlier work is dropped at the end of its current step."""
        with self._lock:
            self._job = job = _Job(steps)
            if not self._has_thread:
                self._threads.pool.submit(self._work)
                self._has_thread = True
        return job.done

    def stop(self) -> None:
        self._job = None  # The garbage collector may call this, so it must not wait for the lock.

    def wait_for(self, done: Future[None]) -> bool:
        """Wait for grammar work unless the session is slow, and return whether it is done."""
        while not (done.done() or self.is_slow) and self._threads.wait_left_s > 0:
            started = time.monotonic()
            wait([done], _POLL_S)
            self._threads.wait_left_s -= time.monotonic() - started
        return done.done()

    def _work(self) -> None:
        while job := self._current_job():
            if self._compiles_slowly_next():
                self._compile(job)
            else:
                self._pay(self._step(job))

    def _compile(self, job: _Job) -> None:
        """Compile a slow grammar and then rest, which holds up only that grammar's other sessions.
        This costs no credit, since a grammar that compiles slowly usually has quick masks.
        """
        with self._turn:
            with self._threads.slow_compilations:
                if job is not self._job:
                    return
                spent_s = self._step(job)
            self._rest(spent_s)

    def _current_job(self) -> _Job | None:
        with self._lock:
            if (job := self._job) and not job.done.done():
                return job
            self._threads.slow_workers.discard(self)
            self._has_thread = False
            return None

    def _step(self, job: _Job) -> float:
        """Run the job's next step, and return the CPU time that it took."""
        clock = time.pthread_getcpuclockid(threading.get_ident())
        self._step_began = clock, (started := time.clock_gettime(clock))
        try:
            next(job.steps)
        except StopIteration:
            job.done.set_result(None)
        except BaseException as error:  # A panic in llguidance is no Exception.
            job.done.set_exception(error)
        self._step_began = None
        return time.clock_gettime(clock) - started

    def _pay(self, spent_s: float) -> None:
        credit_s = self._credit_s + _CREDIT_PER_STEP_S - spent_s
        self._credit_s = min(max(credit_s, -CREDIT_S), CREDIT_S)
        if self._credit_s < 0:
            self._rest(spent_s)

    def _rest(self, spent_s: float) -> None:
        if self._threads.is_shared:
            slow = self._threads.slow_workers
            slow.add(self)
            time.sleep(spent_s * (len(slow) / _SLOW_SHARE - 1))
