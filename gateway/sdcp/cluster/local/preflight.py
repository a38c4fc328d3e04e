"""Finds what would stop a local cluster, before anything is started."""

import importlib.metadata
import os
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from find_libpython import find_libpython

from sdcp.cluster.local.deployments import Deployed, Deployments
from sdcp.cluster.models.memory import HostMemory
from sdcp.cluster.models.selection import Models, check_models
from sdcp.cluster.settings.api_security import check_exposure
from sdcp.cluster.settings.config import Config, Deployment, Local, LocalModel
from sdcp.errors import UserError
from sdcp_models.checkpoints.engines import DEFAULT_VLLM_PYTHON, EngineName, vllm_is_missing

SUPPORTED_PYTHONS = ((3, 11), (3, 12))


def prepare(config: Config) -> list[Models[LocalModel]]:
    """Check the machine and download the models."""
    api, found = config.api, list[Models[LocalModel]]()

    def check(model: LocalModel) -> None:
        found.append(check_model(model))

    UserError.raise_together(
        check_python,
        find_etcd,
        partial(check_exposure, api, api.host),
        partial(api.address.check_free, "pass another with --port"),
        *(partial(check, model) for model in config.local_models()),
    )
    whole = [models.with_weights() for models in found]
    check_room(config.local, whole)
    return whole


def check_model(model: LocalModel) -> Models[LocalModel]:
    """Check a model's settings against its small files, downloading no weights."""
    found: list[Models[LocalModel]] = []

    def check_files() -> None:
        found.append(models := check_models(model))
        limit, longest = model.max_model_len, models.checkpoints[model.target].context()
        # An engine's own flags may lengthen the context.
        if limit and longest and limit > longest and not model.engine_args:
            raise UserError(
                f"--max-model-len is {limit}, and the model's context is {longest} tokens."
            )

    UserError.raise_together(
        model.read_chat_template, model.read_model_format, partial(check_vllm, model), check_files
    )
    return found[0]


def check_vllm(local: Deployment) -> None:
    python = local.vllm_python or DEFAULT_VLLM_PYTHON
    if local.engine == EngineName.VLLM and not python.is_file():
        raise UserError(f"{vllm_is_missing(python)}.")


def check_room(local: Local, wanted: Sequence[Models[LocalModel]]) -> None:
    deployments = Deployments()
    for models in wanted:
        deployments.add(Deployed(models))
    servers = deployments.servers()
    HostMemory().size_pools(servers, gateways=len(servers) + local.other_processes)


def check_python() -> None:
    if sys.version_info[:2] not in SUPPORTED_PYTHONS:
        raise UserError(
            f"The local Triton needs Python 3.11 or 3.12, and this is {sys.version.split()[0]}. "
            "Install with another, as in `make install PYTHON=python3.12` after removing .venv."
        )
    if find_libpython() is None:
        raise UserError(
            "Envoy and Triton embed Python, and this one has no shared libpython. Install it "
            "(on Debian, libpython3.11) or use a Python built with --enable-shared."
        )
    needed = ("nvidia-pytriton", "torch", "numpy")
    versions = {name: installed_version(name, "A local cluster", "local") for name in needed}
    if not versions["numpy"].startswith("1."):
        raise UserError(
            "The local Triton returns empty tensors under NumPy 2. Run `pip install 'numpy<2'`."
        )


def installed_version(package: str, needed_by: str, extra: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError as error:
        raise UserError(
            f"{package} is missing. {needed_by} needs sdcp installed with its extra "
            f"`{extra}`, as in `pip install '.[{extra}]'`."
        ) from error


def find_etcd() -> str:
    search = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if (etcd := shutil.which("etcd", path=search)) is None:
        raise UserError(
            "etcd is not on PATH. Install 3.4 or later, such as Debian's etcd-server. "
            "In a checkout, `make install` fetches it."
        )
    return etcd
