"""Times what a save adds to Megatron-LM's own pretrain_gpt.py. MEGATRON_LM names a checkout of it.

A save's cost is the time of the steps from it to the next, less as many steps without a save.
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
    # A local checkpoint is one file, which one thread writes.
    interval = options["interval"] * (3 if name == "local" else 1)
    with measure.scratch(options["tmpfs"]) as folder:
        ended, log = train(name, folder, interval, options["scale"], patched)
    assert log.count("successfully saved") >= SAVES - 1, log[-3000:]
    took = [ended[n + 1] - ended[n] for n in range(interval, (SAVES + 1) * interval)]
    first, *later = (
        _cost(took[start : start + interval]) for start in range(0, len(took), interval)
    )
    found = {name: statistics.median(each[name] for each in later) for name in first}
    found |= {"first_s": first["later_s"], "steps_s": [round(each, 3) for each in took]}
    found["parameters"] = _number(r"parameters on .*: (\d+)", log)
    if patched:
        found["bytes"] = _number(r"saved .* bytes=(\d+)", log)
        pauses = re.findall(r"saved .* pause=([\d.]+)s", log)
        found["pause_s"] = statistics.median(map(float, pauses[1:]))
        spent = [json.loads(each) for each in re.findall(r"SPENT (\{.*\})", log)[1:]]
        found["ours_s"] = statistics.median(sum(each.values()) for each in spent)
    return found


def _cost(took):
    """Of the save that these steps follow. The last third shows their pace, which drifts."""
    step = statistics.median(took[2 * len(took) // 3 :])
    return {"step_s": step, "stall_s": took[0] - step, "later_s": sum(took) - len(took) * step}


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
    for name in options["formats"]:
        found = {"patched": (ours := contend(name, options, patched=True))}
        ours["copy_s"] = ours["bytes"] / speed
        if not options["no_stock"]:
            found["stock"] = contend(name, options, patched=False)
        print("RESULT", json.dumps({name: found}), flush=True)
