"""`sdcp model`."""

import json
from functools import partial
from typing import Annotated, Any

import typer

from sdcp.cli.common import (
    AsJson,
    ChatTemplate,
    ConfigFile,
    Devices,
    DraftDevices,
    Drafts,
    Engine,
    EngineArgs,
    GenerationConfig,
    MaxModelLen,
    TargetPrecision,
    VllmPython,
    api_model,
    err,
    out,
    print_table,
)
from sdcp.cli.running_cluster import with_admin
from sdcp.cluster.admin.catalogue import change_catalogue, check_tokenizer, version_at
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.admin.models import list_models
from sdcp.cluster.home import Home
from sdcp.cluster.local import preflight
from sdcp.cluster.local.control_file import AddModel, RemoveModel, check_supervised, place_order
from sdcp.cluster.local.saved_models import absolute_source
from sdcp.cluster.models.digests import named_drafters, named_model
from sdcp.cluster.models.download import fetch
from sdcp.cluster.settings.config import ApiModel, LocalModel
from sdcp.cluster.settings.loading import from_flags
from sdcp.errors import UserError
from sdcp.protocol.extensions.wanted import describe_model
from sdcp.protocol.stored.catalogue import MAX_NAME_CHARACTERS, Catalogue
from sdcp.protocol.wire.messages import StatusRole

app = typer.Typer(
    help="Add, list and remove the models of a running cluster.", no_args_is_help=True
)

_COLUMNS = ["name", "digest", "verifiers", "drafters", "source"]


@app.command()
def add(
    target: Annotated[str, typer.Option(help="A hub name, folder, LoRA adapter or GGUF file.")],
    draft: Drafts = None,
    name: Annotated[
        str | None, typer.Option(help="The name that clients use. Default: the target's.")
    ] = None,
    verifiers: Annotated[
        int | None, typer.Option(max=1000, help="Default: as many as the name has now, or 1.")
    ] = None,
    device: Devices = None,
    draft_device: DraftDevices = None,
    precision: TargetPrecision = None,
    engine: Engine = None,
    engine_args: EngineArgs = None,
    vllm_python: VllmPython = None,
    max_model_len: MaxModelLen = None,
    chat_template: ChatTemplate = None,
    generation_config: GenerationConfig = None,
    config: ConfigFile = None,
    digest: Annotated[
        str | None,
        typer.Option(help="With --config: the weights or the identity to serve."),
    ] = None,
    draft_digest: Annotated[
        list[str] | None,
        typer.Option(help="With --config: a draft model beside its repository's. May repeat."),
    ] = None,
) -> None:
    """Serve another model or, under a name that is in use, a new version of one.

    The local cluster starts its verifiers and drafters. With --config, they must be up already.
    """
    name = target if name is None else name
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable() and name == name.strip()):
        raise UserError(
            f"--name must have 1 to {MAX_NAME_CHARACTERS} printable characters, and no space at "
            "either end."
        )
    options = api_model(name, max_model_len, chat_template, generation_config)
    local: dict[str, Any] = {
        "drafts": draft or None,
        "verifiers": verifiers,
        "precision": precision,
    }
    local |= {"devices": device or None, "draft_devices": draft_device or None}
    local |= {"engine": engine, "engine_args": engine_args, "vllm_python": vllm_python}
    if config:
        if any(value is not None for value in local.values()):
            raise UserError(
                "With --config this starts nothing, so it takes no flags for drafters, verifiers, "
                "devices or engines. Start those with `sdcp serve` first."
            )
        digests = {"model_digest": digest, "draft_digests": draft_digest or None}
        model = from_flags(ApiModel, options | digests | {"model": target})
        with_admin(config, partial(_publish, name, model))
    elif digest or draft_digest:
        flag = "--digest" if digest else "--draft-digest"
        raise UserError(f"{flag} needs --config. The local cluster learns it from the weights.")
    else:
        _start(from_flags(LocalModel, options | local | {"target": target}))
    out.print(f"The cluster serves {name}.")


def _start(model: LocalModel) -> None:
    from sdcp.app.model_loading import read_texts  # It takes seconds to import.

    check_supervised(home := Home.from_environment())
    models = preflight.check_model(model)
    read_texts(models.checkpoints[model.target], model)
    for note in models.notes:
        err.print(note)
    pinned = models.with_weights().pinned()
    with err.status("Waiting for the models to load."):
        notes = place_order(home, AddModel(add=pinned))
    for note in notes:
        err.print(note)


async def _publish(name: str, model: ApiModel, admin: AdminClient) -> None:
    from sdcp.app.model_loading import read_texts

    checkpoint = fetch(model.model, weights=False)
    read_texts(checkpoint, model)
    wanted = named_model(model, checkpoint, "--digest")
    verifiers = [s for s in await admin.instances() if s.role == StatusRole.VERIFIER]
    own = list(filter(wanted.admits, verifiers))
    if len({status.identity for status in own}) != 1:
        fault = "Verifiers with different logits have" if own else "No verifier has"
        choices = ", ".join(sorted(set(map(describe_model, own or verifiers)))) or "none"
        raise UserError(
            f"{fault} the weights {wanted.digest.hex()} as {model.model} configures them. Start "
            f"the right ones, or choose among those that are up with --digest: {choices}."
        )
    version = version_at(own[0], absolute_source(model.model), model)
    check_tokenizer(checkpoint, version)
    drafters = named_drafters(model.model, model.draft_digests)
    await change_catalogue(admin.routers, lambda old: old.with_version(name, version, drafters))


@app.command()
def remove(name: str, config: ConfigFile = None) -> None:
    """Take a name away. Its running answers finish, and then the local cluster stops its models."""
    if config:
        with_admin(config, partial(_withdraw, name))
    else:
        place_order(Home.from_environment(), RemoveModel(remove=name))
    out.print(f"{name} takes no new requests.")


async def _withdraw(name: str, admin: AdminClient) -> None:
    names = [row["name"] for row in await list_models(admin) if row["name"]]
    if name not in names:
        raise UserError(f"No model is called {name}. The models are: {', '.join(names)}.")
    await change_catalogue(admin.routers, partial(Catalogue.with_version, name=name, version=None))


@app.command("list")
def show(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """List the names, and the weights that have verifiers but no name."""
    rows = with_admin(config, list_models)
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(_COLUMNS, list(map(_cells, rows)))


def _cells(row: dict[str, Any]) -> list[object]:
    unnamed = f"(earlier {row['earlier_name']})" if row["earlier_name"] else "(no name)"
    # A drafter has written its own name, which must not be able to steer the terminal.
    drafters = "".join(filter(str.isprintable, ", ".join(row["drafters"])))
    digest = row["digest"] and row["digest"][:12]
    return [row["name"] or unnamed, digest, row["verifiers"], drafters, row["source"]]
