"""Runs the checks of `doctor` in child processes, where a crash or a hang cannot take it along.

Run as `python -m nemo_ckpt_fix.cli.probes NAME`. The last line of output is the answer.
"""

import importlib
import importlib.metadata
import json
import platform
import sys
from contextlib import suppress
from typing import Any

from .. import settings, status
from ..fixes import catalog

_PACKAGES = ("wrapt", "torch", "megatron-core", "nvidia-resiliency-ext", "nemo-toolkit", "apex")


def stack() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    unimportable: dict[str, str] = {}
    wanted = catalog.chosen(settings.current())
    for hook in (each for each in catalog.HOOKS if each.fix in wanted):
        try:
            importlib.import_module(hook.module)
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and hook.module.startswith(
                error.name or "?"
            )
            top = hook.module.partition(".")[0]
            missing = getattr(error, "name", top)
            why = f"{missing} is not installed" if absent else f"importing {top} fails: {error!r}"
            unimportable.setdefault(hook.fix, why)
            unimportable[hook.module] = why
    found: dict[str, Any] = {
        "versions": versions,
        "fixes": {name: vars(each) for name, each in status().items()},
        "unimportable": unimportable,
    }
    if "megatron.core" in sys.modules:  # A container's copy may be a checkout without metadata.
        info = importlib.import_module("megatron.core.package_info")
        versions.setdefault("megatron-core", info.__version__)
    if "torch.distributed" in sys.modules:
        import torch

        from ..distributed.connect import GlooLink

        found |= {"gloo": GlooLink.probe(), "gpus": torch.cuda.device_count()}
        if found["gpus"]:
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def nccl() -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    found: dict[str, Any] = {}
    try:
        found["free"], found["total"] = torch.cuda.mem_get_info()
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_gather_object([None], "ping")
        torch.cuda.synchronize()
        found["took"] = found["free"] - torch.cuda.mem_get_info()[0]
        dist.destroy_process_group()
    except Exception as error:
        found["error"] = " ".join(str(error).split())
    return found


if __name__ == "__main__":
    print("\n" + json.dumps({"stack": stack, "nccl": nccl}[sys.argv[1]]()), flush=True)
