"""Every setting, with its type and default. Each class is a table of the TOML file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tomli_w
from pydantic import AfterValidator, Field, HttpUrl, NonNegativeInt, PositiveInt

from sdcp.adapters.tls.files import TlsFiles
from sdcp.cluster.settings.addresses import Address, base_uri, host_and_port
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role
from sdcp.runtime.tuning import Limits, Section, Timing
from sdcp_models.checkpoints.engines import EngineName
from sdcp_models.interface.precision import Precision

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These two words may stand in place of a draft model's name.
LOOKUP = "lookup"
AUTO = "auto"

_NEEDS = {
    Role.ROUTER: ("uri", "etcd"),
    Role.VERIFIER: ("uri", "routers", "etcd", "triton"),
    Role.DRAFTER: ("uri", "routers"),
    Role.CACHE: ("uri",),
    Role.FRONTEND: ("routers",),
    Role.OPERATOR: ("routers",),
}

# `sdcp serve` passes its settings to the Python inside Envoy in these variables.
ROLE_VARIABLE = "_SDCP_ROLE"
CONFIG_VARIABLE = "_SDCP_CONFIG"

T = TypeVar("T")
BaseUri = Annotated[str, AfterValidator(base_uri)]
HostPort = Annotated[str, AfterValidator(host_and_port)]
HexDigest = Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")]
# Paths are made absolute, since other commands read the files later from other folders.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Etcd(Section):
    endpoints: Annotated[list[HostPort], Field(min_length=1)]
    tls: TlsFiles


class Triton(Section):
    address: HostPort
    model: str | None = None  # The default is "draft" for a drafter and "target" for a verifier.
    tls: TlsFiles | None = None
    allow_plaintext: bool = False

    def check_is_private(self) -> None:
        if not (self.tls or self.allow_plaintext or Address.parse(self.address).is_loopback):
            raise UserError(
                f"Prompts and answers would cross the network to {self.address} unencrypted. "
                "Set triton.tls, or triton.allow_plaintext if the network itself protects them."
            )


def _folder_or_bucket(text: str) -> str:
    if "://" not in text and text:
        return str(Path(text).expanduser().absolute())
    if not re.fullmatch(r"s3://[^/]+(/.*)?", text):
        raise ValueError("expected a folder, or s3://BUCKET/PREFIX")
    return text.rstrip("/")


def _http_url(text: str) -> str:
    return str(HttpUrl(text)).rstrip("/")


class Store(Section):
    """The object store, which holds level 3 of the cache and the stored answers."""

    location: Annotated[str, AfterValidator(_folder_or_bucket)] | None = None
    answers: Annotated[str, AfterValidator(_folder_or_bucket)] | None = None
    """The location of stored answers. Caches may share it, so that any can serve any answer."""
    endpoint: Annotated[str, AfterValidator(_http_url)] | None = None
    ca: AbsolutePath | None = None


class ApiTls(Section):
    cert: AbsolutePath
    key: AbsolutePath


def web_origin(text: str) -> str:
    """Spell an origin as browsers do: in lower case, with no final slash or default port."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#@*\s]+", origin):
        raise ValueError('an origin is "*", or has the form https://app.example.com')
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def web_host(text: str) -> str:
    host = text.strip().lower().removesuffix(".")
    if not re.fullmatch(r"\*|[a-z0-9_.-]+", host):
        raise ValueError('a host is "*", or has the form llm.example.com, with no scheme or port')
    return host


def _read_text(file: Path | None, what: str) -> str | None:
    try:
        return file.read_text("utf-8-sig") if file else None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the {what} in {file} as UTF-8 text: {error}") from error


class ModelOptions(Section):
    """The settings for how the API presents a model."""

    name: str | None = None
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    chat_template: AbsolutePath | None = None
    model_format: AbsolutePath | None = None
    generation_config: Literal["auto", "off"] = "auto"

    def read_chat_template(self) -> str | None:
        return _read_text(self.chat_template, "chat template")

    def read_model_format(self) -> str | None:
        return _read_text(self.model_format, "model's format")

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ModelOptions.model_fields}


class ApiModel(ModelOptions):
    model: str
    model_digest: HexDigest | None = None
    draft_digests: list[HexDigest] = Field(default=[])  # These add to its repository's drafter.

    @property
    def served_name(self) -> str:
        return self.name or self.model


def _meaning_of_prediction_counts(text: str) -> str:
    if text != "openai":
        raise ValueError(
            "delete this setting, and read drafts from usage.sdcp.accepted_draft_tokens and "
            "rejected_draft_tokens. The prediction counts now have only the meaning 'openai'"
        )
    return text


class Api(ApiModel):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] = 8080
    model: str = DEFAULT_TARGET
    models: list[ApiModel] = Field(default=[])  # These are served beside `model`.
    keys_file: AbsolutePath | None = None
    tls: ApiTls | None = None
    allow_unauthenticated: bool = False
    access_log: bool = True
    cache_scope: Literal["key", "cluster"] = "key"
    allowed_hosts: list[Annotated[str, AfterValidator(web_host)]] = Field(default=[])
    cors_origins: list[Annotated[str, AfterValidator(web_origin)]] = Field(default=[])
    prediction_tokens: Annotated[str, AfterValidator(_meaning_of_prediction_counts)] = "openai"
    separate_reasoning: bool = True

    def all_models(self) -> list[ApiModel]:
        models = [self, *self.models]
        check_names([model.served_name for model in models], "api.models")
        return models

    @property
    def address(self) -> Address:
        return Address(self.host, self.port)

    @property
    def url(self) -> str:
        return f"http{'s' * bool(self.tls)}://{self.address}"


