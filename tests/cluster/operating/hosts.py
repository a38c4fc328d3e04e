"""Machines that are network namespaces, joined by a switch that is another.

They sit in a user namespace, so they need no root, touch no real network and leave nothing behind.
"""

import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil


class Host:
    """A namespace lasts as long as the `cat` in it."""

    def __init__(self, stack, command, address=None):
        self.address = address
        self._stack = stack
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        keeper = stack.enter_context(subprocess.Popen([*command, "sh", "-c", "echo; cat"], **pipes))
        assert keeper.stdout.readline(), "this test needs user and network namespaces"
        self.pid = keeper.pid

    def command(self, *arguments):
        enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]
        return [*enter, *map(str, arguments)]

    def ip(self, *lines):
        subprocess.run(self.command("ip", "-b", "-"), input="\n".join(lines).encode(), check=True)

    def start(self, command, log, **options):
        with log.open("w") as output:
            process = subprocess.Popen(
                self.command(*command), stdout=output, stderr=output, **options
            )
        self._stack.callback(_kill, process)
        return process


class Network:
    def __init__(self, stack, size):
        self._switch = Host(stack, ["unshare", "--user", "--map-root-user", "--net"])
        self._switch.ip("link add name switch type bridge", "link set switch up")
        self.hosts = [self._add_host(stack, number) for number in range(1, size + 1)]

    def _add_host(self, stack, number):
        host = Host(stack, self._switch.command("unshare", "--net"), f"10.0.0.{number}")
        self._switch.ip(
            f"link add name port{host.pid} type veth peer name eth0 netns {host.pid}",
            f"link set port{host.pid} master switch up",
        )
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up")
        return host

    @contextmanager
    def without(self, host):
        """Its processes run on, and its packets vanish."""
        self._switch.ip(f"link set port{host.pid} nomaster")
        try:
            yield
        finally:
            self._switch.ip(f"link set port{host.pid} master switch")


@contextmanager
def network(size):
    with ExitStack() as stack:
        yield Network(stack, size)


def _kill(process):
    if process.poll() is None:
        for victim in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
    process.wait()
