import asyncio

from sdcp.cli.common import ConfigFile, out
from sdcp.cli.running_cluster import print_report
from sdcp.cluster.admin.instances import find_instances
from sdcp.cluster.doctor.cluster import check_cluster
from sdcp.cluster.doctor.machine import check_machine
from sdcp.cluster.settings.loading import load_config


def doctor(config: ConfigFile = None) -> None:
    """Check certificates, reachability, versions and models, and say how to fix each fault."""
    if instances := find_instances(config):
        print_report(asyncio.run(check_cluster(instances)))
    else:
        out.print("No cluster is running, so this checks what `sdcp up` needs.\n")
        print_report(check_machine(load_config(config)))
