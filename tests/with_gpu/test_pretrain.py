"""Megatron-LM's own pretrain_gpt.py. MEGATRON_LM names a checkout of it."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from rig import ROOT, clean_environment, command, damage, inherited_path

TREE = os.environ.get("MEGATRON_LM")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not TREE, reason="MEGATRON_LM is not set")]

STEPS, INTERVAL = 80, 10
FLAGS = f"""
    --num-layers 2 --hidden-size 256 --num-attention-heads 4 --seq-length 64
    --max-position-embeddings 64 --micro-batch-size 2 --global-batch-size 4 --train-iters {STEPS}
    --lr 1e-3 --bf16 --use-distributed-optimizer --deterministic-mode --log-interval 1
    --eval-iters 0 --eval-interval 1000 --num-workers 0 --mock-data --vocab-size 1023
    --tokenizer-type NullTokenizer --transformer-impl local --no-persist-layer-norm
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion --no-one-logger
"""
VARIABLES = {
    "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_ALGO": "Ring",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8", "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "TORCHDYNAMO_DISABLE": "1", "PYTHONUNBUFFERED": "1",
}  # fmt: skip


class Start:
    def __init__(self, log, *flags, patched, world=2, before=(), **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        path = [ROOT / "patches"] * patched + [*before, TREE, *inherited_path()]
        self.log, self.ranks = log, []
        with open(log, "a") as stream:
            for rank in map(str, range(world)):
                own = {"RANK": rank, "NCCL_HOSTID": rank, "MASTER_PORT": port}
                own |= {"WORLD_SIZE": str(world), **variables}
                process = subprocess.Popen(
                    [sys.executable, Path(TREE, "pretrain_gpt.py"), *FLAGS.split(), *flags],
                    env=clean_environment(*path, **VARIABLES | own), cwd=log.parent,
                    stdout=stream, stderr=stream, start_new_session=True,
                )  # fmt: skip
                self.ranks.append(process)

    def losses(self, until=lambda: False):
        """Of each step, once the job has ended, or has been killed because `until` came true."""
        deadline = time.monotonic() + 300
        try:
            while not until() and (codes := {each.poll() for each in self.ranks}) != {0}:
                assert codes <= {0, None}, self.log.read_text()[-6000:]
                assert time.monotonic() < deadline, self.log.read_text()[-6000:]
                time.sleep(0.01)
        finally:
            self.kill()
        assert "NOT RESTORED" not in self.log.read_text()
        found = re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", self.log.read_text())
        del found[1:2]  # Megatron's second line has the mean of the first two steps.
        return {int(step): loss for step, loss in found}

    def kill(self):
        for each in self.ranks:
            with suppress(ProcessLookupError):
                os.killpg(each.pid, signal.SIGKILL)
            each.wait()


@pytest.fixture
def start(tmp_path):
    started = []

    def one(name, *flags, **options):
        started.append(Start(tmp_path / f"{name}.log", *map(str, flags), **options))
        return started[-1]

    yield one
    for each in started:
        each.kill()


def test_a_killed_run_whose_newest_step_is_damaged_gives_an_unbroken_runs_losses(tmp_path, start):
    run = tmp_path / "run"
    tracker = run / "latest_checkpointed_iteration.txt"
    flags = "--save", run, "--load", run, "--save-interval", INTERVAL, "--async-save"
    flags += ("--use-persistent-ckpt-worker",)
    first = start("unbroken", patched=False)
    killed = start("killed", *flags, patched=True).losses(
        until=lambda: tracker.exists() and int(tracker.read_text()) >= 3 * INTERVAL
    )
    unbroken, newest = first.losses(), int(tracker.read_text())
    assert max(unbroken) == STEPS > max(killed) and killed.items() <= unbroken.items()

    damage.zero(run / f"iter_{newest:07d}")
    shutil.copytree(run, tmp_path / "copy")
    control = start("stock", "--load", tmp_path / "copy", patched=False)
    restart = start("restart", *flags, patched=True)
    resumed, wrong = restart.losses(), control.losses()
    assert min(wrong) == newest + 1 and not wrong.items() <= unbroken.items()
    assert (min(resumed), max(resumed)) == (newest - INTERVAL + 1, STEPS)
    assert resumed.items() <= unbroken.items()
    assert f"RESUMING FROM STEP {newest - INTERVAL}," in restart.log.read_text()
    assert int(tracker.read_text()) == STEPS and command("verify", run).returncode == 0
    print(f"\n  step {newest} damaged; last loss {unbroken[STEPS]}, on stock {wrong[STEPS]}")


@pytest.mark.parametrize("saving", ["", "--async-save --use-persistent-ckpt-worker"])
def test_damage_to_fsdp_dtensor_is_refused(tmp_path, start, saving):
    # Megatron-FSDP's optimizer fails with Apex's kernels, where Transformer Engine is absent.
    (tmp_path / "apex.py").write_text("raise ImportError")
    options = {"world": 1, "before": [tmp_path], "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    run = tmp_path / "run"
    fsdp = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params"
    flags = *fsdp.split(), "--ckpt-format", "fsdp_dtensor", "--load", run
    own = *flags, "--save", run, "--save-interval", INTERVAL, *saving.split()
    tracker = run / "latest_checkpointed_iteration.txt"
    # On stock too, a --load that finds nothing changes what Megatron-FSDP computes.
    first = start("unbroken", *flags[:-1], tmp_path / "nothing", patched=False, **options)
    start("killed", *own, patched=True, **options).losses(
        until=lambda: tracker.exists() and int(tracker.read_text()) >= 3 * INTERVAL
    )
    unbroken, step = first.losses(), int(tracker.read_text())
    newest = run / f"iter_{step:07d}"
    assert step < STEPS and "sealed 2" in command("verify", newest).stdout

    damage.zero(newest, damage.largest_key(newest, "model"))
    control = start("stock", *flags, patched=False, **options)
    named = start("named", *flags, patched=True, **options)
    with pytest.raises(AssertionError, match="wrong CRC"):
        named.losses()
    assert min(control.losses()) == step + 1
    assert "successfully loaded" in control.log.read_text()
    restart = start("restart", *own, patched=True, **options)
    resumed = restart.losses()
    assert f"RESUMING FROM STEP {step - INTERVAL}," in restart.log.read_text()
    assert min(resumed) == step - INTERVAL + 1 and resumed.items() <= unbroken.items()
    assert command("verify", run).returncode == 0


def test_a_damaged_local_checkpoint_gives_way_to_the_persistent_step(tmp_path, start):
    run, local = tmp_path / "run", tmp_path / "local"

    def flags(local):
        return (
            "--load", run, "--non-persistent-ckpt-type", "local",
            "--non-persistent-local-ckpt-dir", local,
        )  # fmt: skip

    saving = "--save", run, "--save-interval", 2 * INTERVAL, "--non-persistent-save-interval", 30
    saving += "--async-save", "--use-persistent-ckpt-worker"
    first = start("unbroken", patched=False)
    killed = start("killed", *flags(local), *saving, patched=True)
    killed.losses(until=lambda: "successfully saved local checkpoint" in killed.log.read_text())
    unbroken = first.losses()
    assert (run / "latest_checkpointed_iteration.txt").read_text() == "20"

    whole = start("whole", *flags(shutil.copytree(local, tmp_path / "whole")), patched=True)
    damage.zero_file(max(local.rglob("*.pt")))
    control = start("stock", *flags(shutil.copytree(local, tmp_path / "copy")), patched=False)
    restart = start("restart", *flags(local), *saving[:3], 1000, patched=True)
    from_local, wrong, resumed = whole.losses(), control.losses(), restart.losses()
    assert min(from_local) == min(wrong) == 31 and from_local.items() <= unbroken.items()
    assert not wrong.items() <= unbroken.items()
    assert (min(resumed), max(resumed)) == (21, STEPS) and resumed.items() <= unbroken.items()
    assert "RESUMING FROM STEP 20," in restart.log.read_text()
