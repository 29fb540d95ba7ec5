"""`doctor` checks that this node is ready for a job that uses the fixes."""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .. import settings
from ..fixes import catalog
from ..format import records
from ..settings import MIB
from ..storage.paths import locate
from ..version import __version__
from . import patches_directory

_TIMEOUT = 300
_SAVE = "megatron.core.dist_checkpointing.serialization"
#: Settings that are reported to let NCCL start on a virtual GPU.
_LEADS = (
    {"NCCL_CUMEM_ENABLE": "0"},
    {"NCCL_CUMEM_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"},
)
_WHO_LOADED = """import json, sys
custom = getattr(sys.modules.get("sitecustomize"), "__file__", None)
waits = any(type(finder).__name__ == "NemoCkptFixFinder" for finder in sys.meta_path)
print("\\n" + json.dumps({"loaded": waits, "sitecustomize": custom}))"""


class Result(NamedTuple):
    check: str
    result: Literal["ok", "note", "FAIL"]
    detail: str


def _ask(arguments: list[str], environment: dict[str, str]) -> dict[str, Any]:
    try:
        child = subprocess.run(
            [sys.executable, *arguments], env=os.environ | environment, timeout=_TIMEOUT,
            capture_output=True, text=True, errors="replace", check=False,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {_TIMEOUT} s"}
    for line in reversed(child.stdout.splitlines()):
        with suppress(ValueError):
            if isinstance(answer := json.loads(line), dict):
                return answer
    return {"error": f"exit code {child.returncode}: {child.stderr.strip()[-400:]}"}


def _probe(name: str, environment: dict[str, str]) -> dict[str, Any]:
    path = [os.environ.get("PYTHONPATH"), str(patches_directory().parent)]
    own = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "NEMO_CKPT_FIX_STRICT": "0"}
    return _ask(["-m", f"{__package__}.probes", name], own | environment)


def _fixes(stack: dict[str, Any]) -> Iterator[Result]:
    for name, status in stack["fixes"].items():
        state, reason = status["state"], status["reason"]
        # Apex and the frameworks are optional. Without Megatron there is nothing to save with.
        if name == "dist_checkpointing" and state != "disabled" and _SAVE in stack["unimportable"]:
            yield Result(name, "FAIL", stack["unimportable"][_SAVE])
        elif state == "applied":
            yield Result(name, "ok", "fits")
        elif state == "skipped":
            yield Result(name, "FAIL", f"does not fit: {reason}")
        elif state == "waiting":
            yield Result(name, "note", stack["unimportable"].get(name, reason))
        elif name in catalog.OPT_IN and not settings.current().enable:
            yield Result(name, "note", f"off; NEMO_CKPT_FIX_ENABLE={name} switches it on")
        else:
            yield Result(name, "note", f"{state} {reason}")


def _autoload() -> Result:
    found = _ask(["-c", _WHO_LOADED], {})
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    on_path = patches_directory().resolve() in [Path(entry).resolve() for entry in entries]
    if "error" in found:
        return Result("auto-load", "FAIL", f"Python does not start: {found['error']}")
    if found["loaded"]:
        return Result("auto-load", "ok", "active")
    if on_path:
        hidden = (
            f"hidden by {found['sitecustomize']}; put {patches_directory()} first on PYTHONPATH"
        )
        return Result("auto-load", "FAIL", hidden)
    if settings.current().autoload:
        return Result("auto-load", "FAIL", "NEMO_CKPT_FIX_AUTOLOAD needs the wheel installed")
    return Result("auto-load", "note", "off; the training script must `import nemo_ckpt_fix`")


def _checksums() -> Result:
    if records.CRC_LIBRARY == "zlib-ng":
        return Result("checksums", "ok", "by zlib-ng")
    return Result("checksums", "note", "by zlib; `pip install zlib-ng` makes loads faster")


