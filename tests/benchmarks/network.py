"""Hosts on one machine: network namespaces, each with a link to a bridge in a further one."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

from sides import BenchmarkError, Place


class Network:
    """A user namespace owns them all, so this needs no root. Each is held by a process, and ends with it."""

    def __init__(self, hosts: int, stack: ExitStack) -> None:
        self.stack = stack
        switch = self.hold(["unshare", "--user", "--map-root-user", "--net"])
        self.ip(switch, "link add switch up type bridge")
        self.hosts = [self.hold([*inside(switch), "unshare", "--net"]) for _ in range(hosts)]
        for number, host in enumerate(self.hosts, 1):
            self.ip(switch, f"link add port{number} up master switch type veth peer name wire netns {host}")
            self.ip(host, f"address add 192.0.2.{number}/24 dev wire", "link set wire up", "link set lo up")

    def hold(self, command: list[str]) -> int:
        holder = subprocess.Popen(
            [*command, "sh", "-c", "echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.stack.enter_context(holder)
        if not (holder.stdout and holder.stdout.readline()):
            raise BenchmarkError(
                "cannot make a network namespace; allow user namespaces, or leave this key out"
            )
        return holder.pid

    def ip(self, host: int, *commands: str) -> None:
        subprocess.run([*inside(host), "ip", "-batch", "-"], input="\n".join(commands).encode(), check=True)

    def places(self, ranks_a_host: int) -> list[Place]:
        ranks = len(self.hosts) * ranks_a_host
        variables = {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "192.0.2.1",
            "MASTER_PORT": "29500",
            "GLOO_SOCKET_IFNAME": "wire",
        }
        return [
            Place(inside(self.hosts[rank // ranks_a_host]), variables | {"RANK": str(rank)})
            for rank in range(ranks)
        ]

    def bytes_sent(self) -> list[int]:
        """By each host so far, headers included."""
        tables = (Path(f"/proc/{host}/net/dev").read_text() for host in self.hosts)
        return [int(table.partition("wire:")[2].split()[8]) for table in tables]


def inside(host: int) -> list[str]:
    return ["nsenter", "--user", "--net", "--preserve-credentials", "--target", str(host)]
