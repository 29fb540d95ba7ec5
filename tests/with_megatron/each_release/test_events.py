"""What a job is told: a record of everything that happens, and a warning of too little room."""

import errno
import json
import os
import shutil

import torch
import torch.distributed as dist

import nemo_ckpt_fix
from nemo_ckpt_fix.storage import small_files
from nemo_ckpt_fix.storage.paths import locate
from rig import caught, damage, faults, launch, run, values
from rig.mcore import MODES, ShardedTensor, dc, folders, loaded_step, on_stock, reload, save, state

SHAPE = {"size": 2000}


def test_everything_has_a_record(tmp_path):
    path, full = folders(tmp_path, "step", "full")
    file = tmp_path / "Logs" / "Run 1.jsonl"

    def play(rank):
        seen = []
        nemo_ckpt_fix.on_event(seen.append)
        faults.fail(path, "write", ".distcp", "EIO")
        faults.fail(full, "write", ".distcp", "ENOSPC", times=9 * rank)
        save(state(1, **SHAPE), path)
        caught(save, state(2), full, MODES[1])
        step = loaded_step(path, **SHAPE)
        if rank == 0:
            damage.zero(path, "w0")
        caught(loaded_step, path, **SHAPE)
        return step, [event.kind for event in seen]

    kinds = ["retry", "save", "save_failed", "load", "load_failed"]
    assert values(launch(play, settings={"events": f' "{file}" '})) == [(1, kinds)] * 2
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert [line["kind"] for line in lines] == kinds
    assert len({line["job_id"] for line in lines}) == 1
    sealed = small_files.seal_in(locate(path)).id
    assert lines[1]["save_id"] == lines[3]["save_id"] == sealed != lines[2]["save_id"] is not None
    assert (lines[2]["path"], lines[2]["ranks"]) == (str(full), [1])
    assert os.strerror(errno.ENOSPC) in lines[2]["error"] and "wrong CRC" in lines[4]["error"]


def test_trouble_with_the_file_or_the_room_is_only_a_warning(tmp_path):
    os.mkfifo(tmp_path / "unread")
    paths = folders(tmp_path, *MODES)

    def play(_):
        usage = shutil.disk_usage(tmp_path)
        shutil.disk_usage = lambda _: usage._replace(free=30_000)
        save(state(1), tmp_path / MODES[0])
        for mode, path in zip(MODES, paths, strict=True):
            save(state(2, **SHAPE), path, mode)

    log = launch(play, settings={"events": tmp_path / "unread"})[0].log
    assert (log.count("cannot append to"), log.count("is free in")) == (1, 2)
    assert [reload(path, **SHAPE) for path in paths] == [2, 2]


def test_moments_that_a_template_has_no_place_for_are_named(tmp_path):
    def template(step, *kinds):
        keys = ["decoder.w", *(f"optimizer.state.{kind}.decoder.w" for kind in kinds)]
        own = 0, dist.get_rank(), dist.get_world_size()
        return {
            key: ShardedTensor.from_rank_offsets(key, torch.full((4,), float(step)), own)
            for key in keys
        }

    def play(_):
        seen = []
        nemo_ckpt_fix.on_event(lambda event: event.kind == "unread" and seen.append(event.details))
        for kinds in ([], everything, ["fp32_param"]):
            loaded = dc.load(template(0, *kinds), str(tmp_path))
            assert all(each.tolist() == [3] * 4 for each in loaded.values())
        return [each["prefixes"] for each in seen]

    everything = "fp32_param", "exp_avg", "exp_avg_sq"
    run(lambda _: save(template(3, *everything), tmp_path))
    stock, ours = on_stock(play), launch(play)
    named = {"optimizer.state.exp_avg": 1, "optimizer.state.exp_avg_sq": 1}
    assert (values(stock), values(ours)) == ([[], []], [[named]] * 2)
    assert [each.log.count("NOT RESTORED") for each in (*stock, *ours)] == [0, 0, 1, 0]
