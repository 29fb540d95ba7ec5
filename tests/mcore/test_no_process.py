"""Saves start no process, so nothing that trips up a helper process can stop them."""

import runpy
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from nemo_ckpt_fix.testing import ranks
from rig import ROOT, clean_environment, inherited_path, kinds, launch, mcore, run
from rig.faults import wait_for
from rig.mcore import CALLERS, MINOR, folders, on_stock, reload, save, state

spawns_a_manager = pytest.mark.skipif(MINOR < 8, reason="0.7 forks its Manager")


def save_in_every_mode(parent, modes=("sync", *CALLERS)):
    for mode, path in zip(modes, folders(parent, *modes), strict=True):
        save(state(3), path, mode)


def assert_all_reload(parent, modes=("sync", *CALLERS)):
    assert [reload(parent / mode) for mode in modes] == [3] * len(modes)


def test_daemonic_process(tmp_path):
    stock, patched = folders(tmp_path, "stock", "patched")
    failed = launch(lambda _: save_in_every_mode(stock), patched=False, daemon=True, hang_after=1)
    assert "daemonic processes are not allowed to have children" in str(failed)
    run(lambda _: save_in_every_mode(patched), daemon=True)
    assert_all_reload(patched)


def test_fork_is_refused(tmp_path):
    def without_fork(parent):
        def refuse(event, _):
            if event in ("os.fork", "os.posix_spawn", "subprocess.Popen"):
                raise BlockingIOError(11, "Resource temporarily unavailable")

        before = psutil.Process().children()
        sys.addaudithook(refuse)
        save_in_every_mode(parent)
        return psutil.Process().children() == before  # multiprocessing's spawn is not audited.

    stock, patched = folders(tmp_path, "stock", "patched")
    assert "Resource temporarily unavailable" in str(on_stock(lambda _: without_fork(stock)))
    assert run(lambda _: without_fork(patched)) == [True, True]
    assert_all_reload(patched)


def test_forked_writers_are_killed(tmp_path):
    def with_a_killer(rank, parent):
        if rank == 1:
            ranks.kill_forked_writers()
        save_in_every_mode(parent, ["temporal"])

    stock, patched = folders(tmp_path, "stock", "patched")
    outcomes = on_stock(lambda rank: with_a_killer(rank, stock))
    assert "returned" not in kinds(outcomes)
    assert not 8 <= MINOR <= 16 or kinds(outcomes) == ["hung", "hung"]
    run(lambda rank: with_a_killer(rank, patched))
    assert_all_reload(patched, ["temporal"])


UNGUARDED = """
import fcntl, os
lock = open(f"{__file__}.lock{os.environ['RANK']}", "a")
print("top level", file=lock, flush=True)
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
work()
"""


@spawns_a_manager
def test_script_with_no_main_guard_that_takes_a_lock(tmp_path):
    def as_main(parent):
        work = {"work": lambda: save_in_every_mode(parent)}
        runpy.run_path(str(parent / "train.py"), work, "__main__")

    stock, patched = folders(tmp_path, "stock", "patched")
    for parent in (stock, patched):
        (parent / "train.py").write_text(UNGUARDED)
    assert "EOFError" in str(launch(lambda _: as_main(stock), patched=False, hang_after=5))
    run(lambda _: as_main(patched))
    assert (patched / "train.py.lock1").read_text() == "top level\n"
    assert_all_reload(patched)


UNDER_MPI = """
from mpi4py import MPI
import os, sys
import nemo_ckpt_fix
import torch.distributed as dist
from rig import mcore

if __name__ == "__main__":
    rank, parent = MPI.COMM_WORLD.rank, sys.argv[1]
    mcore.shims.without_gpu()
    store = dist.FileStore(f"{parent}/store")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    for mode, path in zip(mcore.MODES, mcore.folders(parent, *mcore.MODES)):
        mcore.save(mcore.state(3), path, mode)
    queue = mcore.new_queue()
    queue.schedule_async_request(mcore.request(mcore.state(4, **mcore.LARGE), path))
"""


def mpirun(parent, **variables):
    """Its exit code, or None once it has printed EOFError, after which it may never end."""
    (parent / "train.py").write_text(UNDER_MPI)
    command = ["mpirun", "-n", "2", sys.executable, parent / "train.py", parent]
    local = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_hwloc_base_binding_policy": "none",
        "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }  # fmt: skip
    environment = clean_environment(*inherited_path(), ROOT / "tests", **local, **variables)
    with open(parent / "log", "w") as log:
        job = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        wait_for(lambda: job.poll() is not None or "EOFError" in (parent / "log").read_text(), 240)
        return job.poll(), (parent / "log").read_text()
    finally:
        if job.poll() is None:
            for process in [*job.children(recursive=True), job]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        job.wait()


@spawns_a_manager
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_mpirun_and_exit_with_a_save_in_flight(tmp_path):
    stock, patched = folders(tmp_path, "stock", "patched")
    code, log = mpirun(stock, NEMO_CKPT_FIX_DISABLE="all")
    assert code != 0
    assert "EOFError" in log or "MPI_Init" in log, log
    code, log = mpirun(patched)
    assert code == 0, log
    assert reload(patched / "sync") == 3
    unfinalized = patched / mcore.DEFAULT
    assert reload(unfinalized) == 3 or reload(unfinalized, **mcore.LARGE) == 4
