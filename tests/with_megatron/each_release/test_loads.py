"""Loads of whole and of damaged checkpoints. Stock is the control for both."""

import errno
import os
import pickle
import shutil
import time

import pytest
import torch
import torch.distributed as dist

from nemo_ckpt_fix import CheckpointError, DamagedCheckpointError, deadlines
from nemo_ckpt_fix.transfer import reader
from rig import caught, damage, in_rank, launch, mcore, run, values, verify
from rig.mcore import ShardedTensor, dc, loaded_step, on_stock, reload, save, state

SHAPE = {"size": 2000}


by_either_writer = pytest.mark.parametrize("written", ["stock", "patched"], indirect=True)


@pytest.fixture(scope="module")
def written(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("whole")
    job = on_stock if getattr(request, "param", "") == "stock" else launch
    values(job(lambda _: save(state(1, **SHAPE), path), hang_after=20))
    return path


@pytest.fixture
def path(written, tmp_path):
    return shutil.copytree(written, tmp_path / "step 1")


def verdict(call, *args, **kwargs):
    error = pickle.loads(pickle.dumps(caught(call, *args, **kwargs)))
    assert isinstance(error, CheckpointError), repr(error)
    if not isinstance(error, DamagedCheckpointError):
        return str(error)
    assert error.file in str(error) and (error.tensor or "") in str(error)
    return error.file, error.tensor


def whole_tensor(path):
    into = ShardedTensor.from_rank_offsets("w1", torch.zeros(2 * 2001, 4))
    return dc.load({"w1": into}, str(path))["w1"]


@by_either_writer
def test_zeroed_bytes_in_a_tensor(path, written):
    file = damage.zero(path, "w1")
    assert reload(path, **SHAPE) == "mixed"
    found = run(lambda _: (verdict(loaded_step, path, **SHAPE), loaded_step(written, **SHAPE)))
    assert found == [((file, "w1"), 1)] * 2
    assert run(lambda _: verdict(whole_tensor, path), world=1) == [(file, "w1")]


@mcore.needs_msc
def test_local_files_are_checked_where_multi_storage_client_reads_them(path, written):
    def load(_):
        mcore.MSC.enable()
        return verdict(loaded_step, path, **SHAPE), loaded_step(written, **SHAPE)

    file = damage.zero(path, "w1")
    assert run(load) == [((file, "w1"), 1)] * 2


def test_a_flipped_bit_in_the_common_state_or_an_object(tmp_path):
    def marked():
        rank = dist.get_rank()
        return {
            "samples": "A" * 50,
            "o": dc.mapping.ShardedObject("o", f"{rank}B" * 50, (2,), (rank,)),
        }

    def load(folder):
        loaded = dc.load(marked() | {"samples": None}, str(folder))
        return loaded["samples"] == "A" * 50 and loaded["o"] == marked()["o"].data

    whole, common, item = tmp_path / "whole", tmp_path / "common", tmp_path / "object"
    whole.mkdir()
    run(lambda _: save(marked(), whole))
    files = [damage.flip_in(shutil.copytree(whole, common), b"A" * 50)]
    files += [damage.flip_in(shutil.copytree(whole, item), b"1B" * 50)]
    assert values(on_stock(lambda _: (load(common), load(item)), hang_after=20))[1] == (
        False,
        False,
    )

    def patched(_):
        alone = verdict(dc.load_common_state_dict, str(common))
        return [verdict(load, common)[0], verdict(load, item)[0]], alone[0], load(whole)

    assert run(patched) == [(files, files[0], True)] * 2


def test_a_shard_cut_in_half_is_still_caught_as_stocks_error(path):
    file = damage.cut(path)

    def kind(_):
        try:
            loaded_step(path, **SHAPE)
        except BaseException as error:
            return [each.__name__ for each in type(error).__mro__], getattr(error, "file", None)

    (stock, _), _ = values(on_stock(kind, hang_after=20))[::-1]
    for names, named in run(kind):
        assert {stock[0], "DamagedCheckpointError"} <= set(names) and named == file


def test_a_file_is_missing_only_if_no_rank_finds_it(path, tmp_path):
    seen_by_0 = shutil.copytree(path, tmp_path / "node 0")
    file = damage.shard(path).name
    (path / file).unlink()
    assert reload(path, **SHAPE) == "unreadable"

    def load(rank):
        unshared = verdict(loaded_step, [seen_by_0, path][rank], **SHAPE)
        return "No such file" in unshared, verdict(loaded_step, path, **SHAPE)[0]

    assert run(load) == [(True, file)] * 2


@pytest.mark.parametrize("name", [".metadata", "metadata.json"])
def test_an_index_or_a_marker_that_does_not_parse(path, name):
    os.truncate(path / name, (path / name).stat().st_size // 2)
    assert reload(path, **SHAPE) == "unreadable"
    assert run(lambda _: verdict(loaded_step, path, **SHAPE)) == [(name, None)] * 2


def test_storage_that_fails_in_passing_and_for_good(path):
    def load(rank):
        faults, read = [], os.preadv

        def faulty(descriptor, views, offset):
            is_data = (
                ".distcp" in os.readlink(f"/proc/self/fd/{descriptor}")
                and len(max(views, key=len)) > 9999
            )
            fault = faults.pop() if faults and is_data and rank else None
            if isinstance(fault, int):
                raise OSError(fault, os.strerror(fault))
            count = read(descriptor, views, offset)
            if fault:
                max(views, key=len)[5000] ^= 1
            return count

        os.preadv = faulty
        faults += ["flip", errno.ESTALE, errno.EIO]
        step, fired = loaded_step(path, **SHAPE), not faults
        faults += [errno.EACCES]
        return step, fired or not rank, "Permission denied" in verdict(loaded_step, path, **SHAPE)

    assert run(load) == [(1, True, True)] * 2


def test_salvage_loads_what_is_there_and_says_what_is_not(path):
    file = damage.zero(path, "w1")

    def load(_):
        loaded, wanted = dc.load(state(0, **SHAPE), str(path)), state(1, **SHAPE)
        return [int((loaded[f"w{i}"] != wanted[f"w{i}"].data).sum()) for i in range(3)]

    outcomes = launch(load, settings={"salvage": " True"})
    assert values(outcomes) == values(on_stock(load, hang_after=20)) == [[0, 0, 0], [0, 1024, 0]]
    assert f"{file}: w1: its data is corrupt" in outcomes[1].log
    assert "checked=NOT ALL" in outcomes[0].log
    (path / file).unlink()
    assert run(load, settings={"salvage": 1})[0] == [0, 0, 0]


def test_the_reader_can_be_switched_off(path):
    damage.zero(path, "w1")
    assert reload(path, patched=True, env={"NEMO_CKPT_FIX_DISABLE": "reader"}, **SHAPE) == "mixed"


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="needs torch 2.6")
def test_a_checkpoint_without_crcs_loads_and_the_log_says_so(tmp_path):
    def without(_):
        torch.serialization.set_crc32_options(False)
        save(state(1), tmp_path)

    values(on_stock(without, hang_after=20))
    outcomes = launch(lambda _: loaded_step(tmp_path))
    assert values(outcomes) == [1, 1]
    assert "saved without CRCs" in outcomes[0].log and "checked=NOT ALL" in outcomes[0].log


def test_one_line_for_a_load_and_progress_when_it_is_slow(tmp_path):
    def slow(_):
        in_rank.setattr(deadlines, "_SECONDS_BETWEEN_LINES", 0)
        save(state(1), tmp_path)
        return loaded_step(tmp_path)

    first, second = (each.log for each in launch(slow))
    assert first.count("loaded '") == 1 and "checked=all" in first and "loaded '" not in second
    assert "rank 0 has read" in first and "have written" in first


class Scaled(torch.Tensor):
    """As a quantized tensor does, it scales by the largest of the values that it is given."""

    def copy_(self, values, non_blocking=False):
        return self.as_subclass(torch.Tensor).copy_(values / values.abs().max())


def test_any_slice_of_a_record_larger_than_a_slab_into_any_target(tmp_path):
    """With slabs of 4 KiB. No record passes through torch.load, which would hold all of it."""
    shape = (2, 4, 1200)
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    values(
        on_stock(
            lambda _: save({"t": ShardedTensor.from_rank_offsets("t", whole)}, tmp_path), world=1
        )
    )
    targets = [
        torch.zeros,
        lambda size: torch.zeros(size, dtype=torch.bfloat16),
        lambda size: torch.zeros(size).as_subclass(Scaled),
        lambda size: torch.zeros(size[::-1]).permute(2, 1, 0),
    ][: 4 if mcore.MINOR > 7 else 3]  # 0.7 refuses a strided one.

    def load(rank):
        reader.SLAB, found, largest, torch_load = 4096, [], [0], torch.load

        def noting(*args, **kwargs):
            value = torch_load(*args, **kwargs)
            largest[0] = max(largest[0], getattr(value, "nbytes", 0))
            return value

        torch.load = noting
        for axis in range(3):
            size = tuple(n // 2 if each == axis else n for each, n in enumerate(shape))
            for make in targets:
                into = ShardedTensor.from_rank_offsets("t", make(size), (axis, rank, 2))
                found.append(dc.load({"t": into}, str(tmp_path))["t"].tolist())
        return found, largest[0]

    for (ours, held), (stock, stock_held) in zip(
        run(load), values(on_stock(load, hang_after=20)), strict=True
    ):
        assert ours == stock and (held, stock_held) == (0, whole.nbytes)
    file = damage.zero(tmp_path, "t")
    assert run(lambda rank: verdict(load, rank)) == [(file, "t")] * 2


@pytest.mark.parametrize("slab", [4096, 1 << 20])
def test_the_planner_sees_resolve_and_commit_in_pairs(tmp_path, slab):
    """It may keep one quantized tensor's scratch buffer from the one to the other."""
    whole = torch.rand(4, 1000)

    def load(_):
        reader.SLAB, planner, calls = slab, dc.strategies.torch.MCoreLoadPlanner, []
        resolve = planner.resolve_tensor
        planner.resolve_tensor = lambda self, item: calls.append(id(item)) or resolve(self, item)
        planner.commit_tensor = lambda _, item, __: calls.append(id(item))
        halves = [
            ShardedTensor.from_rank_offsets("t", torch.zeros(2, 1000), (0, i, 2)) for i in (0, 1)
        ]
        loaded = dc.load({"t": halves}, str(tmp_path))["t"]
        return torch.equal(torch.cat(loaded), whole), len(calls), calls[::2] == calls[1::2]

    run(lambda _: save({"t": ShardedTensor.from_rank_offsets("t", whole)}, tmp_path), world=1)
    assert run(load, world=1) == values(on_stock(load, world=1)) == [(True, 4, True)]


def test_riddles_keep_their_type_and_gain_a_remedy(tmp_path):
    plain, refused = mcore.folders(tmp_path, "plain", "refused")

    def wanting(key):
        return {"a": ShardedTensor.from_rank_offsets(key, torch.zeros(4))}

    def write(_):
        save(wanting("optimizer.state.exp_avg"), plain)
        save(wanting("w") | {"odd": time.struct_time((0,) * 9)}, refused)

    def kinds(_):
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
        extra = {"e": dc.mapping.ShardedObject("layer._extra_state", None, (1,), (0,))}
        found = []
        for wanted, path in [
            (extra, plain),
            (wanting("optimizer.distributed.0"), plain),
            (wanting("w"), refused),
        ]:
            try:
                dc.load(wanted, str(path))
                found.append(None)
            except BaseException as error:
                found.append(({each.__name__ for each in type(error).__mro__}, str(error)))
        return found

    run(write, world=1)
    (stock,), (ours,) = values(on_stock(kinds, world=1)), run(kinds, world=1)
    assert stock[0] and stock[1]
    for theirs, own, remedy in zip(
        stock, ours, ["log_all", "--no-load-optim", "add_safe_globals"], strict=True
    ):
        assert (theirs is None) == (own is None)
        if theirs:
            assert theirs[0] <= own[0] and "DamagedCheckpointError" not in own[0]
            assert remedy in own[1].splitlines()[-1]


@pytest.mark.skipif(not 9 <= mcore.MINOR <= 15, reason="only these releases read mcore_data")
def test_an_index_without_mcore_data(tmp_path):
    def flat():
        whole = slice(0, 6)
        return {
            "f": ShardedTensor.from_rank_offsets_flat(
                "f", torch.ones(6), (2, 3), flattened_range=whole
            )
        }

    def load(_):
        save(flat(), tmp_path)
        index = pickle.loads((tmp_path / ".metadata").read_bytes())
        fields = {name: getattr(index, name) for name in ("state_dict_metadata", "storage_data")}
        (tmp_path / ".metadata").write_bytes(
            pickle.dumps(torch.distributed.checkpoint.Metadata(**fields))
        )
        error = caught(dc.load, flat(), str(tmp_path))
        return isinstance(error, AttributeError), "--no-load-optim" in str(error)

    assert values(on_stock(load, world=1)) == [(True, False)]
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    assert run(load, world=1) == [(True, True)]


def test_chunks_that_do_not_tile_in_an_unsealed_index_are_no_proof(path):
    index = pickle.loads((path / ".metadata").read_bytes())
    index.state_dict_metadata["w1"].chunks.pop()
    (path / ".metadata").write_bytes(pickle.dumps(index))
    outcomes = launch(lambda _: loaded_step(path, **SHAPE))
    assert values(outcomes) == run(lambda _: loaded_step(path, **SHAPE), patched=False)
    assert "the chunks of 'w1' overlap or leave a gap" in outcomes[0].log
    assert verify(path).verdict == "unknown"
