"""Times what a save adds to Megatron-LM's own pretrain_gpt.py. MEGATRON_LM names a checkout of it.

A save's cost is the time of the steps from its start to its end, less as many steps without a save.
So it includes the pause, the polling, the commit, and whatever the writing slows training by.
"""

import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import measure
import torch

ROOT = Path(__file__).resolve().parent.parent
TREE = os.environ.get("MEGATRON_LM")
SAVES = 3
#: The fewest steps between one save's end and the next save.
IDLE_STEPS = 5
MODEL = """
    --hidden-size 2048 --num-attention-heads 16 --seq-length 1024 --max-position-embeddings 1024
    --micro-batch-size 8 --global-batch-size 8 --lr 1e-5 --bf16 --use-distributed-optimizer
    --log-interval 1 --eval-iters 0 --eval-interval 1000 --num-workers 0 --mock-data
    --vocab-size 8191 --tokenizer-type NullTokenizer --transformer-impl local --no-one-logger
    --no-persist-layer-norm --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-rope-fusion --train-iters 1000 --async-save --use-persistent-ckpt-worker
"""
_EVERY = "--save-interval {interval} --save-retain-interval {never}"
FORMATS = {
    "torch_dist": _EVERY,
    "fsdp_dtensor": f"{_EVERY} --ckpt-format fsdp_dtensor --use-megatron-fsdp"
    " --data-parallel-sharding-strategy optim_grads_params",
    "local": "--save-interval {never} --non-persistent-save-interval {interval}"
    " --non-persistent-ckpt-type local --non-persistent-local-ckpt-dir {folder}/local",
}
VARIABLES = {
    "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "CUDA_DEVICE_MAX_CONNECTIONS": "8",
    "TORCHDYNAMO_DISABLE": "1", "PYTHONUNBUFFERED": "1",
}  # fmt: skip


def train(name, folder, interval, scale, patched):
    """Return when each step ended, and the job's output."""
    flags = FORMATS[name].format(interval=interval, never=1000 * interval, folder=folder).split()
    flags += "--save", f"{folder}/run", "--num-layers", str(max(round(24 * scale), 1))
    if name == "fsdp_dtensor":  # Its optimizer fails with Apex, where Transformer Engine is absent.
        Path(folder, "apex.py").write_text("raise ImportError")
    path = [ROOT / "patches"] * patched + [folder, TREE, os.environ["PYTHONPATH"]]
    with socket.create_server(("127.0.0.1", 0)) as free:
        own = {"MASTER_PORT": str(free.getsockname()[1]), "PYTHONPATH": ":".join(map(str, path))}
    scripts = [ROOT / "benchmarks/clocked.py"] * patched + [f"{TREE}/pretrain_gpt.py"]
    job = subprocess.Popen(
        [sys.executable, *scripts, *MODEL.split(), *flags], cwd=folder, text=True,
        env=os.environ | VARIABLES | own, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        start_new_session=True,
    )  # fmt: skip
    ended, lines = {}, []
    try:
        for line in job.stdout:
            lines.append(line)
            if found := re.search(r"iteration +(\d+)/.*lm loss", line):
                ended[int(found[1])] = time.perf_counter()
            if (SAVES + 1) * interval in ended:
                return ended, "".join(lines)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    raise ChildProcessError("".join(lines[-60:]))


def contend(name, options, patched):
    interval = options["interval"]
    with measure.scratch(options["tmpfs"]) as folder:
        ended, log = train(name, folder, interval, options["scale"], patched)
    assert log.count("successfully saved") >= SAVES - 1, log[-3000:]
    saves = [cost(ended, log, n * interval, (n + 1) * interval) for n in range(1, SAVES + 1)]
    if None in saves:
        # A save that waits for the one before it costs more than it would a minute later.
        print(f"pretrain: {name} needs over {interval} steps to be written", file=sys.stderr)
        return contend(name, options | {"interval": 2 * interval}, patched)
    first, *later = saves
    found = {name: statistics.median(each[name] for each in later) for name in first}
    found |= {"first_s": first["later_s"], "saves": saves}
    found["parameters"] = _number(r"parameters on .*: (\d+)", log)
    if patched:
        found["bytes"] = _number(r"saved .* bytes=(\d+)", log)
        found |= {"stopped_s": _spent("stopped", log), "in_ours_s": _spent("ours", log)}
    return found


def cost(ended, log, saved, next_saved):
    """Of the save after one step. None if too few idle steps follow it to show their pace."""
    found = re.search(rf"successfully saved .*?iteration +{saved}\b(?s:.*?)iteration +(\d+)/", log)
    if not found or (finalized := int(found[1])) + IDLE_STEPS >= next_saved:
        return None
    last = finalized + 1  # The older checkpoint is deleted during that one.
    step = (ended[next_saved] - ended[last]) / (next_saved - last)
    added = ended[last] - ended[saved] - (last - saved) * step
    return {"step_s": step, "later_s": added, "complete_s": ended[finalized] - ended[saved]}


def _spent(part, log):
    """Of a later save, in the call that begins it and the one that finalizes it."""
    seconds = 0
    for call in ("save_checkpoint", "execute_finalize_fns"):
        _, *later = map(json.loads, re.findall(rf"SPENT {call} (\{{.*\}})", log))
        seconds += statistics.median(each[part] for each in later)
    return seconds


def split(name, found, speed):
    """Divide a later save's cost. The copy and upstream's code together are its floor."""
    copy, ours = found["bytes"] / speed, found["in_ours_s"]
    parts = {"ours_s": ours, "upstream_s": found["stopped_s"] - ours}
    # Upstream copies a local checkpoint to the host itself.
    parts["upstream_s" if name == "local" else "ours_s"] -= copy
    return parts | {"copy_s": copy, "slowed_s": found["later_s"] - found["stopped_s"]}


def _number(pattern, log):
    return json.loads(re.findall(pattern, log)[-1])


def copy_speed():
    """In bytes a second, from the GPU to pinned memory."""
    source = torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")
    target = torch.zeros_like(source, device="cpu").pin_memory()
    return len(source) / min(measure.timed(lambda: target.copy_(source)) for _ in range(5))


if __name__ == "__main__":
    if not (TREE and measure.GPU):
        print("pretrain: left out; it needs a GPU, and MEGATRON_LM", file=sys.stderr)
        sys.exit()
    options, speed = json.loads(sys.argv[1]), copy_speed()
    measure.touch_memory(70e9 * options["scale"])  # A snapshot, and up to three checkpoints.
    for name in options["formats"]:
        ours = contend(name, options, patched=True)
        found = {"patched": ours | split(name, ours, speed)}
        if not options["no_stock"]:
            found["stock"] = contend(name, options, patched=False)
        print("RESULT", json.dumps({name: found}), flush=True)
