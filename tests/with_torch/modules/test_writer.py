"""The writer's threads, buffers and results channel."""

import io
import multiprocessing
import os
import pickle
import queue
import tempfile
import zipfile

import pytest
import torch

import nemo_ckpt_fix
from nemo_ckpt_fix.errors import NotRetryable
from nemo_ckpt_fix.transfer import buffers, segments
from nemo_ckpt_fix.transfer.job import Slot
from rig import caught, faults, run
from rig.writing import job_of, records_of

GIB = 1 << 30


def items():
    return [torch.arange(5_000_000.0) + index for index in range(3)]  # More than a slab each.


def holds(found, expected):
    loaded = [torch.load(io.BytesIO(record), weights_only=True) for record in found]
    return len(loaded) == len(expected) and all(map(torch.equal, loaded, expected))


def test_short_writes_are_continued(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda fd, parts: os.write(fd, b"".join(parts)[:97]))
    small = [torch.rand(100), torch.rand(3)]
    assert holds(records_of(job_of(tmp_path, small), tmp_path), small)


@pytest.mark.parametrize("snapshot", [False, True])
def test_more_tensors_than_one_write_takes_and_more_slabs_than_one_batch(tmp_path, snapshot):
    many = [torch.rand(1 + 9 * index) for index in range(1000)] + [torch.rand(40_000_000)]
    job = job_of(tmp_path, many)
    if snapshot:
        job.snapshot()
    found = records_of(job, tmp_path)
    assert holds(found, many)
    assert all(zipfile.ZipFile(io.BytesIO(record)).testzip() is None for record in found)


@pytest.mark.parametrize("verb", ["create", "write", "fsync"])
def test_only_the_file_that_failed_in_passing_is_written_again(tmp_path, verb):
    def write(_):
        fired, job = faults.fail(tmp_path, verb, "1.distcp", "EIO", 2), job_of(tmp_path, items(), 3)
        return holds(records_of(job, tmp_path), items()), fired.value, job.result().rewrites

    assert run(write, world=1) == [(True, 2, 2)]


@pytest.mark.parametrize(("error", "tries"), [("ENOSPC", 1), ("EDQUOT", 1), ("ESTALE", 4)])
def test_an_error_that_lasts_names_the_file(tmp_path, error, tries):
    def write(_):
        fired = faults.fail(tmp_path, "write", "1.distcp", error, 99)
        failure = caught(records_of, job_of(tmp_path, items(), 3), tmp_path)
        return str(failure.__cause__), fired.value

    assert run(write, world=1) == [(f"{faults.os_error(error)}: '{tmp_path}/1.distcp'", tries)]


def test_another_saves_file_is_never_truncated(tmp_path):
    (tmp_path / "0.distcp").write_text("theirs")
    with pytest.raises(NotRetryable):
        records_of(job_of(tmp_path, [torch.ones(1)]), tmp_path)
    assert (tmp_path / "0.distcp").read_text() == "theirs"


@pytest.mark.parametrize(("pinned", "is_short"), [(True, False), (True, True), (False, False)])
def test_snapshots_share_no_buffer_and_one_saves_worth_is_kept_if_pinned(
    tmp_path, monkeypatch, pinned, is_short
):
    monkeypatch.setattr(buffers.Slab, "pinned", pinned)
    monkeypatch.setattr(buffers, "is_memory_short", lambda: is_short)
    nemo_ckpt_fix.release_memory()
    source, waiting = items(), []
    for step in range(4):
        (folder := tmp_path / str(step)).mkdir()
        job = job_of(folder, source)
        job.snapshot()
        waiting.append((job, folder, [each.clone() for each in source]))
        for each in source:
            each.add_(1)
        if step == 1:  # Its buffers go back to the pool while the first save still waits.
            assert holds(records_of(job, folder), waiting.pop()[2])
    assert all(holds(records_of(job, folder), expected) for job, folder, expected in waiting)
    assert nemo_ckpt_fix.release_memory() == (4 * buffers.SLAB if pinned and not is_short else 0)
    assert nemo_ckpt_fix.release_memory() == 0


def test_what_is_kept_is_a_setting(configure, monkeypatch):
    monkeypatch.setattr(buffers.Slab, "pinned", True)
    monkeypatch.setattr(buffers, "is_memory_short", bool)
    configure(keep_mb=40)
    pool = buffers.SlabPool()
    pool.give(pool.take(5, None))
    assert pool.release() == 2 * buffers.SLAB


@pytest.mark.parametrize(
    ("allowed", "variables", "threads"),
    [
        (96, {"LOCAL_WORLD_SIZE": "8"}, 12),
        (96, {"SLURM_STEP_TASKS_PER_NODE": "8(x4),7"}, 12),
        (6, {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 6),
        (96, {}, 16),
        (1, {}, 2),
    ],
)
def test_threads_follow_this_ranks_share_of_the_cores(monkeypatch, allowed, variables, threads):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    assert buffers.thread_count() == threads


def test_files_are_few_for_small_shards_and_for_large_jobs(configure):
    configure(threads=16)
    cases = [(GIB, 8), (1000, 8), (GIB, 4096), (GIB, 16384)]
    assert [segments.file_count(*case) for case in cases] == [8, 1, 2, 1]
    configure(files=3)
    assert segments.file_count(GIB, 16384) == 3


def in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_slots_keep_large_results_apart_after_their_writers_have_ended():
    first, second = Slot(), Slot()
    with pytest.raises(queue.Empty):
        first.get_nowait()
    pickled = pickle.dumps(second)
    in_a_child(lambda: pickle.loads(pickled).put("second"))
    in_a_child(lambda: first.put(bytes(5_000_000)))
    assert (first.get_nowait(), second.get_nowait()) == (bytes(5_000_000), "second")


def test_a_slot_leaves_no_file_and_our_own_threads_need_none(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    read, *unread = Slot(), Slot()
    in_a_child(lambda: (read.put(1), unread[0].put(2)))
    assert (read.get_nowait(), read.get_nowait(), len(os.listdir(tmp_path))) == (1, 1, 1)
    unread.clear()
    assert os.listdir(tmp_path) == []
    monkeypatch.setattr(tempfile, "gettempdir", lambda: os.stat(tmp_path / "none is writable"))
    small = [torch.rand(3)]
    assert holds(records_of(job_of(tmp_path, small), tmp_path), small)
