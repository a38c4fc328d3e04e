from sdcp.cli.common import out
from sdcp.cluster.home import Home
from sdcp.cluster.local.supervisor import stop_cluster


def down() -> None:
    """Stop the local cluster. Unfinished sessions resume at the next start."""
    out.print("Stopped." if stop_cluster(Home.from_environment()) else "No cluster is running.")
