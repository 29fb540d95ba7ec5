"""A .nemo file around a distributed checkpoint, packed and unpacked by NeMo's own connector."""

import importlib
import os
import signal
import tarfile
import tempfile

import pytest
import torch

from rig import caught, command, damage, faults, launch, mcore, run
from rig import real_nemo as real_nemo

Connector = importlib.import_module("nemo.core.connectors.save_restore_connector")
Connector = Connector.SaveRestoreConnector
SHAPE = {"size": 20_000}


def save_to(file, step):
    with tempfile.TemporaryDirectory() as folder:
        mcore.save(mcore.state(step, **SHAPE), *mcore.folders(folder, "model_weights"))
        Connector()._make_nemo_file_from_folder(filename=str(file), source_dir=folder)


def restore(file):
    with tempfile.TemporaryDirectory() as folder:
        Connector._unpack_nemo_file(path2file=str(file), out_folder=folder)
        return mcore.loaded_step(f"{folder}/model_weights", **SHAPE)


def restored_by_stock(file):
    return mcore.reloaded(lambda _: restore(file), world=1, patched=False)


@pytest.fixture
def file(tmp_path):
    run(lambda _: save_to(tmp_path / "my gpt[1].nemo", 1), world=1)
    return tmp_path / "my gpt[1].nemo"


@pytest.mark.parametrize("fault", ["kill", "full disk", "denied"])
def test_the_old_file_outlasts_a_save_that_is_cut_short(file, fault):
    def cut_short(_):
        def copy(source, target, length, *args, **kwargs):
            target.write(source.read(length // 2))
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise faults.os_error("ENOSPC" if fault == "full disk" else "EACCES")

        mcore.fork_the_manager()
        tarfile.copyfileobj = copy
        save_to(file, 2)

    assert launch(cut_short, world=1)[0].kind == ("died" if fault == "kill" else "raised")
    assert (restored_by_stock(file), list(file.parent.glob("*.nemo"))) == (1, [file])
    run(lambda _: save_to(file, 3), world=1)
    assert (restored_by_stock(file), list(file.parent.iterdir())) == (3, [file])
    launch(cut_short, world=1, patched=False)
    assert restored_by_stock(file) == "unreadable"


def test_damage_is_found_inside_it_and_errors_name_it(file):
    assert command("verify", file).stdout.startswith(f"ok   {file}  (")
    damage.zero_file(file)
    assert restored_by_stock(file) == "mixed"
    done = command("verify", file)
    assert done.returncode == 1 and "model_weights/__0_0.distcp: w1: " in done.stdout
    (error,) = run(lambda _: caught(restore, file), world=1)
    assert error.path == f"{file}/model_weights" and str(file) in str(error)
    damage.cut_file(file)
    assert command("verify", file).stdout.startswith(f"BAD  {file}\n       it is cut short")


def test_other_kinds_of_nemo_file(tmp_path):
    (folder,) = mcore.folders(tmp_path, "model")
    torch.save({"w": torch.ones(50_000)}, folder / "model_weights.ckpt")
    Connector._make_nemo_file_from_folder(str(tmp_path / "plain.nemo"), folder)
    with tarfile.open(tmp_path / "packed.nemo", "w:gz") as tar:
        tar.add(folder, ".")
    assert command("verify", tmp_path / "plain.nemo").returncode == 0
    damage.zero_file(tmp_path / "plain.nemo")
    assert "wrong CRC" in command("verify", tmp_path / "plain.nemo").stdout
    assert command("verify", tmp_path / "packed.nemo").stdout.startswith("UNKNOWN")
