"""Checks that `sdcp up` would start here, which start nothing and download no weights."""

import platform

from sdcp.cluster.doctor.report import Report
from sdcp.cluster.local import preflight
from sdcp.cluster.settings.api_security import check_exposure
from sdcp.cluster.settings.config import Config


def check_machine(config: Config) -> Report:
    report, api, local = Report(), config.api, config.local
    with report.checking("python"):
        preflight.check_python()
        report.add("ok", "python", f"{platform.python_version()}, with Triton, torch and NumPy 1")
    with report.checking("etcd"):
        report.add("ok", "etcd", preflight.find_etcd())
    with report.checking("api"):
        check_exposure(api, api.host)
        api.address.check_free("pass another to `sdcp up` with --port")
        report.add("ok", "api", f"{api.url} is free")
    with report.checking("models"):
        found = list(map(preflight.check_model, config.local_models()))
        checkpoints = {name: own for models in found for name, own in models.checkpoints.items()}
        notes = [note for models in found for note in models.notes]
        report.add("ok", "models", " ".join([f"{', '.join(checkpoints)}.", *notes]))
        with report.checking("memory"):
            preflight.check_room(local, found)
            if all(checkpoint.weight_bytes() for checkpoint in checkpoints.values()):
                report.add("ok", "memory", "enough is free")
            else:
                report.add("skipped", "memory", "the weights are not on this machine yet")
    return report
