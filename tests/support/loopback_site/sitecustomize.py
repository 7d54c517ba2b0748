"""Keeps the stores of a stock torchrun on loopback. Left alone, they listen on every interface."""

import socket

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, static_tcp_rendezvous
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler


def loopback_store(_host, port, world_size=None, is_master=False, *more, **options):
    if is_master:
        listener = socket.create_server(("127.0.0.1", port))
        port = listener.getsockname()[1]
        options |= {"master_listen_fd": listener.detach(), "wait_for_workers": False}
    return TCPStore("127.0.0.1", port, world_size, is_master, *more, **options)


c10d_rendezvous_backend.TCPStore = static_tcp_rendezvous.TCPStore = loopback_store
DynamicRendezvousHandler._create_tcp_store_server = lambda _, host, port: loopback_store(
    host, port, is_master=True
)
