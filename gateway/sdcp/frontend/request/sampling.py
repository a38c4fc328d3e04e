"""The sampling parameters of a neutral request, under vLLM's names.

They are validated as a JSON body is, so a dialect's body may inherit them or construct them. Only
the fields that were set count as the client's choice: the model's defaults fill the others.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from sdcp.frontend.errors import ApiError
from sdcp.frontend.request.body import Body, whole_as_int
from sdcp.protocol.wire.messages import (
    MAX_BIASES,
    Bias,
    ContractSampling,
    Penalty,
    Processors,
    Sampling,
)

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 256

RepetitionPenalty = Annotated[float, Field(ge=0.001, le=1000)]
TokenId = Annotated[int, BeforeValidator(whole_as_int)]


def _one_or_many_strings(stop: Any) -> Any:
    stop = [stop] if isinstance(stop, str) else stop
    return [text for text in stop if text != ""] if isinstance(stop, list) else stop


StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
    BeforeValidator(_one_or_many_strings),
]


class SamplingPolicy(Body):
    """The parameters that go in a contract's sampling, and can change while an answer runs."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None

    def applied_to(self, sampling: Sampling) -> Sampling:
        """Return a copy of `sampling` in which the fields that the client set replace its own."""
        given = {
            "temperature_milli": self.temperature and round(1000 * self.temperature),
            "top_p_milli": self.top_p and round(1000 * self.top_p),
            "top_k": self.top_k and max(self.top_k, 0),
        }
        members = {name: int(value) for name, value in given.items() if value is not None}
        return Sampling(**sampling.model_dump() | members)


class SamplingParams(SamplingPolicy):
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    repetition_penalty: RepetitionPenalty = 1
    repeat_penalty: RepetitionPenalty = 1  # llama.cpp's name for it
    repeat_last_n: Annotated[int, Field(ge=-1, lt=2**31)] = -1  # as in llama.cpp
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Bias] = Field(
        default={}, max_length=MAX_BIASES
    )
    min_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 0
    stop: StopStrings = Field(default=[])
    stop_token_ids: list[TokenId] = Field(default=[], max_length=MAX_STOP_TOKENS, fail_fast=True)
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    @field_validator("seed")
    @classmethod
    def _minus_one_is_no_seed(cls, seed: int) -> int | None:
        """Read a seed of -1 as none, as vLLM and llama.cpp do. Many clients send it by default."""
        return None if seed == -1 else seed

    def for_contract(self, sample: int) -> ContractSampling:
        """Return the contract's sampling for one of a prompt's n samples, with its own seed."""
        seed = None if self.seed is None else (self.seed + sample) % 2**64
        return ContractSampling(**self.applied_to(Sampling(seed=seed)).model_dump())

    def processors(
        self, grammar: str | None, budget: Mapping[str, Any] | None = None
    ) -> Processors | None:
        """Return the logits processors, or None if the request leaves the logits as they are.

        `budget` has the members that limit reasoning.
        """
        if len(repetition := {self.repetition_penalty, self.repeat_penalty} - {1}) > 1:
            raise ApiError(400, "repetition_penalty and repeat_penalty differ.", "repeat_penalty")
        penalty = min(repetition, default=None) if self.repeat_last_n else None
        processors = Processors(
            frequency_penalty=self.frequency_penalty or None,
            presence_penalty=self.presence_penalty or None,
            repetition_penalty=penalty,
            repetition_window=self.repeat_last_n if penalty and self.repeat_last_n > 0 else None,
            min_p=self.min_p or None,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
            min_tokens=self.min_tokens or None,
            grammar=grammar,
            **budget or {},
        )
        return None if processors == Processors() else processors
