"""The settings in the tables `timing` and `limits`. docs/configuration.md describes each."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Timing(Section):
    status_ttl_s: PositiveFloat = 3
    call_timeout_s: PositiveFloat = 3
    model_timeout_s: PositiveFloat = 60
    receive_s: PositiveFloat = 30
    idle_s: PositiveFloat = 75
    output_wait_s: PositiveFloat = 1
    batch_s: Annotated[float, Field(ge=0, le=1)] = 0.05
    check_s: PositiveFloat = 1
    stall_s: PositiveFloat = 5
    drain_s: PositiveFloat = 20
    finish_s: PositiveFloat = 600
    linger_s: PositiveFloat = 30
    lease_s: PositiveFloat = 120
    abandon_s: PositiveFloat = 300
    outage_s: PositiveFloat = 3600
    retention_s: PositiveFloat = 600
    stored_s: PositiveFloat = 30 * 24 * 3600
    page_s: PositiveFloat = 24 * 3600
    compact_s: PositiveFloat = 60


class Limits(Section):
    sessions: PositiveInt = 64
    requests: PositiveInt = 4096
    choices: PositiveInt = 32
    prefill_chunk: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    cache_mb: PositiveInt = 512
    store_mb: NonNegativeInt = 4096
    kv_cache: Literal["measured", "always", "off"] = "measured"
    publish_share: Annotated[float, Field(gt=0, le=1)] = 0.01
    back_off: bool = True
    branches: NonNegativeInt = 8
    suffix_tokens: Annotated[int, Field(ge=0, le=100_000_000)] | None = None
    pack_logs: bool = Field(default=True, exclude=True)
    """Saved settings may hold this member, which has no effect: logs are always packed."""

    @property
    def cpu_chunk(self) -> int:
        """The prefill chunk on a CPU, and the unit in which routers measure a prompt."""
        return self.prefill_chunk or 128

    @property
    def suffix_capacity(self) -> int:
        """The suffix index's size in tokens, which by default is 0 if KV caching is off."""
        if self.suffix_tokens is not None:
            return self.suffix_tokens
        return 0 if self.kv_cache == "off" else 500_000
