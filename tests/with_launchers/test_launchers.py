"""Launchers that restart ranks, or start them out of the script's sight."""

import importlib.util
import json
import sys

import pytest

from rig import mcore
from rig.processes import JOB, free_port, job_variables, needs

either = pytest.mark.parametrize("patched", [False, True], ids=["stock", "patched"])


@either
def test_one_of_two_elastic_agents_is_replaced(tmp_path, start, patched):
    (run,), port = mcore.folders(tmp_path, "run"), free_port()

    def agent(host, **variables):
        return start(
            sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3",
            "--local-addr=127.0.0.1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}",
            f"--rdzv-conf=is_host={host},keep_alive_interval=1,last_call_timeout=1", "--rdzv-id=1",
            JOB, run, 4, **job_variables(patched), **variables,
            # Without it, torch's own agent never tells a newcomer where the store is.
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1,
        )  # fmt: skip

    survivor, doomed = agent(1), agent(0, PAUSE_AT=2)
    doomed.wait_until_it_says("PAUSED")
    doomed.kill()
    found = [each.result() for each in (agent(0), survivor)]
    assert [each["resumed"] for each in found] == [2, 2]
    assert found[0]["restarts"] == "0" != found[1]["restarts"]
    assert found[0]["transports"] == ["gloo"] * 2 * patched
    assert mcore.reload(run / "4") == 4


RAY = """
import json, os, sys
import ray

@ray.remote(num_cpus=0)
class Worker:
    def train(self, rank, folder):
        import torch.distributed as dist
        import torch.distributed.checkpoint
        loaded = "nemo_ckpt_fix" in sys.modules
        from with_launchers.job import train

        dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
        return train(folder, 2) | {"loaded": loaded}

ray.init(runtime_env={"env_vars": json.loads(sys.argv[2])}, include_dashboard=False, num_cpus=2)
workers = [Worker.remote() for _ in range(2)]
results = [worker.train.remote(rank, sys.argv[1]) for rank, worker in enumerate(workers)]
print("RESULT", json.dumps(ray.get(results)))
"""


@either
@needs("unshare", "--net", "true")
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_ray_actors_get_the_library_from_runtime_env(tmp_path, start, patched):
    (run,) = mcore.folders(tmp_path, "run")
    (tmp_path / "driver.py").write_text(RAY)
    # Ray listens on every interface, so it gets a network of its own.
    alone = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
    variables = json.dumps(job_variables(patched))
    driver = start(
        *alone, sys.executable, tmp_path / "driver.py", run, variables, RAY_USAGE_STATS_ENABLED=0
    )
    for found in driver.result():
        assert (found["loaded"], found["transports"]) == (True, ["gloo"] * 2 * patched)
    assert [mcore.reload(run / name) for name in "12"] == [1, 2]


IN_PROCESS = """
import json, os, sys, time
from datetime import timedelta
import torch.distributed as dist
from nvidia_resiliency_ext import inprocess
from with_launchers.job import train
from rig import mcore

ends = []
often = "monitor_thread_interval monitor_process_interval progress_watchdog_interval last_call_wait"

def after_step(step):
    "Rank 1 goes on into the next save, and waits there."
    if step == 2 and dist.get_rank() == 0 and not ends:
        time.sleep(1)
        raise ArithmeticError("the loss is not a number")

@inprocess.Wrapper(
    store_kwargs={"port": int(os.environ["STORE_PORT"])},
    **dict.fromkeys(often.split(), timedelta(seconds=0.2)),
)
def main():
    dist.init_process_group("gloo")
    try:
        return train(sys.argv[1], 4, after_step)
    except BaseException as error:
        ends.append(type(error).__name__)
        raise

print("RESULT", json.dumps(main() | {"ends": ends}))
"""


def test_in_process_restart_interrupts_a_save(tmp_path, start):
    """No control: stock waits in gloo, which nothing can interrupt, as NCCL's abort would."""
    (run,) = mcore.folders(tmp_path, "run")
    (tmp_path / "train.py").write_text(IN_PROCESS)
    # No LOCAL_RANK, which would switch on its checks of the GPU.
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "STORE_PORT": free_port()}
    jobs = [
        start(sys.executable, tmp_path / "train.py", run, RANK=rank, WORLD_SIZE=2,
              **shared, **job_variables())
        for rank in range(2)
    ]  # fmt: skip
    found = [job.result() for job in jobs]
    assert [each["ends"] for each in found] == [["ArithmeticError"], ["RankShouldRestart"]]
    assert [each["resumed"] for each in found] == [2, 2]
    assert mcore.reload(run / "4") == 4
