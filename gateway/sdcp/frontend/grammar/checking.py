"""Compiles each new grammar in a child process, before any engine is asked to.

A few kilobytes of rules that refer to one another can overflow llguidance's stack, and some regexes
take it minutes. Neither can be caught or stopped inside a process. Here they cost one child, and
the request gets a refusal. A child writes an empty line once it has loaded the tokenizer. It then
reads a grammar from each line of its input and writes a line with the fault, so it also ends when
the front end does.
"""

import asyncio
import json
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from sdcp_models.interface.grammar import GrammarCompiler, GrammarError

MAX_COMPILE_S = 5.0  # of CPU time
_STACK_BYTES = 1 << 20  # An engine's threads have more, so what passes here is safe there.
# These signals end a process that has overflowed its stack or failed to allocate memory.
_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)


class CheckerFailed(Exception):
    """A checking process ended for a reason that says nothing about the grammar."""


class GrammarChecker:
    def __init__(self, tokenizer_file: Path, tokenizer_size: int) -> None:
        self._arguments = [str(tokenizer_file), str(tokenizer_size), str(MAX_COMPILE_S)]
        self._threads = ThreadPoolExecutor(2)
        self._idle: list[subprocess.Popen[str]] = []
        self._keeps_children = True
        weakref.finalize(self, _end_all, self._idle)
        self._sound: deque[str] = deque(maxlen=64)  # An agent sends its tools with every request.
        self._turns = weakref.WeakValueDictionary[bytes, asyncio.Lock]()

    async def fault_in(self, grammar: str, tenant_id: bytes) -> str | None:
        """Return why a grammar does not compile, or None. The grammar must be one line of ASCII.

        A key uses one child at a time, so its slow grammars leave the other child to other keys.
        """
        if grammar in self._sound:
            return None
        turn = self._turns.setdefault(tenant_id, asyncio.Lock())
        await turn.acquire()
        if grammar in self._sound:  # An earlier request of the key had the same grammar.
            turn.release()
            return None
        asking = asyncio.create_task(self._check(grammar))
        # The child works on after a client hangs up, so the turn must last as long.
        asking.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(asking)

    async def _check(self, grammar: str) -> str | None:
        fault = await asyncio.get_running_loop().run_in_executor(self._threads, self._ask, grammar)
        if not fault:
            self._sound.append(grammar)
        return fault

    def keep_children(self, are_kept: bool) -> None:
        """Set whether idle checker processes are kept. If not, each grammar gets a new one."""
        self._keeps_children = are_kept
        if not are_kept and self._idle:
            self._threads.submit(_end_all, self._idle)

    def _ask(self, grammar: str) -> str | None:
        child = _take(self._idle)
        if child is None or child.poll() is not None:
            child = self._start_child()
        assert child.stdin
        assert child.stdout
        with suppress(BrokenPipeError):  # The exit status says why.
            print(grammar, file=child.stdin, flush=True)
        if line := child.stdout.readline():
            self._idle.append(child)
            if not self._keeps_children:
                _end_all(self._idle)
            return str(json.loads(line)) or None
        if (status := _end(child)) == -signal.SIGPROF:
            return f"it takes over {MAX_COMPILE_S:g} seconds to compile."
        if status in _CRASHES:
            return "its rules or references are nested too deeply, or it needs too much memory."
        raise CheckerFailed(f"it ended with the status {status}")

    def _start_child(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", "-m", __name__, *self._arguments]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert child.stdout
        if not child.stdout.readline():
            _end(child)
            raise CheckerFailed(f"it could not load {self._arguments[0]}")
        return child


def _take(children: list[subprocess.Popen[str]]) -> subprocess.Popen[str] | None:
    try:
        return children.pop()
    except IndexError:
        return None


def _end(child: subprocess.Popen[str]) -> int:
    child.kill()  # A child that has already exited keeps its own status.
    child.communicate()
    return child.returncode


def _end_all(children: list[subprocess.Popen[str]]) -> None:
    while child := _take(children):
        _end(child)


def _serve(tokenizer_file: str, tokenizer_size: str, limit_s: str) -> None:
    compiler = GrammarCompiler(Path(tokenizer_file), int(tokenizer_size))
    print(flush=True)
    for grammar in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, float(limit_s))  # The signal ends the process.
        try:
            compiler.compile(grammar)
            fault = ""
        except GrammarError as error:
            fault = str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the front end's to handle.
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=sys.argv[1:]).start()
