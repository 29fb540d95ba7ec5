"""Runs a function on several real ranks of this machine, stock or patched, with a deadline.

The ranks are forked from a process that has imported Megatron, which takes seconds to import.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.context import ForkProcess
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from .. import install, settings, uninstall
from . import shims

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_FOLDER = "NCF_RANKS_FOLDER"


@dataclass
class Outcome:
    kind: Literal["returned", "raised", "hung", "died"]
    #: What was returned, or the error as "Type: message".
    value: Any = None
    #: Everything that the rank printed.
    log: str = field(default="", repr=False)


def start_hang_clock() -> None:
    """Give the other ranks `hang_after` seconds from now. A rank calls this."""
    Path(os.environ[_FOLDER], "clock").touch()


def kill_forked_writers() -> None:
    """Make each child of this rank die when it opens a data file, and start the hang clock."""
    own = os.getpid()

    def kill(event: str, arguments: tuple[object, ...]) -> None:
        # Not a suffix: multi-storage-client, if installed, writes to ".NAME.distcp.tmp".
        if event == "open" and ".distcp" in str(arguments[0]) and os.getpid() != own:
            start_hang_clock()
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill)


def join_group(rank: int, world: int, backend: str, generation: int = 0) -> None:
    port_file = Path(os.environ[_FOLDER], f"port{generation}")
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, world, True, wait_for_workers=False)
        _publish(port_file, store.port)
    else:
        while not port_file.exists():
            time.sleep(0.005)
        store = dist.TCPStore("127.0.0.1", pickle.loads(port_file.read_bytes()), world)
    timeout = timedelta(seconds=600)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)


def _publish(path: Path, value: object) -> None:
    path.with_suffix(".part").write_bytes(pickle.dumps(value))
    path.with_suffix(".part").rename(path)


def _outlast(group: int) -> None:
    """Wait for the helpers that a killed rank has forked, which hold its GPU memory."""
    give_up = time.monotonic() + 5  # Where nothing reaps orphans, they stay in the group.
    with suppress(ProcessLookupError):
        while time.monotonic() < give_up:
            os.killpg(group, 0)
            time.sleep(0.01)


@dataclass
class Ranks:
    """The processes of one job."""

    world: int = 2
    patched: bool = True
    backend: str = "gloo"
    env: Mapping[str, object] = field(default_factory=dict)
    daemon: bool = False
    deadline: float = 120
    #: How long the other ranks get once one has ended. By default, until the deadline.
    hang_after: float | None = None
    #: Whether ranks on gloo get the real GPU. If not, Megatron is made to do without one.
    uses_gpu: bool = False

    def run(self, function: Callable[[int], object]) -> list[Outcome]:
        with tempfile.TemporaryDirectory(prefix="ranks-") as name:
            folder, fork = Path(name), multiprocessing.get_context("fork")
            processes = [
                fork.Process(
                    target=self._be_rank, args=(function, rank, folder), daemon=self.daemon
                )
                for rank in range(self.world)
            ]
            try:
                for process in processes:
                    process.start()
                return self._collect(processes, folder)
            finally:
                started = {process.pid: process for process in processes if process.pid}
                for pid, process in started.items():
                    with suppress(ProcessLookupError):
                        os.killpg(pid, signal.SIGKILL)  # With stock's helpers.
                    process.kill()
                    process.join()
                if self.backend == "nccl":
                    for pid in started:
                        _outlast(pid)

    def _collect(self, processes: list[ForkProcess], folder: Path) -> list[Outcome]:
        give_up = time.monotonic() + self.deadline
        results = [folder / f"result{rank}" for rank in range(self.world)]
        while time.monotonic() < give_up:
            ended = [
                r.exists() or not p.is_alive() for r, p in zip(results, processes, strict=True)
            ]
            if all(ended):
                break
            if self.hang_after is not None and (any(ended) or (folder / "clock").exists()):
                give_up = min(give_up, time.monotonic() + self.hang_after)
            time.sleep(0.01)
        outcomes = []
        for rank, (result, process) in enumerate(zip(results, processes, strict=True)):
            unfinished: Any = ("hung", None) if process.is_alive() else ("died", process.exitcode)
            kind, value = pickle.loads(result.read_bytes()) if result.exists() else unfinished
            outcomes.append(
                Outcome(kind, value, (folder / f"log{rank}").read_text(errors="replace"))
            )
        return outcomes

    def _be_rank(self, function: Callable[[int], object], rank: int, folder: Path) -> None:
        os.setsid()
        with open(folder / f"log{rank}", "w", buffering=1) as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            sys.stdout = sys.stderr = log
            # A host name each, so that NCCL accepts several ranks on one GPU.
            own = {"RANK": rank, "LOCAL_WORLD_SIZE": self.world, "NCCL_HOSTID": f"rank{rank}"}
            variables = {**_LOOPBACK, **own, _FOLDER: folder, **self.env}
            os.environ.update({name: str(value) for name, value in variables.items()})
            try:
                settings.reload()
                if not self.patched or settings.current().disable:
                    uninstall()
                if self.patched:
                    install()
                if self.backend == "nccl":
                    torch.cuda.set_device(0)
                join_group(rank, self.world, self.backend)
                if self.backend == "gloo" and not self.uses_gpu:
                    shims.without_gpu()
                _publish(folder / f"result{rank}", ("returned", function(rank)))
            except BaseException as error:
                traceback.print_exc()
                _publish(folder / f"result{rank}", ("raised", f"{type(error).__name__}: {error}"))
            # A rank that exited would wake its peers, and hide that they hang.
            time.sleep(self.deadline)
            os._exit(0)
