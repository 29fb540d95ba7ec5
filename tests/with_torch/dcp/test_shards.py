"""Sharded safetensors, through torch's HuggingFaceStorageWriter and its reader."""

import inspect
import json
import os
import random
import shutil
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import nemo_ckpt_fix
from nemo_ckpt_fix import DamagedCheckpointError
from rig import damage, launch, mount, plain, run, values, verified, verify
from rig.plain import KEYS, on_stock, raised_by

library = pytest.importorskip("safetensors.torch")
Writer = getattr(dcp, "HuggingFaceStorageWriter", None)
pytestmark = pytest.mark.skipif(
    not (Writer and plain.takes(Writer, "save_distributed")), reason="needs a newer torch"
)
FIRST, SECOND = (f"shard-0000{rank}-model-00001-of-00001.safetensors" for rank in (1, 2))


def tensors(step, rows=1200):
    return {key: value for key, value in plain.state(step, rows).items() if key != "step"}


def save(step, path, rows=1200, **options):
    dcp.save(
        tensors(step, rows), storage_writer=Writer(str(path), save_distributed=True, **options)
    )


def holds(step, path, rows=1200):
    loaded, expected = tensors(0, rows), tensors(step, rows)
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(path)))
    return all(torch.equal(loaded[key].to_local(), expected[key].to_local()) for key in KEYS)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    run(lambda _: [save(step, folder / str(step)) for step in (1, 2)])
    return folder


@pytest.fixture
def path(originals, tmp_path):
    return shutil.copytree(originals / "1", tmp_path / "model")


def test_stock_and_the_library_read_sealed_files_and_an_export_is_stocks(tmp_path):
    options = {"enable_consolidation": True, "thread_count": 2}
    options["fqn_to_index_mapping"] = dict(zip(KEYS, (1, 2, 2), strict=True))

    def job(_, path):
        events = []
        nemo_ckpt_fix.on_event(events.append)
        save(3, path, **options)
        dist.barrier()
        assert holds(3, path / "sharded") and holds(3, path)
        return [(each.kind, each.details.get("unchecked_bytes")) for each in events]

    ours, stocks = tmp_path / "ours", tmp_path / "stocks"
    outcomes = launch(lambda rank: job(rank, ours))
    size = 2 * 3 * 1200 * 8 * 4  # Each rank reads from every tensor of the export.
    assert values(outcomes)[0] == [("save", None), ("load", 0), ("load", size)]
    assert "checked=all" in outcomes[0].log and "checked=NOT ALL" in outcomes[0].log
    values(on_stock(lambda rank: job(rank, stocks)))
    names = sorted(each.relative_to(ours) for each in ours.rglob("*.*"))
    assert names == sorted(each.relative_to(stocks) for each in stocks.rglob("*.*"))
    for name in names:
        if name.parent.name != "sharded":
            assert (ours / name).read_bytes() == (stocks / name).read_bytes()
            continue
        mine, theirs = library.load_file(ours / name), library.load_file(stocks / name)
        assert mine.keys() == theirs.keys() and all(mine[key].equal(theirs[key]) for key in mine)
    assert (verify(ours / "sharded").ranks, verify(ours / "sharded").unchecked_files) == (2, [])
    assert len(verify(stocks / "sharded").unchecked_files) == 4 and verified(stocks).ok
    assert values(on_stock(lambda _: holds(3, ours / "sharded"), world=3)) == [True] * 3
    assert run(lambda _: holds(3, ours / "sharded"), world=3) == [True] * 3


def swap_keys(file):
    data = file.read_bytes()
    file.write_bytes(
        data.replace(b'"w0":', b'"w?":').replace(b'"w1":', b'"w0":').replace(b'"w?":', b'"w1":')
    )


