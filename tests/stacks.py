"""Install upstream stacks side by side and run the suite on each.

    python tests/stacks.py ci | matrix | nemo | newest | STACK... [--install-only] [-- PYTEST_ARGS]

A stack is a base environment (Python and torch, which are large and shared) plus layers on
PYTHONPATH (megatron-core, wrapt, NeMo, which are small). Everything lands in .stacks/.
"""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".stacks"
#: Stacks are installed while others are tested, and two may need the same folder.
_BUILDING = {}

#: In place of a version: whichever is the newest at each run.
NEWEST = "newest"
_THIS_RUN = str(time.time())

MCORE = {
    "0.7": "0.7.0", "0.8": "0.8.0", "0.9": "0.9.0", "0.10": "0.10.0", "0.11": "0.11.0",
    "0.12": "0.12.3", "0.13": "0.13.1", "0.14": "0.14.0", "0.15": "0.15.3", "0.16": "0.16.1",
    "0.17": "0.17.1", "0.18": "0.18.2", "0.19": "0.19.2", "0.20": "0.20.1", "0.21": "0.21.0",
}  # fmt: skip
COMMON = "pytest hypothesis wrapt packaging psutil einops mpi4py pyyaml setuptools<80"
OLD = "numpy<2 zarr<3 tensorstore"
NEMO_NEEDS = (
    "numpy<2 lightning==2.4.0 pytorch-lightning==2.4.0 hydra-core fiddle cloudpickle"
    " python-dateutil tensorstore zarr<3 transformers~=4.57.0 sentencepiece wget onnx pandas"
    " text-unidecode scikit-learn nemo_run==0.4.0"
)
BRIDGE_NEEDS = "numpy transformers peft hydra-core rich tensorboard pulp pydantic scipy"
SWIFT_NEEDS = "modelscope dacite json_repair addict attrdict binpacking datasets"
VERL_NEEDS = (
    "ray tensordict codetiming orjson cloudpickle torchdata pillow cachetools uvicorn fastapi"
)
TITAN_NEEDS = "grain datasets pyarrow tokenizers<1 tensorboard pillow"
TRAINERS = (
    "transformers==5.18.0 accelerate==1.16.0 lightning==2.6.6 torchao torchdata megatron-fsdp"
)
ONE_LOGGER = (
    "nv_one_logger_core nv_one_logger_training_telemetry"
    " nv_one_logger_pytorch_lightning_integration strenum overrides pydantic"
)
# Name: (Python's version or path, or None for the one that runs this script; what to install).
BASES = {
    "torch2.3": ("3.10", f"torch==2.3.1 {OLD}"),
    "torch2.6": ("3.12", f"torch==2.6.0 {OLD}"),
    "torch2.11": ("3.12", "torch==2.11.0 numpy"),
    "torch2.14": ("3.11", "torch==2.14.1 numpy"),
    "torch2.16": ("3.13", "torch==2.16.0 numpy"),
    "debian": ("/usr/bin/python3", "torch==2.13.0 numpy"),
    # The only Python that nvidia-resiliency-ext is built for.
    NEWEST: ("3.12", "torch numpy build hatchling fusepy multi-storage-client zlib-ng safetensors"),
    "ray": (None, "torch==2.13.0 numpy ray nvidia-ml-py defusedxml httpx grpcio"),
    "s3": (None, "torch==2.13.0 numpy boto3 multi-storage-client"),
    "bridge": (None, f"torch==2.13.0 {BRIDGE_NEEDS} multi-storage-client zlib-ng"),
    "tuning": (None, f"torch==2.13.0 {BRIDGE_NEEDS} {SWIFT_NEEDS} {VERL_NEEDS}"),
    "titan": ("3.13", f"torch==2.16.0 numpy {TITAN_NEEDS}"),
    "trainers": (None, f"torch==2.13.0 numpy fusepy {TRAINERS}"),
    "nemo": (None, f"torch==2.13.0 {NEMO_NEEDS}"),
    "nemo2.7": (None, f"torch==2.13.0 {NEMO_NEEDS} {ONE_LOGGER}"),
}
EACH_RELEASE, ONE_RELEASE = "tests/with_megatron/each_release", "tests/with_megatron/one_release"


@dataclass(frozen=True)
class Stack:
    mcore: str
    base: str | None = None  # None: the environment that runs this script
    extra: tuple[str, ...] = ()
    tests: str = EACH_RELEASE
    #: From conda-forge.
    programs: tuple[str, ...] = ()


def nemo(release, mcore, base="nemo"):
    return Stack(mcore, base, (f"nemo_toolkit=={release}",), "tests/with_nemo")


