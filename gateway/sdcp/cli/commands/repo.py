import asyncio
from pathlib import Path
from typing import Annotated

import typer

from sdcp.adapters.tls.files import TlsFiles
from sdcp.cli import flags
from sdcp.cli.common import out
from sdcp.cli.running_cluster import print_report
from sdcp.cluster.doctor.triton import check_repository
from sdcp.cluster.models import repository
from sdcp.cluster.settings.addresses import host_and_port
from sdcp.cluster.settings.config import AUTO, DEFAULT_TARGET, Local, Triton, device_name
from sdcp.cluster.settings.loading import from_flags
from sdcp.errors import UserError
from sdcp_models.interface.precision import Precision

app = typer.Typer(help="Build and check model repositories for Triton.", no_args_is_help=True)


@app.command()
@flags.takes(flags.ENGINE, *flags.ENGINE_OPTIONS)
def build(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is missing.")],
    target: Annotated[str, typer.Option(help="A hub name, folder or GGUF file.")] = DEFAULT_TARGET,
    draft: Annotated[str, typer.Option(help="The same, auto, or lookup for none.")] = AUTO,
    device: flags.OneDevice = "auto",
    precision: flags.CpuPrecision = Precision.EXACT,
    *,
    given: flags.Given,
) -> None:
    """Write a model repository, with code and weights, that a stock Triton server loads."""
    device = flags.checked("--device", device_name, device)
    own = {"target": target, "drafts": [draft], "devices": [device], "precision": precision}
    manifest = repository.build(folder, from_flags(Local, given | own), out.print)
    for name, model in manifest.models.items():
        out.print(f"{folder / name}: {model.source}, with the digest {model.model[:12]}")
    if "draft" not in manifest.models:
        out.print("It has no draft model. Drafters need lookup_tokenizer in place of triton.")
    out.print(f"Triton's Python needs the packages in {folder / repository.REQUIREMENTS}")
    out.print(f"Front ends need a copy of {folder / repository.TOKENIZER}, as api.model")
    out.print(f"That folder names the weights, whose digest is {manifest.models['target'].model}")


@app.command()
def check(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Compare with its digests too.")
    ] = None,
    triton: Annotated[str | None, typer.Option(help="The server's gRPC HOST:PORT.")] = None,
    draft_triton: Annotated[
        str | None, typer.Option(help="The draft model's, if it is another.")
    ] = None,
    no_draft: Annotated[bool, typer.Option("--no-draft", help="Test the target alone.")] = False,
    ca: Annotated[Path | None, typer.Option(help="For TLS: the server's CA.")] = None,
    cert: Annotated[Path | None, typer.Option(help="For TLS: our certificate.")] = None,
    key: Annotated[Path | None, typer.Option(help="For TLS: its key.")] = None,
) -> None:
    """Run an inference on each model of a server, and compare their tokenizers."""
    if not (folder or triton or draft_triton):
        raise UserError("Name a server with --triton HOST:PORT, a repository's folder, or both.")
    tls = TlsFiles(ca=ca, cert=cert, key=key) if ca and cert and key else None
    if not tls and (ca or cert or key):
        raise UserError("TLS needs all of --ca, --cert and --key.")
    servers = {}
    if triton:
        servers["target"] = Triton(
            address=flags.checked("--triton", host_and_port, triton), tls=tls
        )
    if (address := draft_triton or triton) and not no_draft:
        address = flags.checked("--draft-triton", host_and_port, address)
        servers["draft"] = Triton(address=address, tls=tls)
    print_report(asyncio.run(check_repository(folder, servers)))
