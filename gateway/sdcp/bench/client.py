"""Streams one chat completion and times it."""

import json
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import aiohttp

from sdcp.errors import UserError

Message = dict[str, Any]


def user_turn(text: str) -> Message:
    return {"role": "user", "content": text}


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str  # The URL may end in /v1 or not.
    key: str | None = None
    trust: aiohttp.Fingerprint | bool = True


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    tokens: int
    first_token_s: float
    decoded_tokens: int  # These tokens came after the first chunk of text.
    decode_s: float
    accepted: int
    drafted: int
    prefilled_tokens: int  # These tokens of the prompt were not cached.
    passes: int  # The target's forward passes, or 0 if the server does not say.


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
        """Stream a chat completion, and pass each chunk's choice that has text to `on_text`."""
        self._model = self._model or str((await self._listed_model())["id"])
        body = {
            "model": self._model,
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
        }
        started = time.perf_counter()
        arrivals: list[tuple[float, str]] = []
        content, usage = "", None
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
                    if text := text_of(choice):
                        arrivals.append((time.perf_counter() - started, text))
                        content += choice["delta"].get("content") or ""
                        on_text(choice)
        if usage is None:
            raise UserError(f"{self._url} sent no usage, so its tokens cannot be counted.")
        return _reply(content, arrivals, time.perf_counter() - started, usage)

    async def takes_salt(self) -> bool:
        """Return whether the server is known to keep the prompts of each `cache_salt` apart."""
        with suppress(UserError):
            return (await self._listed_model())["owned_by"] in ("sdcp", "vllm")
        return False

    async def drafters(self) -> dict[str, str]:
        """Return the names of the draft models that a request can choose, keyed by digest."""
        own = (await self._listed_model())["sdcp"] or {}
        names = {digest: name for name, digest in own.get("drafter_names", {}).items()}
        return {digest: names.get(digest, digest[:12]) for digest in own.get("drafters", ())}

    async def _listed_model(self) -> dict[str, Any]:
        async with self._request("GET", "models") as response:
            models = (await response.json())["data"]
            model = next((own for own in models if own["id"] == self._model), models[0])
            return {"id": model["id"], "owned_by": model.get("owned_by"), "sdcp": model.get("sdcp")}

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


def text_of(choice: dict[str, Any]) -> str:
    """Join the reasoning, the content and the tool calls of a chunk's choice, in that order."""
    delta = choice.get("delta", {})
    functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    parts = [delta.get("reasoning_content"), delta.get("content")]
    parts += [function.get(name) for function in functions for name in ("name", "arguments")]
    return "".join(filter(None, parts))


def _message(body: Any) -> object:
    error = body.get("error", body)
    return error.get("message", error) if isinstance(error, dict) else error


def _reply(content: str, arrivals: list[tuple[float, str]], total_s: float, usage: Any) -> Reply:
    own = usage.get("sdcp") or {}
    tokens = own.get("generated_tokens", usage["completion_tokens"])
    accepted, rejected = own.get("accepted_draft_tokens", 0), own.get("rejected_draft_tokens", 0)
    text = "".join(piece for _, piece in arrivals)
    first_s, first_piece = arrivals[0] if arrivals else (total_s, "")
    # A speculating server can send several tokens in its first chunk. They took no decoding
    # time, so they must not count as decoded; their number is estimated from their length.
    in_first = max(1, round(tokens * len(first_piece) / len(text)) if text else tokens)
    decoded = max(0, tokens - in_first)
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Reply(
        text=content,
        tokens=tokens,
        first_token_s=first_s,
        decoded_tokens=decoded,
        decode_s=total_s - first_s,
        accepted=accepted,
        drafted=accepted + rejected,
        prefilled_tokens=usage.get("prompt_tokens", 0) - cached,
        passes=own.get("rounds", 0),
    )