NVRX_6, NVRX_7 = "nvidia-resiliency-ext==0.6.0", "nvidia-resiliency-ext==0.7.1"
BRIDGE = "megatron-bridge==0.8.0", "nvidia-modelopt==0.49.0"
TITAN = "torchtitan==0.4.0", "spmd_types", "attn-gym", "torch_remat", "torch_checkpointing"
WRAPT_14, WRAPT_17 = "wrapt==1.14.1", "wrapt==1.17.3"
MODULES, DCP, APEX = "tests/with_torch/modules", "tests/with_torch/dcp", "tests/with_apex"
PRODUCT = f"{MODULES} {APEX} {ONE_RELEASE}"
WITH_UNIT = f"{MODULES} {DCP} {EACH_RELEASE} {ONE_RELEASE}/test_deadlines.py"
#: What differs most between releases. CI has time for the whole suite on only one.
OLDER = "async destinations mpi no_process"
NEWER = (
    "clean_up forks formats future history local nan seal stored third_party uneven_shards values"
)
SHORT = {
    "0.8": OLDER,
    "0.11": f"{OLDER} shutdown third_party",
    "0.21": f"{OLDER} differential errors index overlaps resume reuse strategies {NEWER}",
}
STACKS = {
    "0.8": Stack("0.8"),
    "0.11": Stack("0.11"),
    "0.16": Stack("0.16"),
    "0.16-product": Stack("0.16", tests=PRODUCT),
    "0.19": Stack("0.19", extra=(NVRX_6,), tests=f"{DCP} {EACH_RELEASE}"),
    "0.21": Stack("0.21", extra=(NVRX_7,)),
    "0.21-dcp": Stack("0.21", extra=(NVRX_7,), tests=DCP),
    "0.7-py3.10": Stack("0.7", "torch2.3", (WRAPT_17,)),
    "0.8-py3.10": Stack("0.8", "torch2.3", (WRAPT_14,), f"{WITH_UNIT} {APEX}"),
    "0.9-py3.10": Stack("0.9", "torch2.3"),
    "0.10-py3.10": Stack("0.10", "torch2.3", (WRAPT_17,)),
    "0.11-py3.12": Stack("0.11", "torch2.6", (WRAPT_17,), f"{WITH_UNIT} {APEX}"),
    "0.12-py3.12": Stack("0.12", "torch2.6"),
    "0.13-py3.12": Stack("0.13", "torch2.6", (WRAPT_17,)),
    "0.14-py3.12": Stack("0.14", "torch2.6"),
    "0.15": Stack("0.15", extra=(WRAPT_14,)),
    "0.17": Stack("0.17", extra=(NVRX_6, WRAPT_17)),
    "0.18": Stack("0.18", extra=(NVRX_6,)),
    "0.19-nvrx0.7": Stack("0.19", extra=(NVRX_7,)),
    "0.20": Stack("0.20", extra=(NVRX_6,)),
    "0.21-torch2.11": Stack("0.21", "torch2.11", (NVRX_7,), WITH_UNIT),
    "0.21-torch2.14": Stack("0.21", "torch2.14", (NVRX_7,), WITH_UNIT),
    "0.21-torch2.16": Stack("0.21", "torch2.16", (NVRX_7,), WITH_UNIT),
    "0.16-debian": Stack("0.16", "debian", tests=WITH_UNIT),
    NEWEST: Stack(NEWEST, NEWEST, ("nvidia-resiliency-ext",), f"{DCP} {EACH_RELEASE}"),
    "newest-product": Stack(NEWEST, NEWEST, ("nvidia-resiliency-ext",), PRODUCT),
    "platforms": Stack("0.16", "ray", (NVRX_6,), "tests/with_launchers", ("rclone",)),
    "gluster": Stack("0.21", extra=(NVRX_7,), tests="tests/with_gluster"),
    "s3-0.16": Stack("0.16", "s3", (), "tests/with_s3", ("seaweedfs",)),
    "s3-0.21": Stack("0.21", "s3", (NVRX_7,), "tests/with_s3", ("seaweedfs",)),
    "bridge": Stack("0.21", "bridge", (NVRX_7, *BRIDGE), "tests/with_bridge"),
    "swift": Stack("0.16", "tuning", ("ms-swift==4.6.0",), "tests/with_swift"),
    "verl": Stack("0.16", "tuning", ("verl==0.9.1",), "tests/with_rl"),
    "titan": Stack("0.21", "titan", TITAN, "tests/with_trainers/test_torchtitan.py"),
    "trainers": Stack("0.16", "trainers", ("nemo-automodel==0.7.0",), "tests/with_trainers"),
    "nemo2.0": nemo("2.0.0", "0.9"),
    "nemo2.2": nemo("2.2.0", "0.11"),
    "nemo2.7": nemo("2.7.3", "0.15", "nemo2.7"),
}
SHORTENED = {
    f"{name}-short": replace(
        STACKS[name], tests=" ".join(f"{EACH_RELEASE}/test_{each}.py" for each in files.split())
    )
    for name, files in SHORT.items()
}
GROUPS = {
    "ci": ["0.16-product", "0.16", "0.21-short", "nemo2.2", "0.11-short", "0.8-short", "0.21-dcp"],
    "nemo": [name for name in STACKS if name.startswith("nemo")],
    NEWEST: [NEWEST, "newest-product"],
    "platforms": ["platforms", "gluster", "s3-0.16", "s3-0.21"],
    "frameworks": ["bridge", "verl", "swift", "nemo2.2", "titan", "trainers"],
    "matrix": [name for name in STACKS if name.startswith("0.")],
}
STACKS |= SHORTENED


