"""A real GlusterFS volume on loopback, with a separate client and mount for each of two hosts.

Its management daemon refuses a brick on loopback, so the server and the clients are given their
translators directly: those of a volume with default options.
"""

import os
import shutil
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rig.faults import wait_for
from rig.processes import Process, free_port

_FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
IS_AVAILABLE = bool(
    shutil.which("glusterfsd") and _FAKETIME and os.getuid() == 0 and os.path.exists("/dev/fuse")
)
NEEDS = "needs root, FUSE, and Debian's glusterfs-client and libfaketime"
_TCP = {"transport-type": "tcp", "transport.address-family": "inet"}


def _write_graph(file, translators):
    """Each translator is named after its kind, and lies on the one before it."""
    lines, below = [], None
    for kind, options in translators.items():
        name = kind.partition("/")[2]
        lines += [f"volume {name}", f"type {kind}"]
        lines += [f"option {key} {value}" for key, value in options.items()]
        lines += [f"subvolumes {below}"] * bool(below) + ["end-volume"]
        below = name
    file.write_text("\n".join(lines) + "\n")
    return file


def _server_graph(folder, port):
    (brick := folder / "brick").mkdir()
    volume = uuid.uuid4()
    os.setxattr(brick, "trusted.glusterfs.volume-id", volume.bytes)
    listening = {
        "transport.socket.bind-address": "127.0.0.1",
        "transport.socket.listen-port": port,
        "auth.addr.io-stats.allow": "127.0.0.1",
        "auth-path": "io-stats",
    }
    return _write_graph(folder / "server.vol", {
        "storage/posix": {"directory": brick, "volume-id": volume},
        "features/access-control": {},
        "features/locks": {},
        "performance/io-threads": {},
        "debug/io-stats": {},
        "protocol/server": _TCP | listening,
    })  # fmt: skip


def _client_graph(folder, port):
    server = {"remote-host": "127.0.0.1", "remote-port": port, "remote-subvolume": "io-stats"}
    caches = ("write-behind", "open-behind", "quick-read", "md-cache")
    return _write_graph(folder / "client.vol", {
        "protocol/client": _TCP | server,
        "cluster/distribute": {},
        "features/utime": {"noatime": "on"},
        **{f"performance/{name}": {} for name in caches},
        "debug/io-stats": {},
    })  # fmt: skip


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def volume(folder, skew=0):
    """Yield the two mounts. The second client's clock is `skew` seconds ahead."""
    port, mounts = free_port(), [folder / "host0", folder / "host1"]
    ahead = {"LD_PRELOAD": _FAKETIME, "FAKETIME": f"+{skew}"}
    ahead |= {"NO_FAKE_STAT": 1, "DONT_FAKE_MONOTONIC": 1}
    Path("/run/gluster").mkdir(exist_ok=True)
    with ExitStack() as stack:

        def start(name, program, graph, *arguments, **variables):
            command = [program, "-N", "-f", graph, "-l", "-", *arguments]
            stack.callback(Process(folder / f"{name}.log", command, variables).kill)

        start("server", "glusterfsd", _server_graph(folder, port))
        wait_for(lambda: _is_listening(port))
        graph = _client_graph(folder, port)
        for mount, variables in zip(mounts, [{}, ahead if skew else {}], strict=True):
            mount.mkdir()
            start(mount.name, "glusterfs", graph, mount, **variables)
            wait_for(mount.is_mount)
            stack.callback(subprocess.run, ["umount", "--lazy", mount], check=True)
        yield mounts
