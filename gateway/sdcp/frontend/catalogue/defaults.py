"""The sampling defaults and banned tokens that a model's `generation_config.json` sets."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from pydantic import Field, field_validator

from sdcp.frontend.errors import ApiError
from sdcp.frontend.prompt.vocabulary import eos_tokens
from sdcp.frontend.request.body import Body, Positive
from sdcp.frontend.request.sampling import SamplingParams, StopStrings
from sdcp.protocol.wire.messages import MAX_BIASES
from sdcp_models.interface.messages import BAN

_Params = TypeVar("_Params", bound=SamplingParams)

_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "repeat_last_n"),
}
"""The generation settings that become defaults: those that vLLM reads, and one of llama.cpp's.

Like vLLM, we do not follow `do_sample` or `max_length`.
"""

_SEQUENCE = "general.sampling.sequence"
_SAMPLERS = {
    "penalties": ("repetition_penalty", 1),
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 0),
    "temperature": ("temperature", 1),
}
"""llama.cpp's samplers in its usual order, with each one's setting and its neutral value."""
_OUR_ORDER = ("penalties", "temperature", "min_p", "top_k", "top_p")
_ALIASES = {"temp": "temperature", "nucleus": "top_p"}
_IDLE_SAMPLERS = {"dry", "top_n_sigma", "typ_p", "typ", "typical", "typical_p", "xtc"}
"""The llama.cpp samplers that we skip. A GGUF file can enable only `xtc`, and is then refused."""


class _Stored(Body):
    # These keys change what transformers or llama.cpp generates, and we do not implement them.
    no_op_values = {
        **dict.fromkeys(("begin_suppress_tokens", "force_words_ids", "constraints"), ([],)),
        **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
        **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
        **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), (1,)),
        **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "top_h", "dola_layers"), ()),
        **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), ()),
        "encoder_repetition_penalty": (1,),
        "min_length": (0, 1),  # This length includes the prompt.
        "sequence_bias": ([], {}),
        "token_healing": (False,),
        "general.sampling.mirostat": (0,),
        "general.sampling.xtc_probability": (0,),
    }

    max_new_tokens: Positive | None = None
    min_new_tokens: int = Field(default=0, ge=0, lt=2**31)
    stop_strings: StopStrings = Field(default=[])
    suppress_tokens: list[int] = Field(default=[])
    bad_words_ids: list[list[int]] = Field(default=[])

    @field_validator("bad_words_ids")
    @classmethod
    def _are_single_tokens(cls, words: list[list[int]]) -> list[list[int]]:
        if any(len(word) != 1 for word in words):
            raise ValueError("only words of one token are supported")
        return words


@dataclass(frozen=True, slots=True)
class Defaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)
    token_limit: int | None = None
    suppressed: frozenset[int] = frozenset()
    min_tokens: int = 0

    @classmethod
    def of(cls, generation_config: Mapping[str, Any], vocab: int | None = None) -> Self:
        """Read the settings. Raises ValueError for a value that is invalid or cannot be applied."""

        def only(*names: str) -> bytes:
            return json.dumps({name: generation_config.get(name) for name in names}).encode()

        try:
            sampling = SamplingParams.parse(only(*sorted(_SAMPLING))).model_dump(exclude_unset=True)
            stored = _Stored.parse(only(*_Stored.model_fields, *_Stored.no_op_values))
        except ApiError as error:
            raise ValueError(str(error)) from error
        if sequence := generation_config.get(_SEQUENCE):
            sampling = _in_sequence(sampling, str(sequence))
        if stored.stop_strings:
            sampling["stop"] = stored.stop_strings
        # As in transformers, a stop token is no bad word, and an id with no logit bans nothing.
        bad_words = {token for (token,) in stored.bad_words_ids} - eos_tokens(generation_config)
        banned = bad_words.union(stored.suppress_tokens)
        suppressed = frozenset(t for t in banned if t >= 0 and (vocab is None or t < vocab))
        if len(suppressed) > MAX_BIASES:
            raise ValueError(f"suppress_tokens and bad_words_ids ban over {MAX_BIASES} tokens.")
        return cls(sampling, stored.max_new_tokens, suppressed, stored.min_new_tokens)

    def fill(self, request: _Params, max_tokens: int | None = None) -> _Params:
        """Copy a request's parameters, with defaults for the unset ones and the model's bans."""
        given = request.model_fields_set
        if "repeat_penalty" in given:
            given = given | {"repetition_penalty"}
        missing = {name: value for name, value in self.sampling.items() if name not in given}
        if self.min_tokens and "min_tokens" not in given:
            # A client that asks for a shorter answer has done nothing wrong.
            limit = max_tokens or self.token_limit
            missing["min_tokens"] = min(self.min_tokens, limit or self.min_tokens)
        return request.model_copy(update=missing | {"logit_bias": self._with_bans(request)})

    def _with_bans(self, request: SamplingParams) -> dict[str, float]:
        biases = {int(token): bias for token, bias in request.logit_bias.items()}
        biases |= dict.fromkeys(sorted(self.suppressed), BAN)
        if len(biases) > MAX_BIASES:
            message = (
                f"logit_bias may have {MAX_BIASES} entries, less the {len(self.suppressed)} tokens "
                "that this model suppresses."
            )
            raise ApiError(400, message, "logit_bias")
        return {str(token): bias for token, bias in biases.items()}


def _in_sequence(sampling: Mapping[str, Any], sequence: str) -> dict[str, Any]:
    """Drop the settings of the samplers that a GGUF file's sequence leaves out."""
    spelt = [name.strip().lower().replace("-", "_") for name in sequence.split(";")]
    names = [_ALIASES.get(name, name) for name in spelt if name and name not in _IDLE_SAMPLERS]
    if unknown := [name for name in names if name not in _SAMPLERS]:
        raise ValueError(f"{_SEQUENCE} has the sampler {unknown[0]}, which is not supported.")
    is_on = {name: sampling.get(key, off) != off for name, (key, off) in _SAMPLERS.items()}
    used = [name for name in names if is_on[name]]
    # The usual order is also that of every file without a sequence.
    if used not in ([name for name in order if name in used] for order in (_SAMPLERS, _OUR_ORDER)):
        raise ValueError(f"{_SEQUENCE} has the order {';'.join(used)}, which is not supported.")
    left_out = {key for name, (key, _) in _SAMPLERS.items() if name not in names}
    return {key: value for key, value in sampling.items() if key not in left_out}
