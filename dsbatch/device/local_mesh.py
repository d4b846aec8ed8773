"""An all-gather of a few numbers between the ranks of one machine, over Unix sockets.

The monitor needs two all-gathers in each step. Under NCCL each would make the host wait for the device, and
gloo passes a message through several threads, which takes longer than all the monitor's other work in a step.
"""

import select
import socket
import tempfile
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

MAX_RANKS = 16
"""The largest world size for a mesh, in which each rank has a socket to every other rank."""


class LocalMesh:
    def __init__(self, peers: dict[int, socket.socket], rank: int, timeout_seconds: float) -> None:
        self._peers, self._rank = peers, rank
        for peer in peers.values():
            peer.settimeout(timeout_seconds)

    @classmethod
    def connect(
        cls, rank: int, gather_objects: Callable[[Any], list[Any]], timeout_seconds: float
    ) -> "LocalMesh | None":
        """Call it on all ranks. All get None if any rank cannot reach another, as on several machines."""
        peers: dict[int, socket.socket] = {}
        with ExitStack() as stack:
            try:
                address = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='dsbatch-'))}/socket"
                listener = stack.enter_context(_socket())
                listener.bind(address)
                listener.listen(MAX_RANKS)
            except OSError:
                address = ""
            addresses = gather_objects(address)
            try:
                for lower in range(rank) if all(addresses) else ():
                    peers[lower] = _socket()
                    peers[lower].connect(addresses[lower])  # It does not wait for the accept.
                    peers[lower].send(bytes([rank]))
            except OSError:
                address = ""
            if not all(gather_objects(address)):
                for peer in peers.values():
                    peer.close()
                return None
            for _ in addresses[rank + 1 :]:
                peer = listener.accept()[0]
                peers[peer.recv(1)[0]] = peer
        return cls(peers, rank, timeout_seconds)

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """All-gather `values`, and return a list by rank for each."""
        if not self._peers:
            return [[float(value)] for value in values]
        own = array("d", values)
        message, rows = own.tobytes(), [own] * (len(self._peers) + 1)
        try:
            for rank, peer in self._peers.items():  # noqa: B007
                peer.send(message)
            for rank, peer in self._peers.items():
                if not (received := peer.recv(len(message) + 1)):
                    raise ConnectionResetError("Connection closed by peer")
                if len(received) != len(message):
                    raise ConnectionError("it made a different call, and all ranks must make the same calls")
                rows[rank] = array("d", received)
        except OSError as error:
            raise RuntimeError(
                f"Rank {self._rank} cannot exchange figures with rank {rank}: {error}"
            ) from error
        return list(map(list, zip(*rows, strict=True)))

    def lost_peer(self) -> int | None:
        """A rank whose process has ended, and so has closed its socket."""
        poller = select.poll()
        for peer in self._peers.values():
            poller.register(peer, select.POLLHUP)
        closed = {descriptor for descriptor, _ in poller.poll(0)}
        return next((rank for rank, peer in self._peers.items() if peer.fileno() in closed), None)


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
