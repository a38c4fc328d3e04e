"""Compiles each new grammar in a child process, before any engine is asked to.

A few kilobytes of rules that refer to one another can overflow llguidance's stack, and some regexes
take it minutes. Neither can be caught or stopped inside a process. Here they cost one child, and
the request gets a refusal. A child reads a grammar from each line of its input and writes a line
with the fault, so it also ends when the front end does.
"""

import asyncio
import json
import signal
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sdcp_models.interface.grammar import GrammarCompiler, GrammarError

MAX_COMPILE_S = 5.0  # of CPU time
_STACK_BYTES = 1 << 20  # An engine's threads have more, so what passes here is safe there.


class GrammarChecker:
    def __init__(self, tokenizer_file: Path, tokenizer_size: int) -> None:
        self._arguments = [str(tokenizer_file), str(tokenizer_size), str(MAX_COMPILE_S)]
        self._threads = ThreadPoolExecutor(2)
        self._own = threading.local()  # Each thread has a child.
        self._sound: deque[str] = deque(maxlen=64)  # An agent sends its tools with every request.

    async def fault_in(self, grammar: str) -> str | None:
        """The grammar must be one line of ASCII, as `json.dumps` writes it."""
        if grammar in self._sound:
            return None
        fault = await asyncio.get_running_loop().run_in_executor(self._threads, self._ask, grammar)
        if not fault:
            self._sound.append(grammar)
        return fault

    def _ask(self, grammar: str) -> str | None:
        child = getattr(self._own, "child", None)
        if child is None or child.poll() is not None:
            command = [sys.executable, "-P", "-m", __name__, *self._arguments]
            pipe = subprocess.PIPE
            child = self._own.child = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        assert child.stdin
        assert child.stdout
        print(grammar, file=child.stdin, flush=True)
        if line := child.stdout.readline():
            return str(json.loads(line)) or None
        if child.wait() == -signal.SIGPROF:
            return f"it takes over {MAX_COMPILE_S:g} seconds to compile."
        return "its rules or references are nested too deeply, or it needs too much memory."


def _serve(tokenizer_file: str, tokenizer_size: str, limit_s: str) -> None:
    compiler = GrammarCompiler(Path(tokenizer_file), int(tokenizer_size))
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