def _gloo(problem: str) -> Result:
    advice = "set GLOO_SOCKET_IFNAME to an interface that all nodes share"
    if problem:
        return Result("gloo", "FAIL", f"{problem}; {advice}")
    where = os.environ.get("GLOO_SOCKET_IFNAME")
    if not where:
        where = "127.0.0.1"  # gloo's own choice when the host name does not resolve.
        with suppress(OSError):
            where = socket.gethostbyname(socket.gethostname())
    if where == "lo" or where.startswith("127."):
        return Result("gloo", "note", f"listens on {where}, which serves one node only; {advice}")
    return Result("gloo", "ok", f"listens on {where}")


def diagnose_nccl(start: Callable[[dict[str, str]], dict[str, Any]]) -> Result:
    found = start({})
    if "error" not in found:
        # The figure is of the whole card, where another process may have freed more meanwhile.
        cost = f", and takes {found['took'] // MIB} MiB" if found["took"] > 0 else ""
        return Result("nccl", "ok", f"a communicator starts{cost}")
    failure = f"cannot start ({found['error']})"
    if found.get("free", 1) < found.get("total", 0) / 2:
        busy = f"only {found['free'] // MIB} MiB of the GPU is free; run this on an empty card"
        return Result("nccl", "FAIL", f"{failure}, but {busy}")
    for lead in _LEADS:
        if "error" not in start(lead):
            cure = " ".join(f"{name}={value}" for name, value in lead.items())
            return Result("nccl", "FAIL", f"{failure}. It starts with {cure}: set that in the job")
    return Result(
        "nccl", "FAIL",
        f"{failure} on an empty card, even without cuMem. The platform or the NCCL_* settings are"
        " at fault, and retrying cannot help. On a vGPU, ask for unified memory to be enabled in"
        " the hypervisor.",
    )  # fmt: skip


def _storage(check: str, folder: Path) -> Result:
    """Check that a folder can be written, or created if it is not there yet."""
    wanted = folder.absolute()
    folder = next(each for each in (wanted, *wanted.parents) if os.path.lexists(each))
    try:
        with tempfile.TemporaryDirectory(prefix=".doctor-", dir=folder) as scratch:
            probe = locate(scratch)
            (probe / "a").write(bytes(4096))
            (probe / "a").move(probe / "b")
            probe.sync()
        free = shutil.disk_usage(folder).free
    except OSError as error:
        return Result(check, "FAIL", f"cannot write in {str(folder)!r}: {error.strerror}")
    verb = "written" if folder == wanted else "created"
    return Result(check, "ok", f"{str(wanted)!r} can be {verb}, {free / 1e9:,.1f} GB free")


def _findings(stack: dict[str, Any], folder: Path | None) -> Iterator[Result]:
    if "error" in stack:
        yield Result("imports", "FAIL", stack["error"])
    else:
        yield from _fixes(stack)
    yield _autoload()
    yield _checksums()
    yield _gloo(stack["gloo"]) if "gloo" in stack else Result("gloo", "note", "needs torch")
    if stack.get("gpus"):
        yield diagnose_nccl(lambda lead: _probe("nccl", lead))
    else:
        yield Result("nccl", "note", "no GPU found")
    if folder is not None:
        yield _storage("storage", folder.expanduser())
    if events := settings.current().events:
        yield _storage("events", Path(events).parent)


def run(options: argparse.Namespace) -> bool:
    stack = _probe("stack", {})
    versions = {"nemo-ckpt-fix": __version__, **stack.get("versions", {})}
    findings = list(_findings(stack, options.dir))
    good = all(finding.result != "FAIL" for finding in findings)
    host = socket.gethostname()
    # One write, so that the reports of many nodes do not interleave under srun.
    if options.json:
        checks = [each._asdict() | {"result": each.result.lower()} for each in findings]
        print(json.dumps({"host": host, "ok": good, "versions": versions, "checks": checks}))
    else:
        lines = [f"{host}: " + ", ".join(f"{name} {number}" for name, number in versions.items())]
        lines += [f"  {each.result:<5}{each.check:<20}{each.detail}" for each in findings]
        print("\n".join([*lines, f"{host}: {'ready' if good else 'NOT READY'}"]))
    return good