def check_names(names: list[str], setting: str) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"In {setting}, two models are called {name}. Give each its own name.")


def device_name(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text):
        raise ValueError("a device is auto, cpu, cuda or cuda:N")
    return text


Device = Annotated[str, AfterValidator(device_name)]


class Deployment(Section):
    """A target and its drafters, as a local cluster runs them."""

    target: str
    drafts: list[str] = Field(default=[AUTO])
    verifiers: PositiveInt = 1
    drafters: NonNegativeInt | None = None  # The default is one for each draft model.
    target_kv_mb: PositiveInt | None = None
    draft_kv_mb: PositiveInt | None = None
    devices: Annotated[list[Device], Field(min_length=1)] = Field(default=["auto"])
    draft_devices: list[Device] = Field(default=[])
    precision: Precision = Precision.EXACT
    engine: EngineName | None = None  # The default is llamacpp for a GGUF target, or else native.
    engine_args: str = ""
    vllm_python: AbsolutePath | None = None

    def drafter_models(self) -> list[str]:
        count = len(self.drafts) if self.drafters is None else self.drafters
        return (self.drafts * count)[:count]


class LocalModel(Deployment, ModelOptions):
    @property
    def served_name(self) -> str:
        return self.name or self.target


class Local(Deployment):
    """The settings for the processes that `sdcp up` starts."""

    target: str = DEFAULT_TARGET
    models: list[LocalModel] = Field(default=[])  # These are started beside `target`.
    routers: PositiveInt = 1
    caches: PositiveInt = 1
    etcd_nodes: PositiveInt = 1
    threads: NonNegativeInt = 0

    @property
    def other_processes(self) -> int:
        """The number of processes that serve no model, with etcd and the front end as two."""
        return self.routers + self.caches + 2

    def completed(self, model: LocalModel) -> LocalModel:
        """Give a model this table's devices and KV pool sizes, where it has none of its own."""
        inherited = {"devices", "draft_devices", "target_kv_mb", "draft_kv_mb"}
        unset = inherited - model.model_fields_set
        return model.model_copy(update={name: getattr(self, name) for name in unset})


class Config(Section):
    version: Literal[1] = 1
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] = "local"
    uri: BaseUri | None = None
    listen: HostPort | None = None
    metrics: HostPort | None = None
    routers: list[BaseUri] = Field(default=[])
    caches: list[BaseUri] = Field(default=[])
    verifiers: list[BaseUri] = Field(default=[])
    tls: TlsFiles | None = None
    etcd: Etcd | None = None
    triton: Triton | None = None
    store: Store = Store()
    lookup_tokenizer: str | None = None
    shards: dict[str, Annotated[list[BaseUri], Field(min_length=1)]] = Field(default={})
    draining_shards: list[str] = Field(default=[])
    api: Api = Api()
    timing: Timing = Timing()
    limits: Limits = Limits()
    local: Local = Local()

    def listen_address(self, role: Role) -> Address:
        if role == Role.FRONTEND and not self.listen:
            return self.api.address
        return Address.parse(self.listen or required(self.uri, "uri"))

    def mutual_tls(self) -> dict[str, TlsFiles]:
        """Return the TLS files, keyed by link: gateway, etcd or triton."""
        links: dict[str, Config | Etcd | Triton | None]
        links = {"gateway": self, "etcd": self.etcd, "triton": self.triton}
        return {use: link.tls for use, link in links.items() if link and link.tls}

    def local_models(self) -> list[LocalModel]:
        own = {name: getattr(self.local, name) for name in Deployment.model_fields}
        first = LocalModel(**own, **self.api.options())
        models = [first, *map(self.local.completed, self.local.models)]
        check_names([model.served_name for model in models], "local.models")
        return models

    def check_needs(self, role: Role) -> None:
        for setting in ("tls", *_NEEDS[role]):
            required(getattr(self, setting), setting)
        if role == Role.DRAFTER:
            required(self.triton or self.lookup_tokenizer, "triton or lookup_tokenizer")
        if role in (Role.VERIFIER, Role.DRAFTER) and self.triton:
            self.triton.check_is_private()
        if role == Role.FRONTEND and (unknown := {*self.draining_shards} - {*self.shards}):
            raise UserError(f"draining_shards names {min(unknown)!r}, which is not in shards.")

    def save(self, path: Path) -> Path:
        settings = self.model_dump(mode="json", exclude_defaults=True, exclude_none=True)
        if self.local.models:  # In these, even a default value overrides what is inherited.
            settings["local"]["models"] = [
                model.model_dump(mode="json", exclude_unset=True, exclude_none=True)
                for model in self.local.models
            ]
        path.write_text(tomli_w.dumps({"version": self.version, **settings}), encoding="utf-8")
        return path


def required(value: T | None, setting: str) -> T:
    if not value:
        raise UserError(f"This needs the setting {setting}. See docs/configuration.md.")
    return value
