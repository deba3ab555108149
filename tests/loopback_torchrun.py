"""torchrun, with its store bound to loopback: by itself it listens on every interface."""

import socket

from torch.distributed import TCPStore, run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous


def loopback_store(host, port, *arguments, **options):
    listener = socket.create_server((host, port))
    return TCPStore(host, port, *arguments, **options, master_listen_fd=listener.detach())


static_tcp_rendezvous.TCPStore = loopback_store
run.main()