def once(name, recipe, build):
    """Build a folder unless it was finished before from the same recipe."""
    folder = HOME / name
    stamp = folder / f".done-{hashlib.sha1(recipe.encode()).hexdigest()[:8]}"
    with _BUILDING.setdefault(name, threading.Lock()):
        if not stamp.exists():
            print(f"installing {name}", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            stamp.touch()
    return folder


def pip(python, *arguments):
    # Compiling every file takes longer than the rest of the install, and few are ever imported.
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments], check=True
    )


def interpreter(base):
    if base is None:
        return sys.executable
    version, packages = BASES[base]

    def build(folder):
        python = version or sys.executable
        if not os.path.isabs(python):
            python = f"python{version}"
        # pyenv's shims run only the selected version; other systems ignore the variable.
        selected = {**os.environ, "PYENV_VERSION": version or ""}
        subprocess.run([python, "-m", "venv", folder], check=True, env=selected)
        pip(folder / "bin/python", *packages.split(), *COMMON.split())

    python = str(once(base, packages + COMMON, build) / "bin/python")
    if base == NEWEST:
        once("newest-upgrade", _THIS_RUN, lambda folder: upgrade(python, folder))
    return python


def upgrade(python, folder):
    """In place, since torch is gigabytes."""
    pip(python, "--upgrade", "torch", "wrapt")
    listed = subprocess.check_output([python, "-m", "pip", "freeze"], text=True)
    print(*re.findall(r"^(?:torch|wrapt)==.*", listed, re.MULTILINE), file=sys.stderr)
    folder.mkdir()


def layer(requirement):
    """Unpack one wheel without its dependencies, most of which need CUDA to install.

    Only its Python code is used, so a wheel built for another Python or libc serves.
    """
    old = re.fullmatch(r"megatron-core==0\.([7-9]|1[0-3])\..*|wrapt==1\.14.*", requirement)
    unpinned = "==" not in requirement
    platforms = ("manylinux2014", "manylinux_2_28", "manylinux_2_39")
    options = [f"--platform={name}_{os.uname().machine}" for name in platforms]
    options += ["--ignore-requires-python", "--only-binary=:all:"]
    options += [f"--python-version={'3.10' if old else '3.12'}"]

    def build(folder):
        pip(sys.executable, "--no-deps", "--target", folder, *options, requirement)
        if unpinned:
            print(*(each.stem for each in folder.glob("*.dist-info")), file=sys.stderr)

    recipe = _THIS_RUN if unpinned else requirement
    return str(once(requirement.replace("==", "-"), recipe, build))


def program(name):
    def build(folder):
        command = ["micromamba", "create", "--quiet", "--yes", "-p", folder, "-c", "conda-forge"]
        subprocess.run([*command, name], check=True)

    if not shutil.which("micromamba"):
        sys.exit(f"these tests need micromamba on the PATH, to install {name}")
    return str(once(name, name, build) / "bin")


def prepare(stack):
    """The interpreter and the environment variables that select a stack."""
    core = "megatron-core" if stack.mcore == NEWEST else f"megatron-core=={MCORE[stack.mcore]}"
    layers = [layer(name) for name in (core, *stack.extra)]
    path = os.pathsep.join([str(ROOT), *layers])
    own = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    own["PATH"] = os.pathsep.join([os.environ["PATH"], *map(program, stack.programs)])
    return interpreter(stack.base), {**os.environ, **own}


def run(name, arguments):
    python, environment = prepare(STACKS[name])
    began = time.monotonic()
    chosen = any(argument.startswith("tests") for argument in arguments)
    paths = [] if chosen else STACKS[name].tests.split()
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT, check=False,
    )  # fmt: skip
    print(f"\n===== {name} ({time.monotonic() - began:.0f} s)\n{done.stdout}", flush=True)
    # Not the last line: some libraries print after pytest has ended.
    summaries = re.findall(r"^\d+ \w+.* in \d+\.\d+s.*", done.stdout, re.MULTILINE)
    return done.returncode, summaries[-1] if summaries else "no summary"


def main():
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", choices=[*GROUPS, *STACKS], metavar="STACK")
    parser.add_argument("--install-only", action="store_true", help="and print each PYTHONPATH")
    parser.add_argument("--jobs", type=int, default=3, help="stacks tested at once")
    options = parser.parse_args(sys.argv[1:split])
    names = [name for chosen in options.names for name in GROUPS.get(chosen, [chosen])]
    if options.install_only:
        for name in names:
            print(prepare(STACKS[name])[1]["PYTHONPATH"])
        return 0
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda name: run(name, sys.argv[split + 1 :]), names))
    for name, (code, summary) in zip(names, results, strict=True):
        print(f"{name:<14} {'FAILED' if code else 'ok':<7} {summary}")
    return int(any(code for code, _ in results))


if __name__ == "__main__":
    sys.exit(main())
