"""The driver's main loop. ``conftest.py`` starts it in its own namespaces."""

import faulthandler
import fcntl
import socket
import struct
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def set_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a network namespace of its own"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    socket.sethostname("localhost")  # torchrl looks up the host's name
    # torch looks up the names of its peers, and must not turn to a name server for them.
    for name, text in {"nsswitch.conf": "hosts: files\n", "resolv.conf": "nameserver 127.0.0.1\n"}.items():
        if Path("/etc", name).exists():
            Path(name).write_text(text)
            subprocess.run(["mount", "--bind", name, f"/etc/{name}"], check=True)


def serve(pipe):
    from tests.cluster import scenarios
    from torchrl_devicefix.swap.switchboard import select

    while True:
        try:
            name, kwargs, selection = pipe.recv()
        except EOFError:
            return
        select(selection)
        faulthandler.dump_traceback_later(240)  # shows where a scenario hangs
        try:
            pipe.send((getattr(scenarios, name)(**kwargs), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


if __name__ == "__main__":
    set_up_loopback()
    serve(Connection(int(sys.argv[1])))
