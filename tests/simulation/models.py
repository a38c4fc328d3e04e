"""A toy language model that answers the real call interface from the KV that it was sent."""

import math
import struct
from bisect import bisect_right
from hashlib import sha256
from itertools import accumulate

import numpy as np

from sdcp.ports import ModelMessage
from sdcp.protocol.pages import extend_names
from sdcp.protocol.q_rows import QRows
from tests.simulation.network import RESET

VOCAB = 16
TARGET = sha256(b"target").digest()
TOKENIZER = sha256(b"tokenizer").digest()
IDLE_S = 8
PAGE_TOKENS = 4
PLAIN_SAMPLING = {"temperature": 1, "top_k": 0}
FREE_ROWS = 12  # beyond these, a pass grows with its rows


def distribution(tokens, sampling=None, error=0.0):
    """It depends on every token, so a wrong KV shows. A drafter is wrong at a share of places."""
    noise = sha256(bytes(tokens)).digest()
    weights = [(1 + byte) ** 4 for byte in (noise[16:] if noise[-1] < 256 * error else noise[:16])]
    if sampling is None or sampling["top_k"] == 1 or sampling["temperature"] == 0:
        best = weights.index(max(weights))
        return [float(token == best) for token in range(VOCAB)]
    if sampling["top_k"]:
        least = sorted(weights)[-sampling["top_k"]]
        weights = [
            weight ** (1 / sampling["temperature"]) * (weight >= least) for weight in weights
        ]
    total = sum(weights)
    return [weight / total for weight in weights]


def greedy(tokens):
    return distribution(tokens).index(1.0)


def logprob(tokens, token):
    return math.log(distribution(tokens, PLAIN_SAMPLING)[token])


def pick(weights, draw):
    cumulative = list(accumulate(weights))
    return bisect_right(cumulative, draw * cumulative[-1])


def noisy_pick(weights, key):
    """Like rule 65280, a function of the distribution and the key alone."""
    return pick(weights, key / 2**64 % 1)


