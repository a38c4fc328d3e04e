"""Settings from a TOML file, SDCP_* variables and flags, in rising order of precedence."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

import tomli_w
from pydantic import (
    AfterValidator,
    Field,
    HttpUrl,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from sdcp.adapters.tls import TlsFiles
from sdcp.errors import UserError, first_fault
from sdcp.tuning import Limits, Section, Timing

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOKUP = "lookup"  # in place of a draft model

T = TypeVar("T")


def base_uri(text: str) -> str:
    if not text.startswith("https://") or not text.isascii():
        raise ValueError("a base URI looks like https://host:port")
    HttpUrl(text)
    return text.rstrip("/")


def _host_and_port(text: str) -> str:
    address = urlsplit(f"//{text}")
    if address.netloc != text or not (address.hostname and address.port):
        raise ValueError("an address looks like host:port")
    return text


BaseUri = Annotated[str, AfterValidator(base_uri)]
HostPort = Annotated[str, AfterValidator(_host_and_port)]
# For files that commands read later, from any folder.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Etcd(Section):
    endpoints: Annotated[list[HostPort], Field(min_length=1)]
    tls: TlsFiles


class Triton(Section):
    address: HostPort
    model: str | None = None  # "draft" for a drafter and "target" for a verifier
    tls: TlsFiles | None = None


def _folder_or_bucket(text: str) -> str:
    if "://" not in text and text:
        return str(Path(text).expanduser().absolute())
    if not re.fullmatch(r"s3://[^/]+(/.*)?", text):
        raise ValueError("expected a folder, or s3://BUCKET/PREFIX")
    return text.rstrip("/")


def _http_url(text: str) -> str:
    return str(HttpUrl(text)).rstrip("/")


class Store(Section):
    """Level 3 of the cache."""

    location: Annotated[str, AfterValidator(_folder_or_bucket)] | None = None
    endpoint: Annotated[str, AfterValidator(_http_url)] | None = None


class ApiTls(Section):
    cert: AbsolutePath
    key: AbsolutePath


class Api(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = 8080
    model: str = DEFAULT_TARGET
    name: str | None = None
    keys_file: AbsolutePath | None = None
    tls: ApiTls | None = None
    allow_unauthenticated: bool = False
    cache_scope: Literal["key", "cluster"] = "key"

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http{'s' * bool(self.tls)}://{host}:{self.port}"


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text):
        raise ValueError("a device is auto, cpu, cuda or cuda:N")
    return text


Device = Annotated[str, AfterValidator(_device)]


class Local(Section):
    """What `sdcp up` starts."""

    target: str = DEFAULT_TARGET
    drafts: list[str] = Field(default=[DEFAULT_DRAFT])
    verifiers: PositiveInt = 1
    drafters: NonNegativeInt | None = None  # one for each draft model
    routers: PositiveInt = 1
    caches: PositiveInt = 1
    etcd_nodes: PositiveInt = 1
    threads: NonNegativeInt = 0
    target_kv_mb: PositiveInt | None = None
    draft_kv_mb: PositiveInt | None = None
    devices: Annotated[list[Device], Field(min_length=1)] = Field(default=["auto"])
    draft_devices: list[Device] = Field(default=[])

    def drafter_models(self) -> list[str]:
        count = len(self.drafts) if self.drafters is None else self.drafters
        return (self.drafts * count)[:count]


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SDCP_", env_nested_delimiter="__", extra="forbid")

    version: Literal[1] = 1
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] = "local"
    uri: BaseUri | None = None
    listen: HostPort | None = None
    metrics: HostPort | None = None
    routers: list[BaseUri] = []
    caches: list[BaseUri] = []
    verifiers: list[BaseUri] = []
    tls: TlsFiles | None = None
    etcd: Etcd | None = None
    triton: Triton | None = None
    store: Store = Store()
    lookup_tokenizer: str | None = None
    api: Api = Api()
    timing: Timing = Timing()
    limits: Limits = Limits()
    local: Local = Local()

    def save(self, path: Path) -> Path:
        settings = self.model_dump(mode="json", exclude_defaults=True, exclude_none=True)
        path.write_text(tomli_w.dumps({"version": self.version, **settings}), encoding="utf-8")
        return path


def load_config(file: Path | None, flags: Mapping[str, Any] | None = None) -> Config:
    """`flags` is nested like the file. A flag that is None was not given."""
    try:
        from_file = tomllib.loads(file.read_text(encoding="utf-8-sig")) if file else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file} as UTF-8 TOML: {error}") from error

    class Layered(Config):
        @classmethod
        def settings_customise_sources(
            cls, settings_cls: type[BaseSettings], *_: Any, **sources: Any
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            lowest = InitSettingsSource(settings_cls, from_file)
            return sources["init_settings"], sources["env_settings"], lowest

    try:
        return Layered(**_given(flags or {}))
    except ValidationError as error:
        place, reason = first_fault(error)
        reason = reason.replace("Extra inputs are not permitted", "there is no such setting")
        raise UserError(f"Setting {place}: {reason}. See docs/configuration.md.") from error
    except SettingsError as error:
        raise UserError(f"An SDCP_* variable for a list or table must be JSON: {error}") from error


def required(value: T | None, setting: str) -> T:
    if not value:
        raise UserError(f"This needs the setting {setting}. See docs/configuration.md.")
    return value


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    nested = {k: (_given(v) or None) if isinstance(v, Mapping) else v for k, v in flags.items()}
    return {name: value for name, value in nested.items() if value is not None}
