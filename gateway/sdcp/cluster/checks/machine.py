"""Whether `sdcp up` would start here. It starts nothing, and downloads no weights."""

import platform

from sdcp.cluster import preflight
from sdcp.cluster.checks.report import Report
from sdcp.cluster.config import Config
from sdcp.cluster.exposure import check_exposure
from sdcp.cluster.models import check_tokenizers


def check_machine(config: Config) -> Report:
    report, api, local = Report(), config.api, config.local
    with report.checking("python"):
        preflight.check_python()
        report.add("ok", "python", f"{platform.python_version()}, with Triton, torch and NumPy 1")
    with report.checking("etcd"):
        report.add("ok", "etcd", preflight.find_etcd())
    with report.checking("api"):
        check_exposure(api, api.host)
        preflight.check_port(api.host, api.port, "pass another to `sdcp up` with --port")
        report.add("ok", "api", f"{api.url} is free")
    with report.checking("models"):
        checkpoints = check_tokenizers(local.target, local.drafter_models())
        report.add("ok", "models", f"one tokenizer in {', '.join(checkpoints)}")
        with report.checking("memory"):
            preflight.check_room(local, checkpoints)
            if all(checkpoint.weight_bytes() for checkpoint in checkpoints.values()):
                report.add("ok", "memory", "enough is free")
            else:
                report.add("skipped", "memory", "the weights are not on this machine yet")
    return report
