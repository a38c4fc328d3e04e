"""Streams one chat completion and times it."""

import json
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import aiohttp

from sdcp.errors import UserError

Message = dict[str, str]


def user_turn(text: str) -> Message:
    return {"role": "user", "content": text}


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str  # with or without /v1
    key: str | None = None
    trust: aiohttp.Fingerprint | bool = True


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    tokens: int
    first_token_s: float
    decoded_tokens: int  # those that came after the first text
    decode_s: float
    accepted: int
    drafted: int


class ChatClient:
    def __init__(self, endpoint: Endpoint, model: str | None = None) -> None:
        self._endpoint = endpoint
        self._url = endpoint.url.rstrip("/").removesuffix("/v1") + "/v1"
        self._model = model

    async def __aenter__(self) -> Self:
        key = self._endpoint.key
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=self._endpoint.trust),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=900),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def ask(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        on_text: Callable[[dict[str, Any]], None] = lambda _: None,
    ) -> Reply:
        """`on_text` gets each chunk's choice, if that has any text."""
        body = {
            "model": await self._model_name(),
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
        }
        started = time.perf_counter()
        arrivals: list[tuple[float, str]] = []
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
                        arrivals.append((time.perf_counter() - started, text))
                        on_text(choice)
        if usage is None:
            raise UserError(f"{self._url} sent no usage, so its tokens cannot be counted.")
        return _reply(arrivals, time.perf_counter() - started, usage)

    async def takes_salt(self) -> bool:
        """Whether the server is known to keep the prompts of each `cache_salt` apart."""
        with suppress(UserError):
            return (await self._first_model())["owned_by"] in ("sdcp", "vllm")
        return False

    async def _model_name(self) -> str:
        self._model = self._model or str((await self._first_model())["id"])
        return self._model

    async def _first_model(self) -> dict[str, Any]:
        async with self._request("GET", "models") as response:
            model = (await response.json())["data"][0]
            return {"id": model["id"], "owned_by": model.get("owned_by")}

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
                    if response.status == 401:
                        reason = "set SDCP_API_KEY to one of its keys."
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


def _reply(arrivals: list[tuple[float, str]], total_s: float, usage: Any) -> Reply:
    tokens = usage["completion_tokens"]
    text = "".join(piece for _, piece in arrivals)
    first_s, first_piece = arrivals[0] if arrivals else (total_s, "")
    # A speculating server can send several tokens in its first chunk. They took no decoding
    # time, so they must not count as decoded; their number is estimated from their length.
    in_first = max(1, round(tokens * len(first_piece) / len(text)) if text else tokens)
    details = usage.get("completion_tokens_details") or {}
    accepted = details.get("accepted_prediction_tokens") or 0
    drafted = accepted + (details.get("rejected_prediction_tokens") or 0)
    decoded = max(0, tokens - in_first)
    return Reply(text, tokens, first_s, decoded, total_s - first_s, accepted, drafted)
