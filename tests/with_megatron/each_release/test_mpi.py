"""Jobs that mpirun starts."""

import shutil
import sys

import pytest
import torch.distributed as dist

from rig import ROOT, clean_environment, inherited_path, mcore
from rig.faults import wait_for
from rig.mcore import folders, reload, spawns_a_manager
from rig.processes import Process

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")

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


def mpirun(script, parent, **variables):
    """Its exit code, or None once it has printed EOFError, after which it may never end."""
    (parent / "train.py").write_text(script)
    command = ["mpirun", "-n", "2", sys.executable, parent / "train.py", parent]
    local = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_hwloc_base_binding_policy": "none",
        "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }  # fmt: skip
    environment = clean_environment(*inherited_path(), ROOT / "tests", **local, **variables)
    job = Process(parent / "log", command, environment)
    try:
        wait_for(lambda: job.code is not None or "EOFError" in job.log, 240)
        return job.code, job.log
    finally:
        job.kill()


@spawns_a_manager
def test_mpirun_and_exit_with_a_save_in_flight(tmp_path):
    stock, patched = folders(tmp_path, "stock", "patched")
    code, log = mpirun(UNDER_MPI, stock, NEMO_CKPT_FIX_DISABLE="all")
    assert code != 0
    assert "EOFError" in log or "MPI_Init" in log, log
    code, log = mpirun(UNDER_MPI, patched)
    assert code == 0, log
    assert reload(patched / "sync") == 3
    unfinalized = patched / mcore.DEFAULT
    assert reload(unfinalized) == 3 or reload(unfinalized, **mcore.LARGE) == 4


ON_THE_MPI_BACKEND = """
import sys
import nemo_ckpt_fix
import torch.distributed as dist
from rig import mcore

if __name__ == "__main__":
    mcore.shims.without_gpu()
    mcore.fork_the_manager()
    dist.init_process_group("mpi")
    group, (path,) = dist.new_group([0, 1]), mcore.folders(sys.argv[1], "step")
    for step, mode in enumerate(mcore.MODES, 1):
        strategy = mcore.fully_parallel.FullyParallelSaveStrategyWrapper(mcore.strategy(), group)
        mcore.save(mcore.state(step), path, mode, sharded_strategy=strategy)
        assert mcore.loaded_step(path) == step
        dist.barrier()
    nemo_ckpt_fix.uninstall()
    assert mcore.loaded_step(path) == 2
"""


@pytest.mark.skipif(not dist.is_mpi_available(), reason="needs a torch that was built with MPI")
def test_backend_that_has_no_store(tmp_path):
    stock, patched = folders(tmp_path, "stock", "patched")
    code, log = mpirun(ON_THE_MPI_BACKEND, stock, NEMO_CKPT_FIX_DISABLE="all")
    assert code == 0, log
    code, log = mpirun(ON_THE_MPI_BACKEND, patched)
    assert code == 0, log
    assert log.count("transport=gloo") == 2
