from functools import partial
from typing import Annotated, Any

import typer

from sdcp.cli import flags
from sdcp.cli.common import AsJson, ConfigFile, err, out, print_json, print_table
from sdcp.cli.running_cluster import with_admin
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.admin.models import add_model, list_models, remove_model
from sdcp.cluster.home import Home
from sdcp.cluster.local import preflight
from sdcp.cluster.local.control_file import AddModel, RemoveModel, check_supervised, place_order
from sdcp.cluster.models.download import fetch
from sdcp.cluster.settings.config import ApiModel, LocalModel
from sdcp.cluster.settings.loading import from_flags
from sdcp.errors import UserError
from sdcp.protocol.stored.catalogue import MAX_NAME_CHARACTERS

app = typer.Typer(
    help="Add, list and remove the models of a running cluster.", no_args_is_help=True
)

_COLUMNS = ["name", "digest", "verifiers", "drafters", "source"]


@app.command()
@flags.takes(
    flags.DRAFTS,
    flags.MODEL_NAME._replace(setting="name"),
    flags.Flag("local.verifiers", int, "Default: as many as the name has now, or 1.", most=1000),
    *flags.DEVICES,
    flags.PRECISION,
    flags.ENGINE,
    *flags.ENGINE_OPTIONS,
    *flags.MODEL_OPTIONS,
    flags.Flag("api.model_digest", str, "With --config: the weights or the identity to serve."),
    flags.Flag(
        "api.draft_digests",
        list[str],
        "With --config: a draft model beside its repository's. May repeat.",
    ),
)
def add(
    target: Annotated[str, typer.Option(help=flags.TARGET.help)],
    given: flags.Given,
    config: ConfigFile = None,
) -> None:
    """Serve another model or, under a name that is in use, a new version of one.

    The local cluster starts its verifiers and drafters. With --config, they must be up already.
    """
    name = given.setdefault("name", target)
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable() and name == name.strip()):
        raise UserError(
            f"--name must have 1 to {MAX_NAME_CHARACTERS} printable characters, and no space at "
            "either end."
        )
    if config:
        if any(setting.startswith("local.") for setting in given):
            raise UserError(
                "With --config this starts nothing, so it takes no flags for drafters, verifiers, "
                "devices or engines. Start those with `sdcp serve` first."
            )
        with_admin(config, partial(_publish, from_flags(ApiModel, given | {"model": target})))
    elif "api.model_digest" in given or "api.draft_digests" in given:
        flag = "--digest" if "api.model_digest" in given else "--draft-digest"
        raise UserError(f"{flag} needs --config. The local cluster learns it from the weights.")
    else:
        _start(from_flags(LocalModel, given | {"target": target}))
    out.print(f"The cluster serves {name}.")


def _start(model: LocalModel) -> None:
    from sdcp.app.model_loading import read_texts  # That module takes seconds to import.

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


async def _publish(model: ApiModel, admin: AdminClient) -> None:
    from sdcp.app.model_loading import read_texts

    read_texts(checkpoint := fetch(model.model, weights=False), model)
    await add_model(admin, model, checkpoint)


@app.command()
def remove(name: str, config: ConfigFile = None) -> None:
    """Take a name away. Its running answers finish, and then the local cluster stops its models."""
    if config:
        with_admin(config, partial(remove_model, name=name))
    else:
        place_order(Home.from_environment(), RemoveModel(remove=name))
    out.print(f"{name} takes no new requests.")


@app.command("list")
def show(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """List the names, and the weights that have verifiers but no name."""
    rows = with_admin(config, list_models)
    if as_json:
        print_json(rows)
    else:
        print_table(_COLUMNS, map(_cells, rows))


def _cells(row: dict[str, Any]) -> list[object]:
    unnamed = f"(earlier {row['earlier_name']})" if row["earlier_name"] else "(no name)"
    # A drafter has written its own name, which must not be able to steer the terminal.
    drafters = "".join(filter(str.isprintable, ", ".join(row["drafters"])))
    digest = row["digest"] and row["digest"][:12]
    return [row["name"] or unnamed, digest, row["verifiers"], drafters, row["source"]]
