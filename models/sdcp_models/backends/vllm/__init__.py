"""The engine for large, quantised, expert and hybrid models: vLLM, in a child process.

Triton's Python runs `loading`, `runner` and `process`. vLLM's Python runs `child`, with `flags`,
`sessions` and `internals`, and its workers run `internals` and `judging`. The two sides exchange
`messages`. Only `internals` uses what vLLM does not promise to keep.
"""
