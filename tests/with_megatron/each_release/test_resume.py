"""Megatron-LM's own load_checkpoint, after steps 10 and 20 were saved and something went wrong."""

import json
import os
import shutil
import signal

import pytest
import torch.distributed as dist

from nemo_ckpt_fix import DamagedCheckpointError
from nemo_ckpt_fix.fixes import catalog
from nemo_ckpt_fix.format.layout import NOTE
from nemo_ckpt_fix.runs import trackers
from rig import caught, command, damage, faults, kinds, launch, mount, restarts, run, values
from rig.mcore import MINOR, on_stock
from rig.training import TRACKER, Job, checkpointing, step_folder, train


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    train(path := tmp_path_factory.mktemp("saved"), 10, 20)
    return path


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run 1")


def on_stock_resumes(folder, *flags):
    return on_stock(lambda _: Job(folder, *flags).load(), hang_after=5)[0].value


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != NOTE)
    return {path: path.read_bytes() for path in files}


def remove_marker(step):
    (step / "metadata.json").unlink()


def remove_shard(step):
    damage.shard(step).unlink()


def cut_index(step):
    os.truncate(step / ".metadata", 100)


def zero(step):
    damage.zero(step, "b")


@pytest.mark.parametrize("harm", [damage.cut, zero, remove_marker, remove_shard, cut_index])
def test_the_run_resumes_from_the_step_before_and_saves_over_the_damage(folder, tmp_path, harm):
    harm(step_folder(folder, 20))
    before, events = contents(folder), tmp_path / "Events.jsonl"
    if harm in (damage.cut, zero):
        stock = on_stock(lambda _: Job(folder).load(), hang_after=5)
        assert stock[1].value == "wrong" or "raised" in kinds(stock)

    def resume(_):
        job = Job(folder)
        found = [job.load(), contents(folder) == before]
        dist.barrier()
        job.save(20)
        return [*found, job.load()]

    outcomes = launch(resume, settings={"events": events})
    assert values(outcomes) == [[10, True, 20]] * 2
    (line,) = [each for each in outcomes[0].log.splitlines() if "RESUMING" in each]
    assert "STEP 10, AND LOSING 10 STEPS" in line and "iter_0000020" in line
    (event,) = [
        e for e in map(json.loads, events.read_text().splitlines()) if e["kind"] == "fallback"
    ]
    assert (event["step"], event["steps_lost"]) == (10, 10)


@pytest.mark.parametrize("step", [1, 10])
def test_a_release_is_loaded_whatever_step_it_was_saved_at(folder, step):
    def convert(_):
        job = Job(folder)
        for data in job.model.parameters():
            data.fill_(7)
        checkpointing.save_checkpoint(step, [job.model], None, None, 0, release=True)

    def start(_):
        job = Job(folder)
        job.load()
        return job.model.a.unique().tolist()

    run(convert)
    assert values(on_stock(start, hang_after=20)) == run(start) == [[7]] * 2
    assert command("resume", folder).stdout == f"{folder / 'release'}\n"
    if (folder / trackers.STATE).exists():
        (folder / TRACKER).write_text("")
        assert run(start) == [[7]] * 2 and (folder / TRACKER).read_text() == "release"


def test_a_good_resume_reads_its_data_once(folder):
    shard = damage.shard(step_folder(folder, 20))

    def resume(_):
        job, read, counted = Job(folder), os.preadv, []

        def counting(descriptor, *args):
            size = read(descriptor, *args)
            counted.append(size * os.path.samefile(f"/proc/self/fd/{descriptor}", shard))
            return size

        os.preadv = counting
        return job.load(), sum(counted)

    outcomes = launch(resume)
    assert values(outcomes) == [(20, 0), (20, shard.stat().st_size)]
    assert "RESUMING" not in outcomes[0].log


def test_only_one_rank_meets_the_damage_in_a_load_without_collectives(folder):
    if MINOR < 18:
        pytest.skip("earlier releases always validate")
    zero(step_folder(folder, 20))
    flags = ["--no-ckpt-load-validate-sharding-integrity"]
    assert run(lambda _: Job(folder, *flags).load()) == [10, 10]


@pytest.mark.parametrize(
    "flags",
    [["--ckpt-step", 20], ["--finetune"], ["--save", "elsewhere"], ["--skip-train"]],
    ids=str,
)
def test_what_the_user_named_is_never_swapped(folder, flags):
    zero(step_folder(folder, 20))
    errors = run(lambda _: caught(Job(folder, *flags).load))
    assert all(isinstance(each, DamagedCheckpointError) for each in errors)


def test_never_past_the_pointer_and_never_from_scratch(folder):
    train(folder, 30, 20, resuming=True)
    step_folder(folder, 15).mkdir()  # As a clean-up that was killed leaves it.
    (step_folder(folder, 15) / trackers.RUN_CONFIG).write_text("{}")
    zero(step_folder(folder, 20))
    assert run(lambda _: Job(folder).load()) == [10, 10]
    damage.cut(step_folder(folder, 10))
    for error in run(lambda _: caught(Job(folder, "--exit-on-missing-checkpoint").load)):
        assert isinstance(error, DamagedCheckpointError) and "will not start afresh" in str(error)


