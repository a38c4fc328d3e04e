"""Checks of one gateway: its settings and files, and whether it answers."""

from urllib.parse import urlsplit

import aiohttp

from sdcp.cluster.admin.client import AdminClient, read_metric
from sdcp.cluster.admin.instances import Instance
from sdcp.cluster.doctor import certificates
from sdcp.cluster.doctor.report import Report
from sdcp.cluster.settings.api_security import check_exposure
from sdcp.cluster.settings.tls_files import client_context, read_chain
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.problems import Forbidden, Problem
from sdcp.rpc.peers import Client


def check_files(report: Report, instance: Instance) -> None:
    name, config = instance.name, instance.config
    with report.checking(name):
        config.check_needs(instance.role)
    if not instance.is_here:
        where = "not on this machine" if instance.role == Role.OPERATOR else f"on {instance.host}"
        report.add("skipped", name, f"its files are {where}")
        return
    for use, files in config.mutual_tls().items():
        with report.checking(name):
            client_context(files)
            certificate = read_chain(files.cert)[0]
            if use == "gateway":  # etcd and Triton may trust other CAs than their own.
                certificates.check_chain(files)
                certificates.check_holder(certificate, str(files.cert), instance.role, config.uri)
            certificates.report_validity(report, name, certificate, str(files.cert))
    if instance.role == Role.FRONTEND:
        with report.checking(name):
            check_exposure(config.api, config.listen_address(Role.FRONTEND).host)
            if tls := config.api.tls:
                certificates.report_validity(report, name, read_chain(tls.cert)[0], str(tls.cert))


async def check_answers(
    report: Report, admin: AdminClient, name: str, role: Role, uri: str
) -> None:
    """Check the certificate that a gateway presents, and call it. Front ends need `check_api`."""
    wait_s = admin.config.timing.call_timeout_s
    certificate = await certificates.presented_by(urlsplit(uri).netloc, admin.tls, wait_s)
    certificates.check_holder(certificate, f"The certificate that {uri} presents", role, uri)
    certificates.report_validity(report, name, certificate, "the certificate that it presents")
    try:
        faults = (await Client(admin.transport, uri, wait_s).usage()).cache_faults
    except Forbidden:  # Our certificate is no operator's, but the gateway has answered.
        faults = None
    except Problem as problem:
        raise UserError(
            f"{uri} does not serve ({problem}). Read its log, and check that its tls.ca holds "
            f"the issuer of {admin.tls.cert}."
        ) from problem
    report.add("ok", name, f"answers at {uri}")
    if faults and role == Role.CACHE:
        report.add("warning", name, f"Its store has failed {faults} times. Its log says why.")


async def check_api(report: Report, admin: AdminClient, instance: Instance) -> None:
    try:
        await admin.frontend_usage(instance)
    except aiohttp.ClientResponseError as error:
        raise UserError(
            f"{instance.uri}/health answers {error.status}. A front end needs a router, and a "
            "verifier with the tokenizer and weights that it names. That page says what is missing."
        ) from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise UserError(
            f"Cannot reach {instance.uri} ({str(error) or 'timed out'}). Start it, or check its "
            "uri and api settings. SSL_CERT_FILE names a private CA."
        ) from error
    report.add("ok", instance.name, f"answers at {instance.uri}")


async def read_version(report: Report, instance: Instance) -> str | None:
    if not (address := instance.config.metrics and instance.reach(instance.config.metrics)):
        report.add("skipped", instance.name, "its version needs a `metrics` address in reach")
        return None
    samples = await read_metric(address, "sdcp_ready", instance.config.timing.call_timeout_s)
    if len(samples) != 1:
        text = f"No metrics at {address}. Check the setting `metrics` and the firewall."
        report.add("warning", instance.name, text)
        return None
    if not (ready := samples[0]).value:
        text = "It is not ready: it is draining, or has lost its Triton or etcd. Read its log."
        report.add("FAULT", instance.name, text)
    return ready.labels["version"]
