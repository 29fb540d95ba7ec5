"""`resume` and `verify` on each framework's run directory, made of real checkpoints."""

import itertools
import json
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from nemo_ckpt_fix import cli
from nemo_ckpt_fix.format.layout import NOTE
from nemo_ckpt_fix.runs import frameworks, trackers
from nemo_ckpt_fix.runs.run import Run
from nemo_ckpt_fix.storage.paths import locate
from nemo_ckpt_fix.storage.verify import verify
from rig import answers, caught, damage, mcore, run

SHAPE = {"size": 2000}
#: A step's name, its checkpoints, and its other files.
LAYOUTS = {
    "Megatron-LM": ("iter_{:07d}", ["."], []),
    "Bridge": ("iter_{:07d}", ["."], ["train_state.pt", "run_config.yaml"]),
    "NeMo": ("m--loss=0.5-step={}-samples=8", ["weights"], ["context/io.json"]),
    "verl": ("global_step_{}", ["actor/dist_ckpt", "critic/dist_ckpt"], ["data.pt"]),
    "NeMo-RL": (
        "step_{}",
        ["policy/weights/iter_0000000"],
        ["training_info.json", "train_dataloader.pt"],
    ),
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
    # NeMo and verl resume without theirs.
    needed = files[0] if framework in ("Bridge", "NeMo-RL") else f"{parts[0]}/metadata.json"
    (older / needed).unlink()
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
    _, older, newest = build("Megatron-LM")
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
    shutil.rmtree(tmp_path / "my run/global_step_100")
    for path, words in [
        (tmp_path / "my run", "step 100 is not there"), (tmp_path, "holds no step"),
        (unmounted, "No such file"), ("msc://a/b", "multi-storage-client"),
    ]:  # fmt: skip
        code, out, err = command("resume", path)
        assert (code, out) == (1, "") and words in err


def test_a_format_that_we_do_not_know_is_not_passed_over(build, command):
    newest = build("verl")[2]
    for role in ("actor", "critic"):
        shutil.rmtree(newest / role / "dist_ckpt")
        (newest / role / "model.bin").write_text("another format")
    code, out, err = command("resume", newest.parent)
    assert (code, out) == (0, f"{newest}\n") and "in a format that we know" in err


@pytest.mark.parametrize("harm", ["absent", "empty", "blank tracker", "text"])
def test_a_pointer_that_leads_nowhere_is_bad_until_it_is_repaired(build, command, harm):
    _, older, newest = build("Megatron-LM")
    if harm in ("absent", "empty"):
        shutil.rmtree(newest)
    else:
        (newest.parent / trackers.TEXT).write_text("the best one" if harm == "text" else "")
    if harm == "empty":
        newest.mkdir()
    assert command("verify", newest.parent)[0] == 1
    # A job rebuilds a blank tracker by itself.
    assert answers(newest.parent) == [str(newest) if harm == "blank tracker" else None] * 2
    assert command("resume", newest.parent, "--repair")[0] == 0
    repaired = older if harm in ("absent", "empty") else newest
    assert answers(newest.parent) == [str(repaired)] * 2 and mcore.reload(repaired, **SHAPE) == 1


def test_parts_that_no_resume_reads_are_reported_but_do_not_decide(build, command):
    newest = build("NeMo")[2]
    (newest / "context/io.json").write_text("{")
    code, out, _ = command("verify", newest.parent)
    assert code == 1 and "context/io.json" in out and answers(newest.parent) == [str(newest)] * 2


def test_verls_fsdp_needs_every_ranks_file(tmp_path, command):
    for step, rank in itertools.product((1, 2), range(2)):
        (actor := tmp_path / f"global_step_{step}/actor").mkdir(parents=True, exist_ok=True)
        torch.save({"w": torch.ones(9)}, actor / f"model_world_size_2_rank_{rank}.pt")
    (tmp_path / trackers.TEXT).write_text("2")
    assert command("verify", tmp_path)[0] == 0
    (actor / "model_world_size_2_rank_1.pt").unlink()
    assert answers(tmp_path) == [str(tmp_path / "global_step_1")] * 2


@pytest.mark.parametrize("has_config", [True, False])
def test_a_file_that_a_killed_verl_job_of_another_size_has_left(tmp_path, has_config):
    for step, rank in itertools.product((1, 2), range(2)):
        (actor := tmp_path / f"global_step_{step}/actor").mkdir(parents=True, exist_ok=True)
        torch.save({"w": torch.ones(9)}, actor / f"model_world_size_2_rank_{rank}.pt")
    (actor / "model_world_size_4_rank_3.pt").write_bytes(b"PK\x03\x04")
    if has_config:
        (actor / "fsdp_config.json").write_text('{"FSDP_version": 2, "world_size": 2}')
    (tmp_path / trackers.TEXT).write_text("2")
    assert answers(tmp_path) == [str(actor.parent)] * 2


def test_nemo_rls_consolidated_weights_are_not_read(build):
    newest = build("NeMo-RL")[2]
    shutil.rmtree(newest / "policy/weights")
    (export := newest / "policy/weights/model/consolidated").mkdir(parents=True)
    save_file({"w": torch.ones(9)}, shard := export.parent / "shard-00001-model.safetensors")
    (export / "model.safetensors.index.json").write_text('{"weight_map": {"w": "1.safetensors"}}')
    assert answers(newest.parent) == [str(newest)] * 2
    damage.cut_file(shard)
    assert answers(newest.parent) == [str(newest.with_name("step_20"))] * 2


def test_ranks_that_choose_alone_choose_alike_though_one_has_a_stale_view(build, tmp_path):
    _, older, newest = build("NeMo")
    damage.zero(newest / "weights")
    run(lambda _: caught(mcore.loaded_step, newest / "weights", **SHAPE))  # It leaves a note.
    stale = shutil.copytree(newest.parent, tmp_path / "stale")
    damage.cut_file(stale / older.name / "weights/metadata.json")

    def choose(rank):
        last = frameworks.step_at(locate((stale if rank else newest.parent) / newest.name))
        return Run.at(last.path.parent).choose_alone(last).path

    assert [path.name for path in run(choose)] == [older.name] * 2
    (stale / newest.name / "weights" / NOTE).unlink()
    errors = run(lambda rank: str(caught(mcore.loaded_step, choose(rank) / "weights", **SHAPE)))
    assert all("have chosen different steps" in error for error in errors)
    assert mcore.reload(older / "weights", **SHAPE) == 1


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

    assert run(check, world=1) == [["damaged"] * 3 + ["unknown"]]
