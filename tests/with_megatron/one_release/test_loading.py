"""The three ways to load the package, each in a fresh interpreter outside the checkout."""

import ctypes
import functools
import importlib.util
import json
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from nemo_ckpt_fix.fixes import catalog
from rig import ROOT, clean_environment, inherited_path, output, python, unknown_apex

PATCHES = ROOT / "patches"
LOADED = "import sys; print('nemo_ckpt_fix' in sys.modules, 'torch' in sys.modules)"
TRIGGER = "import verl.utils.checkpoint.checkpoint_manager"
LOADED_ON_DEMAND = f"{TRIGGER}; {LOADED}"
IMPORT_APEX = """
try:
    import apex.contrib.optimizers.distributed_fused_adam
except BaseException:
    pass  # As NeMo does around optional packages.
print("training")
"""


def call(*command):
    return output(
        subprocess.run(
            command, capture_output=True, text=True, check=False, cwd="/", env=clean_environment()
        )
    )


def installed(folder, *what):
    """An environment with the package installed, which borrows wrapt and torch from this one."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin/python",
        "install",
        "--no-deps",
        "--no-index",
        *what,
    )
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """By way of the source archive, so that both are tried."""
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return installed(folder / "an env", *folder.glob("*.whl"))


@pytest.fixture(params=["import", "sitecustomize", "pth"])
def route(request, wheel):
    def start(code, *path, **variables):
        if request.param == "import":
            return python(f"import nemo_ckpt_fix\n{code}", ROOT, *path, **variables)
        if request.param == "sitecustomize":
            return python(code, PATCHES, *path, **variables)
        return python(
            code, *path, executable=wheel / "python", NEMO_CKPT_FIX_AUTOLOAD=" True", **variables
        )

    return start


@pytest.fixture
def target(tmp_path):
    """A folder with a module that we patch, and that imports nothing."""
    (package := tmp_path / "target/verl/utils/checkpoint").mkdir(parents=True)
    (package / "checkpoint_manager.py").touch()
    return tmp_path / "target"


def test_an_import_loads_it_without_torch_and_says_nothing():
    done = python(f"import nemo_ckpt_fix; {LOADED}", ROOT)
    assert (output(done), done.stderr) == ("True False", "")


@pytest.mark.parametrize("route", ["sitecustomize", "pth"], indirect=True)
@pytest.mark.parametrize("setting", ["", "RETRIES=many", "STRICT=1", "RETIRES=1"])
def test_a_process_that_imports_no_target_is_left_alone(route, target, setting):
    code = """if True:
    import importlib.util, sys
    assert importlib.util.find_spec("verl.utils.checkpoint.checkpoint_manager").origin
    print([name for name in sys.modules if name.partition(".")[0] in ("nemo_ckpt_fix", "wrapt")])
    """
    name, _, value = setting.partition("=")
    done = route(code, target, **{f"NEMO_CKPT_FIX_{name}": value} if name else {})
    assert (output(done), done.stderr) == ("[]", "")


def test_a_data_loaders_worker_is_left_alone_unless_the_guard_is_on():
    code = f"import torch.utils.data; {LOADED}"
    done = python(code, PATCHES)
    assert (output(done), done.stderr) == ("False True", "")
    code = "import torch, nemo_ckpt_fix; print(nemo_ckpt_fix.status()['nccl_guard'])"
    done = python(code, PATCHES, NEMO_CKPT_FIX_ENABLE="nccl_guard")
    assert (output(done), "middle of its import" in done.stderr) == ("applied", False)


def test_every_module_that_we_patch_loads_the_package():
    triggers = re.search(
        r'TRIGGERS = """(.*?)"""', (PATCHES / "sitecustomize.py").read_text(), re.S
    )
    prefixes = tuple(f"{name}." for name in triggers[1].split())
    assert [
        each.module for each in catalog.HOOKS if not f"{each.module}.".startswith(prefixes)
    ] == []


OLD_PYTHONS = sorted(Path.home().glob(".pyenv/versions/3.[5-9].*/bin/python"))


@pytest.mark.skipif(not OLD_PYTHONS, reason="needs a Python before 3.10, from pyenv")
def test_an_old_python_runs_and_is_warned_only_when_it_matters(target):
    for old in OLD_PYTHONS:
        done = python("print('fine')", PATCHES, executable=old, NEMO_CKPT_FIX_STRICT="1")
        assert (output(done), done.stderr) == ("fine", "")
        done = python(LOADED_ON_DEMAND, PATCHES, target, executable=old)
        assert output(done) == "False False" and "needs Python 3.10" in done.stderr


def test_a_skipped_patch_warns_and_in_strict_mode_stops_the_job(route, tmp_path):
    done = route(IMPORT_APEX, unknown_apex(tmp_path))
    assert output(done) == "training"
    assert done.stderr.count("apex_state_dict does not fit") == 1
    done = route(IMPORT_APEX, tmp_path, NEMO_CKPT_FIX_STRICT="1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "NEMO_CKPT_FIX_STRICT is set and a patch does not fit" in done.stderr


def test_a_bad_setting_stops_the_job(route, target):
    done = route(f"{TRIGGER}; print('training')", target, NEMO_CKPT_FIX_RETRIES="many")
    assert (done.returncode, done.stdout) == (1, "")
    assert "NEMO_CKPT_FIX_RETRIES='many': use a whole number" in done.stderr


@pytest.mark.parametrize("variables", [{}, {"NEMO_CKPT_FIX_AUTOLOAD": "0"}])
def test_installing_alone_changes_nothing(wheel, target, variables):
    done = python(LOADED_ON_DEMAND, target, executable=wheel / "python", **variables)
    assert output(done) == "False False"


def test_an_installed_copy_names_its_own_directory_for_auto_loading(wheel, target):
    path = Path(call(wheel / "nemo-ckpt-fix", "path"))
    assert json.loads(call(wheel / "nemo-ckpt-fix", "path", "--json")) == {"path": str(path)}
    assert path.is_relative_to(wheel.parent)
    assert output(python(LOADED_ON_DEMAND, path, target)).startswith("True")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_it_installs_from_a_git_url(tmp_path, target):
    commands = installed(tmp_path / "env", "--no-build-isolation", f"git+{ROOT.as_uri()}")
    done = python(
        LOADED_ON_DEMAND, target, executable=commands / "python", NEMO_CKPT_FIX_AUTOLOAD="1"
    )
    assert output(done).startswith("True")


def obey_permissions():
    """Root writes whatever the mode says, unless its next program loses that capability."""
    drop_from_bounding_set, override_permissions = 24, 1
    ctypes.CDLL(None).prctl(drop_from_bounding_set, override_permissions, 0, 0, 0)


def test_a_read_only_copy_runs_the_sitecustomize_that_it_hides(tmp_path):
    for name in ("patches", "nemo_ckpt_fix"):
        shutil.copytree(ROOT / name, tmp_path / "mount" / name, ignore=lambda *_: ["__pycache__"])
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    call("chmod", "-R", "a-w", tmp_path / "mount")
    ours = tmp_path / "mount/patches"
    code = f"""
    import os, sys, nemo_ckpt_fix
    print(nemo_ckpt_fix.__file__, sys.path[1], os.access({str(ours)!r}, os.W_OK), sep="\\n")
    """
    lines = output(python(code, ours, ours, tmp_path, prepare=obey_permissions)).splitlines()
    call("chmod", "-R", "u+w", tmp_path / "mount")
    assert lines == ["theirs", str(ours.parent / "nemo_ckpt_fix/__init__.py"), str(ours), "False"]
    assert not list(ours.parent.rglob("__pycache__"))


def test_without_wrapt_a_job_is_warned_and_in_strict_mode_stopped(tmp_path, target):
    venv.create(tmp_path / "env", symlinks=True)
    start = functools.partial(python, executable=tmp_path / "env/bin/python")
    done = start(LOADED_ON_DEMAND, PATCHES, target)
    assert output(done) == "False False"
    assert "running WITHOUT the fixes: No module named 'wrapt'" in done.stderr
    done = start(LOADED_ON_DEMAND, PATCHES, target, NEMO_CKPT_FIX_STRICT="yes")
    assert (done.returncode, done.stdout) == (1, "")
    done = start(LOADED, PATCHES, target, NEMO_CKPT_FIX_STRICT="yes")
    assert (output(done), done.stderr) == ("False False", "")


def test_torchs_first_save_is_patched_by_the_path_alone(tmp_path):
    code = f"""
    import pickle, torch
    from torch.distributed.checkpoint import async_save, load, save
    assert [pickle.loads(pickle.dumps(each)) for each in (async_save, save)] == [async_save, save]
    save({{"w": torch.ones(3)}}, checkpoint_id={str(tmp_path)!r})
    load(back := {{"w": torch.zeros(3)}}, checkpoint_id={str(tmp_path)!r})
    print(back["w"].tolist())
    """
    done = python(code, PATCHES, NEMO_CKPT_FIX_STRICT="1")
    assert (output(done), "checked=all" in done.stderr) == ("[1.0, 1.0, 1.0]", True)


@pytest.mark.parametrize("megatron_first", [False, True])
def test_real_megatron_before_or_after(tmp_path, megatron_first):
    pytest.importorskip("megatron")
    imports = ["import nemo_ckpt_fix", "from megatron.core.dist_checkpointing import load, save"]
    code = f"""
    {"; ".join(reversed(imports) if megatron_first else imports)}
    import torch.distributed as dist
    from nemo_ckpt_fix.demo import model, shims
    nemo_ckpt_fix.install()
    shims.import_megatron(), shims.without_gpu()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    save(model.state(7), {str(tmp_path)!r})
    print(*(fix for fix, each in nemo_ckpt_fix.status().items() if each.state == "applied"))
    nemo_ckpt_fix.uninstall()
    print(hasattr(save, "__wrapped__"), model.loaded_step({str(tmp_path)!r}))
    """
    done = python(code, *inherited_path(), GLOO_SOCKET_IFNAME="lo")
    (active,) = [line for line in done.stderr.splitlines() if " active: " in line]
    assert ("apex_state_dict" in active) == bool(importlib.util.find_spec("apex"))
    assert all(fix in active for fix in ("dist_checkpointing", "reader", "filesystem_async"))
    applied, afterwards = output(done).splitlines()
    # From 0.20 the async writer is nvidia-resiliency-ext's, which a sync save does not import.
    always = {"dist_checkpointing", "reader", "plan_reuse", "dcp", "finish_at_exit"}
    assert (set(applied.split()) - {"filesystem_async"}, afterwards) == (always, "False 7")
    assert (done.stderr.count(" active: "), done.stderr.count("saved '")) == (1, 1)


def test_every_line_has_our_name_under_any_log_format():
    code = """
    import logging, nemo_ckpt_fix
    logging.basicConfig(format="%(levelname)s:%(asctime)s:%(message)s")  # As verl's.
    for path in "aba":
        nemo_ckpt_fix.log.warn_once("trouble with %r\\nand its remedy", path)
    """
    lines = python(code, ROOT).stderr.splitlines()
    assert [line.partition("[nemo_ckpt_fix] ")[2] for line in lines] == [
        "trouble with 'a'", "and its remedy", "trouble with 'b'", "and its remedy",
    ]  # fmt: skip