def test_arguments_come_from_the_step_that_is_resumed(folder):
    common = step_folder(folder, 20) / "common.pt"
    damage.cut_file(common if common.exists() else common.with_name(".metadata"))

    def resume(_):
        job = Job(folder)
        checkpointing.load_args_from_checkpoint(checkpointing.get_args())
        return checkpointing.get_loaded_iteration(), job.load()

    outcomes = launch(resume)
    assert values(outcomes) == [(10, 10)] * 2 and outcomes[0].log.count("RESUMING") == 1


def test_storage_that_fails_or_is_not_mounted_is_no_reason_to_fall_back(folder):
    def unreadable(rank):
        job = Job(folder)
        os.preadv = lambda *_: (_ for _ in ()).throw(faults.os_error("EIO"))
        return caught(job.load)

    errors = run(unreadable, settings={"retries": 0})
    shutil.rmtree(step_folder(folder, 20))
    step_folder(folder, 20).mkdir()
    errors += run(lambda _: caught(Job(folder).load))
    assert not any(isinstance(each, DamagedCheckpointError) for each in errors)


def test_a_marker_of_another_version_is_as_on_stock(folder):
    marker = step_folder(folder, 20) / "metadata.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"sharded_backend_version": 2}))
    ours = launch(lambda _: Job(folder).load())[0]
    assert (ours.value == 20) == (on_stock_resumes(folder) == 20) and "RESUMING" not in ours.log
    assert command("resume", folder).stdout == f"{marker.parent}\n"


@pytest.mark.parametrize("cache", ["kernel", "client"])
@pytest.mark.parametrize(("stale", "name"), [(1, "__1_0.distcp"), (0, "metadata.json")])
def test_one_host_has_the_size_that_a_file_had_while_it_was_written(folder, cache, stale, name):
    file = step_folder(folder, 20) / name
    whole = file.read_bytes()
    with mount.mounted(folder, folder.with_name("mount"), cache) as view:
        damage.cut_file(file)
        assert (view / file.relative_to(folder)).stat().st_size < len(whole)
        file.write_bytes(whole)

        def resume(rank):
            return Job(view if rank == stale else folder).load()

        if cache == "kernel":
            assert "raised" in kinds(on_stock(resume))
        outcomes = launch(resume, settings={"timeout": 5})
    assert "RESUMING" not in outcomes[0].log
    if cache == "kernel":
        assert values(outcomes) == [20, 20]
    else:
        assert kinds(outcomes) == ["raised"] * 2 and "is damaged" not in outcomes[0].value
    assert run(lambda _: Job(folder).load()) == [20, 20]


def test_clean_up_keeps_all_when_a_listing_fails(folder):
    zero(step_folder(folder, 20))

    def clean_up(rank):
        assert Job(folder).load() == 10
        listdir, left = os.listdir, [0]

        def failing(path):
            left[0] -= 1
            if left[0] == 0:
                raise faults.os_error("ESTALE")
            return listdir(path)

        if rank:
            return None
        os.listdir = failing
        for number in range(1, 99):
            left[0] = number
            checkpointing.cleanup_old_non_persistent_checkpoint(folder)
            if left[0] > 0:
                return number

    listings, _ = run(clean_up)
    assert run(lambda _: Job(folder).load()) == [10, 10] and listings > 2


def test_nothing_of_the_rejected_checkpoint_survives(folder):
    flags = "--dist-ckpt-strictness", "log_all"

    def add_a_tensor(_):
        job = Job(folder, *flags, names=("a", "b", "c"))
        job.load()
        job.save(20)

    run(add_a_tensor)
    zero(step_folder(folder, 20))

    def resume(_):
        job = Job(folder, *flags, names=("a", "b", "c"))
        job.load()
        return [data.unique().tolist() for data in job.model.parameters()]

    assert all("Start the job again" in each.value for each in launch(resume))
    assert run(resume) == [[[10], [10], [-1]]] * 2


@pytest.mark.parametrize(("text", "step"), [(b"", 20), (b"\xef\xbb\xbfiter_0000010\r\n", 10)])
def test_a_tracker_that_is_empty_or_was_edited(folder, text, step):
    (folder / trackers.STATE).unlink(missing_ok=True)
    (folder / TRACKER).write_bytes(text)
    assert on_stock_resumes(folder) == "SystemExit: "
    assert "is empty or garbled" in str(run(lambda _: caught(Job(folder, "--finetune").load))[0])
    assert run(lambda _: Job(folder).load()) == [step, step]
    assert on_stock_resumes(folder) == step


