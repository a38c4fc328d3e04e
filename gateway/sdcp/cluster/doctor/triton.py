"""Checks of a model repository, and of a Triton server by a real inference."""

import secrets
from pathlib import Path

from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from sdcp.adapters.tls.files import GRPC_RECONNECT_OPTIONS
from sdcp.adapters.triton import TritonModel
from sdcp.cluster.doctor.certificates import presented_by, report_validity
from sdcp.cluster.doctor.report import Report
from sdcp.cluster.models.repository import Manifest
from sdcp.cluster.settings.config import Triton
from sdcp.errors import UserError
from sdcp.runtime.ports import NoAnswer
from sdcp.runtime.tuning import Timing
from sdcp_models.interface import messages

SAME_TOKENIZER = "Front ends need the target's tokenizer, and a draft model needs it as drafts_for."


async def check_model(
    report: Report, subject: str, triton: Triton, kind: str, timing: Timing
) -> messages.InfoReply:
    """Run an inference on a server's "target" or "draft" model, and return its `info`."""
    name = triton.model or kind
    if triton.tls:
        certificate = await presented_by(triton.address, triton.tls, timing.call_timeout_s)
        report_validity(report, subject, certificate, "Triton's certificate")
    version = await _server_version(triton, timing.call_timeout_s)
    model = TritonModel(triton.address, name, triton.tls, timing.model_timeout_s)
    try:
        info = await _infer(model, kind)
    except (NoAnswer, KeyError, ValueError) as error:
        raise UserError(
            f"{name} at {triton.address} failed an inference ({error}). Load the {kind} of "
            "`sdcp repo build` there; Triton's log says why a model does not load."
        ) from error
    finally:
        await model.close()
    where = f"Triton {version} at {triton.address}, on {info.device}"
    report.add("ok", subject, f"{name} ran an inference in {where}")
    return info


async def check_repository(folder: Path | None, servers: dict[str, Triton]) -> Report:
    """Check a repository's files, and that the servers, keyed "target" and "draft", serve it."""
    report, built, tokenizers = Report(), {}, {}
    if folder:
        manifest = Manifest.read(folder)
        built = manifest.models
        _check_files(report, folder, manifest)
    for kind, triton in servers.items():
        if folder and kind not in built:
            report.add("skipped", kind, f"{folder} was built without one")
            continue
        with report.checking(kind):
            served = await check_model(report, kind, triton, kind, Timing())
            tokenizers[kind] = served.tokenizer.hex()
            if folder:
                own = built[kind]
                digests = served.model.hex(), served.tokenizer.hex(), served.configuration
                if digests != (own.model, own.tokenizer, own.configuration or served.configuration):
                    raise UserError(
                        f"{triton.address} serves other weights, settings or tokenizer than "
                        f"{folder} holds. Load that repository there."
                    )
                report.add("ok", kind, f"the server's digests are those of {own.source}")
    if not servers:
        report.add("skipped", "server", "pass --triton to test one")
    report.agree("tokenizers", tokenizers, SAME_TOKENIZER)
    return report


def _check_files(report: Report, folder: Path, manifest: Manifest) -> None:
    try:
        changed = manifest.changed_files(folder)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if changed:
        names = ", ".join(changed[:5]) + f" and {len(changed) - 5} more" * (len(changed) > 5)
        report.add("FAULT", "files", f"Missing or changed: {names}. Copy or build them again.")
    else:
        report.add("ok", "files", f"{len(manifest.files)} match their digests")


async def _server_version(triton: Triton, timeout_s: float) -> str:
    credentials = triton.tls and triton.tls.grpc_credentials()
    try:
        async with InferenceServerClient(
            triton.address, creds=credentials, channel_args=GRPC_RECONNECT_OPTIONS
        ) as client:
            return str((await client.get_server_metadata(client_timeout=timeout_s)).version)
    except InferenceServerException as error:
        guard = "trusts our certificate" if triton.tls else "does not expect TLS"
        raise UserError(
            f"No Triton answers at {triton.address} ({error.message()}). "
            f"Check that this is its gRPC port, and that it runs and {guard}."
        ) from error


async def _infer(model: TritonModel, kind: str) -> messages.InfoReply:
    session = f"check {secrets.token_hex(8)}"
    trial: messages.Request = messages.DraftRequest(session, 0, "", [1, 2, 3], m=2)
    if kind == "target":
        trial = messages.VerifyRequest(session, 0, "", [1, 2, 3], draft=[4], rule=messages.GREEDY)
    release = messages.ReleaseRequest(session)
    info, reply, _ = await model.run([messages.InfoRequest(), trial, release])
    has_token = isinstance(reply, messages.VerifyReply | messages.DraftReply)
    if not (isinstance(info, messages.InfoReply) and has_token):
        raise ValueError(reply.error if isinstance(reply, messages.Refusal) else "it gave no token")
    return info
