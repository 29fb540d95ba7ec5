"""`resume` and `verify` on each framework's run directory, made of real checkpoints."""

import json
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from nemo_ckpt_fix import cli
from nemo_ckpt_fix.runs import trackers
from nemo_ckpt_fix.storage.verify import verify
from rig import damage, mcore, run

SHAPE = {"size": 2000}
#: A step's name, its checkpoints, and its other files.
LAYOUTS = {
    "Megatron-LM": ("iter_{:07d}", ["."], []),
    "Bridge": ("iter_{:07d}", ["."], ["train_state.pt", "run_config.yaml"]),
    "NeMo": ("m--loss=0.5-step={}-samples=8", ["weights"], ["context/io.json"]),
    "verl": ("global_step_{}", ["actor/dist_ckpt", "critic/dist_ckpt"], ["data.pt"]),
    "NeMo-RL": ("step_{}", ["policy/weights/iter_0000000"], ["training_info.json"]),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    mcore.write_checkpoint(path := tmp_path_factory.mktemp("whole"), 1, **SHAPE)
    return path


@pytest.fixture
def build(checkpoint, tmp_path):
    """Steps 9, 20 and 100. Returns them."""

    def make(framework):
        name, parts, files = LAYOUTS[framework]
        steps = [tmp_path / "my run" / name.format(number) for number in (9, 20, 100)]
        if framework == "NeMo":
            steps[2] = steps[2].with_name(f"{steps[2].name}-last")
        for number, step in zip((9, 20, 100), steps, strict=True):
            for part in parts:
                shutil.copytree(checkpoint, step / part, dirs_exist_ok=True)
            for file in (step / each for each in files):
                file.parent.mkdir(exist_ok=True)
                file.write_text("{}")
                if file.suffix == ".pt":
                    torch.save({"samples": torch.tensor(7), "step": torch.tensor(number)}, file)
        if framework == "Bridge":
            shutil.copy(steps[2] / "train_state.pt", steps[2].parent / trackers.STATE)
        if "NeMo" not in framework:
            (steps[2].parent / trackers.TEXT).write_text("100")
        return steps

    return make


@pytest.fixture
def command(capfd):
    def call(*arguments):
        code = cli.main(list(map(str, arguments)))
        return code, *capfd.readouterr()

    return call


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def newest_good(command, folder):
    return json.loads(command("verify", folder, "--json")[1])["paths"][0]["newest_good"]


@pytest.mark.parametrize("framework", LAYOUTS)
def test_a_step_is_judged_by_all_its_parts(build, command, framework):
    oldest, older, newest = build(framework)
    folder, (_, parts, files) = newest.parent, LAYOUTS[framework]
    assert command("resume", folder) == (0, f"{newest}\n", "")
    damage.zero(newest / parts[-1])
    before = listing(folder)
    code, out, err = command("resume", folder)
    assert (code, out) == (0, f"{older}\n") and "wrong CRC" in err and listing(folder) == before
    assert newest_good(command, folder).startswith(str(older))
    assert mcore.reload(older / parts[-1], **SHAPE) == 1
    (older / (files or ["metadata.json"])[0]).unlink()
    assert command("resume", folder)[1] == f"{oldest}\n"
    assert newest_good(command, folder).startswith(str(oldest))
    damage.cut(oldest / parts[0])
    code, out, err = command("resume", folder, "--repair")
    assert (code, out) == (1, "") and "no step up to the run's pointer is whole" in err


@pytest.mark.parametrize(
    "text",
    ["20", " 20 \r\n", "\ufeff20\n", '"20"', "0000020", "ITER_0000020/", "20\n".encode("utf-16")],
)
def test_a_tracker_as_people_edit_it(build, command, text):
    _, older, newest = build("Bridge")
    os.utime(newest.parent / trackers.STATE, (0, 0))
    (newest.parent / trackers.TEXT).write_bytes(text if isinstance(text, bytes) else text.encode())
    assert command("resume", newest.parent)[:2] == (0, f"{older}\n")


def test_repair_points_both_trackers_and_deletes_nothing(build, command):
    _, older, newest = build("Bridge")
    folder = newest.parent
    damage.cut_file(newest / "train_state.pt")
    half_deleted = shutil.ignore_patterns("*.distcp", "*metadata*", "common.pt")
    shutil.copytree(older, folder / "iter_0000050", ignore=half_deleted)
    (older / ".1234.train_state.pt").touch()
    (folder / trackers.TEXT).write_text("")
    before = listing(folder).keys()
    assert command("resume", folder, "--repair")[:2] == (0, f"{older}\n")
    assert (
        int((folder / trackers.TEXT).read_text())
        == torch.load(folder / trackers.STATE)["step"]
        == 20
    )
    assert listing(folder).keys() == before
    assert json.loads(command("resume", folder, "--json")[1])["step"] == 20


def test_what_gives_no_answer(build, command, tmp_path):
    unmounted = tmp_path / "other"
    shutil.copytree(build("verl")[0], unmounted / "global_step_9")
    (unmounted / "global_step_20").symlink_to("absent")
    newest = tmp_path / "my run/global_step_100"
    shutil.rmtree(newest)
    (newest / "actor").mkdir(parents=True)
    (newest / "actor/model.bin").write_text("another format")
    for path, words in [
        (newest.parent, "cannot be checked"), (tmp_path, "holds no step"),
        (unmounted, "No such file"), ("msc://a/b", "multi-storage-client"),
    ]:  # fmt: skip
        code, out, err = command("resume", path)
        assert (code, out) == (1, "") and words in err


def test_torchs_own_format_is_good(tmp_path, command):
    run(lambda _: dcp.save({"w": torch.ones(5000)}, checkpoint_id=tmp_path), world=1, patched=False)
    assert command("verify", tmp_path)[0] == 0
    damage.zero(tmp_path)
    assert command("verify", tmp_path)[0] == 1


def test_an_absurd_index_is_refused_in_bounded_memory(checkpoint, tmp_path):
    path = shutil.copytree(checkpoint, tmp_path / "absurd")
    whole = (path / ".metadata").read_bytes()
    index = pickle.loads(whole)
    place = max(index.storage_data.values(), key=lambda each: each.offset)
    place.length = 1 << 40
    os.truncate(path / place.relative_path, 1 << 41)
    bombs = [pickle.dumps(index), b"\x80\x04Nr\xff\xff\xff\x7f.", b"\x80\x04\x8e" + b"\x7f" * 8]

    def check(_):
        found = []
        with damage.capped(mib=600, seconds=20):
            for bomb in bombs:
                (path / ".metadata").write_bytes(bomb)
                found.append(verify(path))
            os.truncate(path / ".metadata", 1 << 40)
            found.append(verify(path))
        return [report.verdict for report in found]

    assert run(check, world=1) == [["damaged"] * 4]
