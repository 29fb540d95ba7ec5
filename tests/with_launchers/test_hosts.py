"""Two hosts: network namespaces joined by a veth pair, whose names resolve to loopback."""

import subprocess
import sys

import pytest

from rig import mcore
from rig.processes import JOB, job_variables, needs

pytestmark = [needs("unshare", "--net", "--uts", "true"), needs("ip", "link")]


@pytest.fixture
def hosts(start):
    """For each host, what a command has to begin with to run there."""
    script = "hostname localhost; ip link set lo up; echo UP; exec sleep 900"
    holders = [start("unshare", "--net", "--uts", "sh", "-c", script) for _ in range(2)]
    for holder in holders:
        holder.wait_until_it_says("UP")
    enter = [["nsenter", f"--target={holder.pid}", "--net", "--uts"] for holder in holders]
    pair = f"ip link add cable type veth peer name cable netns {holders[1].pid}"
    subprocess.run([*enter[0], *pair.split()], check=True)
    for number, prefix in enumerate(enter, 1):
        script = f"ip address add 10.9.0.{number}/24 dev cable && ip link set cable up"
        subprocess.run([*prefix, "sh", "-c", script], check=True)
    return enter


@pytest.mark.parametrize(
    ("variables", "transport"),
    [
        ({"NEMO_CKPT_FIX_DISABLE": "all", "FORGET_INTERFACE": 1}, None),
        ({}, "gloo"),
        ({"FORGET_INTERFACE": 1}, "gloo"),
        ({"LATER_INTERFACE": "lo"}, "nccl"),
    ],
    ids=["stock", "interface named", "no interface named", "wrong interface named"],
)
def test_two_hosts(tmp_path, start, hosts, variables, transport):
    (run,) = mcore.folders(tmp_path, "run")
    shared = job_variables() | {"GLOO_SOCKET_IFNAME": "cable", "WORLD_SIZE": 2} | variables
    # The first host knows itself by its name, as one that starts a job does.
    jobs = [
        start(*host, sys.executable, JOB, run, 2, RANK=rank, MASTER_ADDR=master,
              MASTER_PORT=29500, **shared)
        for rank, (host, master) in enumerate(zip(hosts, ["localhost", "10.9.0.1"], strict=True))
    ]  # fmt: skip
    assert [job.result()["transports"] for job in jobs] == [[transport] * 2 * bool(transport)] * 2
    assert ("gloo cannot connect" in jobs[0].log) == (transport == "nccl")
    assert [mcore.reload(run / name) for name in "12"] == [1, 2]