def test_a_tracker_that_we_do_not_understand_is_left_as_it_is(folder):
    (folder / trackers.STATE).unlink(missing_ok=True)
    (folder / TRACKER).write_text("the one before last")
    assert on_stock_resumes(folder) == "SystemExit: "
    assert all(TRACKER in str(error) for error in run(lambda _: caught(Job(folder).load)))
    assert (folder / TRACKER).read_text() == "the one before last"
    assert command("resume", folder, "--repair").returncode == 0
    assert run(lambda _: Job(folder).load()) == [20, 20]


def test_small_files_that_are_damaged(folder):
    if not hasattr(checkpointing, "read_train_state"):
        pytest.skip("this release reads no train state")
    (folder / trackers.STATE).write_bytes(b"")
    assert "Unable to load train state" in on_stock_resumes(folder)
    assert run(lambda _: Job(folder).load()) == [20, 20]
    damage.cut_file(step_folder(folder, 20) / trackers.TRAIN_STATE)
    assert run(lambda _: Job(folder).load()) == [10, 10]
    (step_folder(folder, 10) / trackers.TRAIN_STATE).unlink()
    assert "will not start afresh" in str(run(lambda _: caught(Job(folder).load))[0])


def test_no_kill_leaves_a_tracker_or_a_small_file_in_part(folder):
    """Stock opens them in place. Every state that a kill could leave is looked at instead."""
    small = (TRACKER, trackers.STATE, trackers.TRAIN_STATE, trackers.RUN_CONFIG)

    def save(rank, step):
        job, seen = Job(folder), []
        faults.on_storage(folder, lambda verb, path: seen.append((verb, os.path.basename(path))))
        job.save(step)
        return [(verb, name) for verb, name in seen if name.endswith(small) and verb != "unlink"]

    stock = values(on_stock(lambda rank: save(rank, 30), hang_after=20))[0]
    ours = run(lambda rank: save(rank, 40))[0]
    assert ("create", TRACKER) in stock and not {name for _, name in ours} & set(small)
    assert [verb for verb, _ in ours] == ["create", "fsync", "rename"] * (len(ours) // 3)
    assert ours[-1][1].endswith(TRACKER) and on_stock_resumes(folder) == 40

    def killed(rank):
        def kill(verb, path):
            if verb == "fsync" and path.endswith(TRACKER):
                os.kill(os.getpid(), signal.SIGKILL)

        job = Job(folder)
        faults.on_storage(folder, kill)
        job.save(50)

    assert launch(killed, hang_after=5)[0].kind == "died"
    assert on_stock_resumes(folder) in (40, 50)


@pytest.mark.parametrize("harm", [remove_marker, zero, None])
def test_clean_up_spares_the_last_whole_step(folder, saved, tmp_path, harm):
    stock = shutil.copytree(saved, tmp_path / "stock")
    if harm:
        for each in (folder, stock):
            harm(step_folder(each, 20))
            step_folder(each, 30).mkdir()  # Of a save that was killed.
        run(lambda _: Job(folder).load())  # Clean-up reads no data.
    values(on_stock(lambda _: checkpointing.cleanup_old_non_persistent_checkpoint(stock), world=1))
    run(lambda _: checkpointing.cleanup_old_non_persistent_checkpoint(folder), world=1)
    assert (step_folder(stock, 10).exists(), step_folder(folder, 10).exists()) == (
        False,
        bool(harm),
    )
    assert run(lambda _: Job(folder).load()) == [10 if harm else 20] * 2


def test_a_fork_that_syncs_its_tracker(folder):
    def write(_):
        with vars(checkpointing).get("open", open)(folder / TRACKER, "w") as tracker:
            tracker.write("10")
            tracker.flush()
            os.fsync(tracker.fileno())
        return tracker.name, tracker.closed

    (folder / trackers.STATE).unlink(missing_ok=True)
    assert run(write, world=1) == values(on_stock(write, world=1))
    run(write, world=1)
    assert on_stock_resumes(folder) == 10


def test_the_catalog_names_what_this_release_has():
    hooks = [each for each in catalog.HOOKS if each.module == checkpointing.__name__]
    names = {target.name for each in hooks for target in each.load_patch().targets}
    absent = {name for name in names if not hasattr(checkpointing, name)}
    later = {"_resolve_load_iteration": 21, "maybe_msc": 19, "MultiStorageClientFeature": 20}
    assert absent <= {"open_file", *(name for name, since in later.items() if since > MINOR)}


def test_the_demos_last_scene(tmp_path):
    from nemo_ckpt_fix.demo.damage import RESUMED, restart_a_damaged_run

    assert restart_a_damaged_run(tmp_path / "patched", patched=True) == RESUMED
    assert "wrong weights" in restart_a_damaged_run(tmp_path / "stock", patched=False)


def test_a_short_campaign(tmp_path):
    counts = restarts.campaign(tmp_path, seed=2, count=9, patched=True)
    assert counts["starts"] == 9 and counts["kills"] and counts["damaged"]
    assert not any(counts[harm] for harm in restarts.HARMS)