HARMS = {
    "a flipped bit": (lambda path, _: damage.flip(path / SECOND), SECOND, "wrong CRC"),
    "swapped keys": (lambda path, _: swap_keys(path / SECOND), SECOND, "header has changed"),
    "a cut": (lambda path, _: damage.cut_file(path / FIRST), FIRST, "its header says"),
    "no first": (lambda path, _: (path / FIRST).unlink(), FIRST, "is missing"),
    "no last": (lambda path, _: (path / SECOND).unlink(), SECOND, "is missing"),
    "another's": (lambda path, other: shutil.copy(other / SECOND, path), SECOND, "same save"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_an_error_on_all_ranks(path, originals, harm):
    apply, file, words = HARMS[harm]
    apply(path, originals / "2")
    stock = on_stock(lambda _: holds(1, path))
    is_silent = harm not in ("a cut", "no last")
    assert all(each.kind == "returned" for each in stock) == is_silent
    assert not all(each.kind == "returned" and each.value for each in stock)

    def load(_):
        error = raised_by(holds, 1, path)
        assert isinstance(error, DamagedCheckpointError), error
        assert isinstance(error, dcp.CheckpointException) and not isinstance(error, Exception)
        return error.file, words in error.problem, holds(2, originals / "2")

    assert run(load) == [(file, True, True)] * 2
    found = verify(path)
    assert (found.verdict, found.problems[0]["file"]) == ("damaged", file)
    assert harm != "a flipped bit" or found.problems[0]["tensor"] == "w2"


def test_no_flipped_bit_is_called_checked(path):
    data, dice = (path / FIRST).read_bytes(), random.Random(0)
    header = 8 + int.from_bytes(data[:8], "little")
    verdicts = set()
    for at in [*range(0, header, 7), *dice.sample(range(header, len(data)), 10)]:
        damage.flip(path / FIRST, at, 1 << dice.choice([0, 1, 2, 3, 4, 6, 7]))
        found = verify(path)
        assert not found.ok or found.unchecked_files == [FIRST], at
        verdicts.add(found.verdict)
        (path / FIRST).write_bytes(data)
    assert "damaged" in verdicts and verify(path).verdict == "whole"


@pytest.mark.parametrize("tool", ["library", "json"])
def test_a_rewritten_file_is_unsealed(path, tool):
    file = path / SECOND
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if tool == "library":
        changed = {key: value * 0 for key, value in library.load(data).items()}
        library.save_file(changed, file, header["__metadata__"])
    else:
        text = json.dumps(header).encode().ljust(8192)
        file.write_bytes(len(text).to_bytes(8, "little") + text + bytes(len(data) - end))
    assert b"nemo_ckpt_fix" in file.read_bytes()
    assert (verify(path).verdict, verify(path).unchecked_files) == ("whole", [SECOND])
    outcomes = launch(lambda rank: holds(0 if rank else 1, path))
    assert values(outcomes) == values(on_stock(lambda rank: holds(0 if rank else 1, path)))
    assert values(outcomes) == [True, True]
    assert f"checked=NOT ALL unchecked_files='{SECOND}'" in outcomes[0].log


def test_a_renamed_file_is_whole(path):
    (path / FIRST).rename(path / FIRST.replace("shard-00001", "shard-00007"))
    assert verify(path).verdict == "whole"
    assert run(lambda _: holds(1, path)) == values(on_stock(lambda _: holds(1, path))) == [True] * 2


def test_a_file_that_a_larger_job_has_left_is_found(path):
    run(lambda _: save(2, path), world=1)
    # Stock reads both, and which one wins depends on the order of the directory.
    seen = dcp.HuggingFaceStorageReader(str(path)).read_metadata().state_dict_metadata["w0"]
    assert sorted(chunk.sizes[0] for chunk in seen.chunks) == [600, 1200]
    (problem,) = run(lambda _: raised_by(holds, 2, path).problem, world=1)
    assert problem == f"it is not of the same save as {SECOND}"
    (path / SECOND).unlink()
    assert run(lambda _: holds(2, path)) == [True] * 2


def test_an_error_on_one_of_the_writers_threads_fails_the_save(tmp_path):
    options = {"thread_count": 3, "fqn_to_index_mapping": dict(zip(KEYS, (1, 2, 3), strict=True))}

    def job(rank, path):
        original, main = library.save, threading.main_thread()

        def save_or_fail(*args, **kwargs):
            if threading.current_thread() is not main and rank:
                raise MemoryError
            time.sleep(0.2)
            return original(*args, **kwargs)

        library.save = save_or_fail
        save(1, path, **options)

    # The newest releases of torch raise a thread's error themselves.
    is_lost = "error_queue" not in inspect.getsource(dcp.filesystem)
    stocks = on_stock(lambda rank: job(rank, tmp_path / "stock"))
    assert [each.kind for each in stocks] == ["returned" if is_lost else "raised"] * 2
    errors = run(lambda rank: str(raised_by(job, rank, tmp_path / "ours")))
    assert all(("was not written" if is_lost else "MemoryError") in each for each in errors)
    assert not verified(tmp_path / "stock").ok


def test_a_mount_that_takes_files_only_in_order_gets_sealed_ones(tmp_path):
    (tmp_path / "storage").mkdir()
    with mount.mounted(tmp_path / "storage", tmp_path / "mount", "sequential") as folder:
        run(lambda _: save(1, folder))
    assert sorted(os.listdir(tmp_path / "storage")) == [FIRST, SECOND]
    assert verify(tmp_path / "storage").sealed
    assert values(on_stock(lambda _: holds(1, tmp_path / "storage"))) == [True] * 2