class ToyServer:
    """Stands for a Triton server."""

    def __init__(self, loop, error=None, context=256):
        self.up = True
        self._loop = loop
        self._error = error
        self._context = context
        self._digest = TARGET if error is None else sha256(str(error).encode()).digest()
        self._kv = {}
        self._believed = {}
        self.pool_tokens = 10_000
        self.misses = self.adopted_tokens = 0
        self.pages = {}  # a page holds its own tokens, so a wrong one shows

    def lose_kv(self):
        self._kv.clear()
        self.pages.clear()

    def sessions(self):
        return sum(self._loop.time() - used < IDLE_S for _, used in self._kv.values())

    def execute(self, message):
        call = message.fields
        if call["op"] == "info":
            digests = {"model": self._digest.hex(), "tokenizer": TOKENIZER.hex()}
            sizes = {"vocab": VOCAB, "context": self._context, "pages_used": len(self._kv)}
            pages = {"page_tokens": PAGE_TOKENS, "page_bytes": PAGE_TOKENS, "kv_format": "toy"}
            pool = {"pool_tokens": self.pool_tokens, "pages_spare": 0}
            return ModelMessage(digests | sizes | pages | pool)
        if call["op"] == "release_all":
            start = call["starting_with"]
            self._kv = {name: kv for name, kv in self._kv.items() if not name.startswith(start)}
            return ModelMessage({})
        if call["op"] == "save":
            return ModelMessage({}, kv=self.pages.get(bytes.fromhex(call["page"]), b""))
        held, _ = self._kv.pop(call["session"], ([], 0))
        if call["op"] == "release":
            return ModelMessage({})
        kept = held[: call["keep"]]
        # As in a real pool, nothing says whether adopted pages are those of their tokens.
        believed = self._believed.pop(call["session"], [])[: len(kept)]
        if sha256(struct.pack(f"<{len(kept)}i", *believed)).hexdigest() != call["prefix"]:
            self.misses += 1
            return ModelMessage({"miss": True})
        names = []
        extend_names(names, call["scope"] or "", believed + call["tokens"], PAGE_TOKENS)
        kv = kept + (list(message.kv) if call["op"] == "adopt" else call["tokens"])
        self.adopted_tokens += len(message.kv)
        self._kv[call["session"]] = kv, self._loop.time()
        for start, name in zip(
            range(0, len(kv) - PAGE_TOKENS + 1, PAGE_TOKENS), names, strict=False
        ):
            self.pages[name] = bytes(kv[start : start + PAGE_TOKENS])
        operations = {"verify": self._verify, "draft": self._draft, "adopt": self._adopt}
        result = operations[call["op"]](kv, call, message.q) if call["op"] in operations else None
        text = believed + call["tokens"]
        self._believed[call["session"]] = (text + kv[len(text) :])[: len(kv)]
        while sum(len(held) for held, _ in self._kv.values()) > self.pool_tokens:
            del self._kv[next(iter(self._kv))]  # the least recently used
        assert len(kv) <= self._context, "a pass ran past the context"
        return result or ModelMessage({})

    def _adopt(self, kv, *_):
        """Level 1 is left to the real engine's tests."""
        return ModelMessage({"held": len(kv)})

    def _verify(self, kv, call, q):
        prefix, draft = list(kv), list(call["draft"])
        kv += draft
        accepted, token = self._accept(prefix, draft, call, q)
        result = {"accepted": accepted, "token": token}
        if call["logprobs"] is not None:
            emitted = [*draft[:accepted], token]
            result["logprobs"] = [
                {"ids": [token], "values": [logprob(prefix + emitted[:i], token)]}
                for i, token in enumerate(emitted)
            ]
        return ModelMessage(result)

    def _accept(self, prefix, draft, call, q):
        sampling = call["sampling"] if call["rule"] != 1 else None
        rows = q and np.frombuffer(q.to_dense(), "<f4").reshape(-1, VOCAB).tolist()
        for i, token in enumerate([*draft, None]):
            p = distribution(prefix + draft[:i], sampling)
            if call["rule"] != 2:
                own = noisy_pick(p, call["noise_keys"][i]) if sampling else p.index(1.0)
                if token != own:
                    return i, own
            elif token is None or call["accept_draws"][i] >= p[token] / rows[i][token]:
                if token is not None:
                    residual = [max(0, a - b) for a, b in zip(p, rows[i], strict=True)]
                    p = residual if any(residual) else p
                return i, pick(p, call["token_draws"][i])
        raise AssertionError("unreachable")

    def _draft(self, kv, call, _):
        tokens, rows = [], []
        floors = [0, *call["confidence_floors"]]
        confidence = max(0.5, 1 - self._error)  # a poor model is also too sure of itself
        while len(tokens) < call["m"] and confidence ** len(tokens) >= floors[len(tokens)]:
            rows.append(distribution(kv + tokens, call["sampling"], self._error))
            if keys := call.get("noise_keys"):
                tokens.append(noisy_pick(rows[-1], keys[len(tokens)]))
            else:
                tokens.append(
                    pick(rows[-1], call["draws"][len(tokens)] if "draws" in call else 0.5)
                )
            if tokens[-1] in call["stop"]:
                break
        kv += tokens[:-1]
        q = call.get("draws") and QRows.from_dense(np.array(rows, "<f4").tobytes(), VOCAB)
        return ModelMessage({"tokens": tokens}, q)


class SimulatedModel:
    def __init__(self, server, network, client, pass_s, timeout_s):
        self._server = server
        self._network = network
        self._client = client
        self._pass_s = pass_s
        self._timeout_s = timeout_s

    async def run(self, calls):
        def serve(reply):
            if not self._server.up:
                reply(RESET)
                return
            results = [self._server.execute(call) for call in calls]
            passes = [call for call in calls if call.fields["op"] != "adopt"]
            rows = sum(len(c.fields.get(name, ())) for c in passes for name in ("tokens", "draft"))
            seconds = rows and self._pass_s * max(1, rows / FREE_ROWS)
            self._network.loop.call_later(seconds, reply, results)

        triton = f"triton of {self._client}"
        return await self._network.call(self._client, triton, serve, self._timeout_s)
