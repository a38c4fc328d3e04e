"""Streams one chat completion and times it."""

import json
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

import aiohttp

from sdcp.errors import UserError


@dataclass(frozen=True, slots=True)
class Reply:
    tokens: int
    first_token_s: float
    decoded_tokens: int  # those that came after the first text
    decode_s: float
    accepted: int
    drafted: int


class ChatClient:
    """The URL may end in /v1 or not. SDCP_API_KEY, if set, is sent as the bearer token."""

    def __init__(self, url: str, model: str | None = None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._model = model

    async def __aenter__(self) -> Self:
        key = os.environ.get("SDCP_API_KEY")
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=900),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def ask(
        self,
        prompt: str,
        options: Mapping[str, Any],
        on_text: Callable[[str], None] = lambda _: None,
    ) -> Reply:
        body = {
            "model": await self._model_name(),
            "messages": [{"role": "user", "content": prompt}],
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
        }
        started = time.perf_counter()
        arrivals: list[tuple[float, int]] = []
        usage = None
        async with self._request("POST", "chat/completions", body) as response:
            async for line in response.content:
                data = line.removeprefix(b"data:").strip()
                if not line.startswith(b"data:") or data == b"[DONE]":
                    continue
                chunk = json.loads(data)
                if "error" in chunk:
                    raise UserError(f"{self._url} failed: {_message(chunk)}")
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or []:
                    if text := choice.get("delta", {}).get("content"):
                        arrivals.append((time.perf_counter() - started, len(text)))
                        on_text(text)
        if usage is None:
            raise UserError(f"{self._url} sent no usage, so its tokens cannot be counted.")
        return _reply(arrivals, time.perf_counter() - started, usage)

    async def _model_name(self) -> str:
        if self._model is None:
            async with self._request("GET", "models") as response:
                self._model = str((await response.json())["data"][0]["id"])
        return self._model

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Any = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._url}/{path}"
        try:
            async with self._http.request(method, url, json=body) as response:
                if not response.ok:
                    is_json = response.content_type == "application/json"
                    reason = _message(await response.json()) if is_json else response.reason
                    raise UserError(f"{url} answered {response.status}: {reason}")
                yield response
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise UserError(f"{self._url} is not a URL like http://127.0.0.1:8080/v1.") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UserError(f"No answer from {url}: {error}") from error
        except (ValueError, LookupError) as error:
            raise UserError(f"{url} does not answer as the OpenAI API does: {error!r}") from error


def _message(body: Any) -> object:
    error = body.get("error", body)
    return error.get("message", error) if isinstance(error, dict) else error


def _reply(arrivals: list[tuple[float, int]], total_s: float, usage: Any) -> Reply:
    tokens = usage["completion_tokens"]
    first_s, first_length = arrivals[0] if arrivals else (total_s, 1)
    # A speculating server can send several tokens in its first chunk. They took no decoding
    # time, so they must not count as decoded; their number is estimated from their length.
    in_first = max(1, round(tokens * first_length / (sum(n for _, n in arrivals) or 1)))
    details = usage.get("completion_tokens_details") or {}
    accepted = details.get("accepted_prediction_tokens") or 0
    drafted = accepted + (details.get("rejected_prediction_tokens") or 0)
    return Reply(tokens, first_s, max(0, tokens - in_first), total_s - first_s, accepted, drafted)
