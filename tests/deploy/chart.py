"""The Helm chart as Kubernetes would take it: its objects, and the files of each pod."""

import base64
import json
from dataclasses import dataclass, field

import yaml

from sdcp.cluster.admin.certs import Authority
from tests.deploy.containers import DEPLOY, outside, run, settings_of

CHART = DEPLOY / "helm" / "sdcp"
EXAMPLE = DEPLOY / "helm" / "example.yaml"
RELEASE, NAMESPACE = "chat", "models"
ROLES = ("frontend", "router", "cache", "verifier", "drafter")


def template(values, release=RELEASE, chart=CHART):
    command = ["helm", "template", release, chart, "--namespace", NAMESPACE, "--values", EXAMPLE]
    return [*command, "--set-json", json.dumps(values)]


def documents(text):
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


@dataclass
class Release:
    objects: list
    claims: dict = field(default_factory=dict)
    """The folder of each volume claim that is not empty."""

    @classmethod
    def of(cls, values):
        return cls(documents(run(*template(values))))

    def find(self, kinds, role=None):
        name = "-".join(filter(None, [RELEASE, role]))
        (found,) = [o for o in self.objects if o["kind"] in kinds and o["metadata"]["name"] == name]
        return found

    def workload(self, role):
        return self.find(["Deployment", "StatefulSet"], role)["spec"]

    def pod(self, role):
        return self.workload(role)["template"]["spec"]

    def volumes(self, role):
        """By name, with those that each pod of a StatefulSet claims for itself."""
        claims = self.workload(role).get("volumeClaimTemplates", [])
        listed = {volume["name"]: volume for volume in self.pod(role)["volumes"]}
        return listed | {claim["metadata"]["name"]: claim for claim in claims}

    def roles_of(self, selector):
        pods = [o["spec"]["template"] for o in self.objects if "template" in o.get("spec", {})]
        labels = [pod["metadata"]["labels"] for pod in pods]
        return [
            own["app.kubernetes.io/component"] for own in labels if selector.items() <= own.items()
        ]

    def start(self, role, name, secrets, folder):
        """The settings that the gateway of this pod comes to."""
        (gateway,) = self.pod(role)["containers"]
        return settings_of(gateway["args"], *self.container(role, name, secrets, folder))

    def container(self, role, name, secrets, folder):
        """The variables and mounts of this pod's gateway."""
        (gateway,) = self.pod(role)["containers"]
        volumes = self.volumes(role)
        mounts = {m["mountPath"]: folder / name / m["name"] for m in gateway["volumeMounts"]}
        for mount in gateway["volumeMounts"]:
            place = mounts[mount["mountPath"]]
            place.parent.mkdir(exist_ok=True)
            if claimed := self.claimed(role, mount):
                place.symlink_to(claimed)
            else:
                place.mkdir()
            for file, text in self._files(volumes[mount["name"]], name, secrets, folder).items():
                (place / file).write_text(outside(text, mounts) if file.endswith("toml") else text)
        environment = {}
        for variable in gateway["env"]:
            if "valueFrom" in variable:
                assert variable["valueFrom"] == {"fieldRef": {"fieldPath": "metadata.name"}}
            value = variable.get("value", name)
            for earlier, its_value in environment.items():
                value = value.replace(f"$({earlier})", its_value)
            environment[variable["name"]] = value
        return environment, mounts

    def claimed(self, role, mount):
        volume = self.volumes(role)[mount["name"]]
        root = self.claims.get(volume.get("persistentVolumeClaim", {}).get("claimName"))
        return root and root / mount.get("subPath", "")

    def _files(self, volume, pod, secrets, folder):
        if "configMap" in volume:
            return self.find(["ConfigMap"], volume["configMap"]["name"].partition("-")[2])["data"]
        if "secret" in volume:
            return secrets[volume["secret"]["secretName"]]
        if volume.get("csi", {}).get("driver") == "csi.cert-manager.io":
            asked = {
                key.removeprefix("csi.cert-manager.io/"): value.replace("${POD_NAME}", pod)
                for key, value in volume["csi"]["volumeAttributes"].items()
            }
            assert asked["uri-sans"] == f"https://{asked['dns-names']}:9443"
            assert {"server auth", "client auth"} <= set(asked["key-usages"].split(","))
            return tls_secret(folder / "issuer", asked["organizationalunits"], asked["uri-sans"])
        return {}


def tls_secret(folder, role, uri):
    files = Authority(folder).issue("issued", role, uri)
    named = {"ca.crt": files.ca, "tls.crt": files.cert, "tls.key": files.key}
    return {name: file.read_text() for name, file in named.items()}


def decoded(secret):
    return {name: base64.b64decode(text).decode() for name, text in secret["data"].items()}
