"""A bridge with a name server. Each container joins it from its own namespace, with no route beyond it."""

import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from proof import output

NAME_SERVER = "10.89.0.1"


def ip(command: str) -> None:
    output("ip", *command.split())


class Network(ExitStack):
    def __init__(self, resolve: Callable[[str], list[str]]) -> None:
        super().__init__()
        self.resolve, self.joined = resolve, 0
        Path("/run/netns").mkdir(exist_ok=True)
        output("mount", "-t", "tmpfs", "tmpfs", "/run/netns")  # only this check's mount namespace sees it
        ip("link add containers type bridge")
        self.callback(ip, "link delete containers")
        ip(f"address add {NAME_SERVER}/24 dev containers")
        ip("link set containers up")
        server = self.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        server.bind((NAME_SERVER, 53))
        thread = threading.Thread(target=self._answer_names, args=[server], daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(server.sendto, b"", (NAME_SERVER, 53))  # ends the thread

    def next_address(self) -> str:
        return f"10.89.0.{self.joined + 2}"

    def join(self) -> list[str]:
        """Makes a namespace that has the next address, and returns the command that enters it."""
        name, address = f"container{self.joined}", self.next_address()
        self.joined += 1
        ip(f"netns add {name}")
        self.callback(ip, f"netns delete {name}")
        ip(f"link add {name} master containers up type veth peer name eth0 netns {name}")
        self.callback(ip, f"link delete {name}")
        for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {name} {command}")
        return ["nsenter", f"--net=/run/netns/{name}"]

    def _answer_names(self, server: socket.socket) -> None:
        while True:
            query, asker = server.recvfrom(512)
            if not query:
                return
            end = query.index(0, 12) + 5
            name = query[13 : 13 + query[12]].decode()  # the first label is enough
            found = self.resolve(name) if query[end - 4 : end - 2] == b"\0\1" else []
            header = query[:2] + bytes([0x85, 0x80, 0, 1, 0, len(found), 0, 0, 0, 0])
            records = (b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(a) for a in found)
            server.sendto(header + query[12:end] + b"".join(records), asker)
