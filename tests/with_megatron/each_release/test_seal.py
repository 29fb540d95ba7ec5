"""Every save is sealed, and a load and `verify` hold a checkpoint to its seal."""

import collections
import inspect
import io
import os
import pickle
import pickletools
import random
import shutil

import pytest
import torch

from nemo_ckpt_fix import CheckpointError, DamagedCheckpointError
from nemo_ckpt_fix.storage.verify import verify
from nemo_ckpt_fix.transfer import reader
from rig import caught, damage, launch, mcore, run, values
from rig.mcore import MODES, ShardedTensor, dc, folders, loaded_step, on_stock, reload, save, state

SHAPE = {"size": 2000}
COMMON_IN_INDEX = mcore.MINOR >= 19
has_common_pt = pytest.mark.skipif(COMMON_IN_INDEX, reason="this release writes no common.pt")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Steps 1 and 2, of one structure."""
    paths = folders(tmp_path_factory.mktemp("saves"), "1", "2")
    run(lambda _: [save(state(int(path.name), **SHAPE), path) for path in paths])
    return paths


@pytest.fixture
def path(saves, tmp_path):
    return shutil.copytree(saves[1], tmp_path / "step 2")


def damaged_file(path, **shape):
    """The file that both a load, on every rank, and `verify` call damaged."""

    def load(_):
        error = caught(loaded_step, path, **shape or SHAPE)
        assert isinstance(error, DamagedCheckpointError), error
        return error.file

    (file,) = set(run(load))
    assert (verify(path).verdict, verify(path).damage.file) == ("damaged", file)
    return file


def is_whole(path, *, sealed):
    report = verify(path)
    return (report.verdict, report.seal is not None) == ("whole", sealed)


@pytest.mark.parametrize("disable", ["", "filesystem_async"])
@pytest.mark.parametrize("mode", ["sync", "temporal"])
def test_a_save_is_sealed_whoever_writes_and_stock_reads_it(tmp_path, mode, disable):
    def twice(_):
        mcore.fork_the_manager()
        for step in (1, 2):
            save(state(step, tensors=100), tmp_path, mode)

    run(twice, settings={"disable": disable})
    report = verify(tmp_path)
    assert is_whole(tmp_path, sealed=True) and report.seal.ranks == 2
    with open(tmp_path / ".metadata", "rb") as stream:
        records = len(pickle.load(stream).storage_data)
        assert report.records == records and len(stream.read()) < 600 + 8 * records
    assert sorted(report.seal.data_files) == sorted(each.name for each in tmp_path.glob("*.distcp"))
    assert reload(tmp_path, tensors=100) == 2


@pytest.mark.skipif(
    "verify_integrity" not in inspect.signature(dc.save).parameters, reason="a later feature"
)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shared", [True, False])
def test_beside_megatrons_own_manifest(tmp_path, mode, shared):
    parts = folders(tmp_path, "0", "0" if shared else "1")
    for step in (7, 1):  # The second has to rename its files, in the manifest too.
        run(lambda rank, n=step: save(state(n), parts[rank], mode, verify_integrity=True))
    if not shared:
        shutil.copytree(parts[1], parts[0], dirs_exist_ok=True)

    def load(_):
        return dc.load(state(0), str(parts[0]), verify_integrity=True)["step"]

    assert is_whole(parts[0], sealed=True)
    assert run(load) == run(load, patched=False) == [1, 1]


@pytest.mark.parametrize("slab", [4096, reader.SLAB])
def test_one_ranks_file_is_from_the_previous_save(saves, path, slab, monkeypatch):
    monkeypatch.setattr(reader, "SLAB", slab)
    shutil.copy(saves[0] / "__1_0.distcp", path)
    assert reload(path, **SHAPE) == "mixed"
    assert damaged_file(path) == "__1_0.distcp"
    problem = verify(path, quick=True).damage
    assert problem.tensor and "may be another save's" in problem.message


def test_records_that_have_traded_places(tmp_path):
    def sharded(*fills):
        return {
            key: ShardedTensor.from_rank_offsets(key, torch.full((99,), float(fill)))
            for key, fill in zip("ab", fills, strict=True)
        }

    def load(_):
        return dc.load(sharded(0, 0), str(tmp_path))["a"].unique().tolist()

    run(lambda _: save(sharded(1, 2), tmp_path), world=1)
    places = {name.fqn: place for name, place in damage.places_in_index(tmp_path).items()}
    a, b = (slice(places[key].offset, places[key].offset + places[key].length) for key in "ab")
    data = bytearray((file := tmp_path / places["a"].relative_path).read_bytes())
    data[a], data[b] = data[b], data[a]
    file.write_bytes(data)
    assert run(load, world=1, patched=False) == [[2]]
    (error,) = run(lambda rank: caught(load, rank), world=1)
    assert isinstance(error, DamagedCheckpointError) and error.tensor in "ab"
    assert {problem.tensor for problem in verify(tmp_path).problems} == {"a", "b"}


def test_a_bit_of_the_index_that_only_torch_minds(path):
    data = bytearray((path / ".metadata").read_bytes())
    # An enum's value. Only some releases put their plans, and so a WriteItemType, into the index.
    enum = b"WriteItemType" if b"WriteItemType" in data else b"_MEM_FORMAT_ENCODING"
    numbers = (at for code, _, at in pickletools.genops(bytes(data)) if code.name == "BININT1")
    after = data.index(enum)
    # Python 3.11.2 gives an enum's member by name.
    by_name = [at for name in (b"SHARD", b"BYTE_IO", b"TORCH_") if (at := data.find(name)) > 0]
    data[(min(by_name) if by_name else next(at for at in numbers if at > after)) + 1] ^= 64
    (path / ".metadata").write_bytes(data)
    assert not verify(path).ok and damaged_file(path) == ".metadata"
    assert reload(path, **SHAPE) == "unreadable"


@has_common_pt
def test_common_pt_is_another_saves_or_has_been_edited(saves, path):
    shutil.copy(saves[0] / "common.pt", path)
    assert reload(path, **SHAPE) == "mixed"
    assert damaged_file(path) == "common.pt"
    torch.save(torch.load(saves[1] / "common.pt") | {"note": "edited"}, path / "common.pt")
    assert run(lambda _: dc.load(state(0, **SHAPE), str(path))["note"]) == ["edited"] * 2
    assert is_whole(path, sealed=True) and reload(path, patched=True, **SHAPE) == 2


@pytest.mark.skipif(not COMMON_IN_INDEX, reason="this release writes a common.pt of its own")
@pytest.mark.parametrize("sealed", [True, False])
def test_an_older_saves_common_pt_lies_in_the_directory(path, sealed):
    torch.save({"step": 1}, path / "common.pt")
    if not sealed:
        damage.unseal(path)
    assert reload(path, **SHAPE) == "mixed"
    for error in run(lambda _: caught(loaded_step, path, **SHAPE)):
        assert isinstance(error, CheckpointError) and "common.pt: is not this save's" in str(error)
    assert [problem.file for problem in verify(path).problems] == ["common.pt"]
    (path / "common.pt").unlink()
    assert reload(path, patched=True, **SHAPE) == 2


def test_an_index_that_a_person_has_rewritten(path):
    """Here, so that two names share their records."""
    index = pickle.loads((path / ".metadata").read_bytes())
    index.state_dict_metadata["tied"] = index.state_dict_metadata["w0"]
    for name, place in list(index.storage_data.items()):
        if name.fqn == "w0":
            index.storage_data[type(name)("tied", name.offset)] = place
    (path / ".metadata").write_bytes(pickle.dumps(index))

    def load(_):
        wanted, right = state(0, **SHAPE), state(2, **SHAPE)["w0"].data
        wanted["tied"] = state(0, **SHAPE)["w0"]
        wanted["tied"].key = "tied"
        loaded = dc.load(wanted, str(path))
        return loaded["tied"].equal(right) and loaded["w0"].equal(right)

    assert run(load, patched=False) == run(load) == [True, True]
    assert is_whole(path, sealed=False)


@pytest.mark.skipif(mcore.MINOR < 12, reason="this release refuses to overwrite")
def test_stock_has_overwritten_it(path):
    values(on_stock(lambda _: save(state(3), path), hang_after=20))
    assert is_whole(path, sealed=False) and reload(path, patched=True) == 3


def test_a_seal_of_a_later_version_is_unknown(path):
    from nemo_ckpt_fix.format import seal

    damage.unseal(path)
    with open(path / ".metadata", "ab") as stream:
        stream.write(seal.enclose(b"who knows", stream.tell(), version=2))
    outcomes = launch(lambda _: loaded_step(path, **SHAPE))
    assert values(outcomes) == [2, 2] and "its seal has version 2" in outcomes[0].log
    assert (verify(path).verdict, verify(path).ok) == ("unknown", True)
    file = damage.zero(path, "w1")
    assert damaged_file(path) == file


def test_lineage_tells_ancestors_from_what_was_abandoned(tmp_path):
    def job(*actions):
        def on_rank(_):
            for verb, name in map(str.split, actions):
                (path,) = folders(tmp_path, f"step_{name}" if name.isdigit() else name)
                save(state(1), path) if verb == "save" else loaded_step(path)

        run(on_rank, world=1)

    job("save teacher")
    job("save 10", "save 23")
    job("load 10", "load teacher", "save 20", "load 10", "save 25", "load 20", "save 22", "save 30")
    lineages = {
        path.name.removeprefix("step_"): verify(path).seal.lineage for path in tmp_path.iterdir()
    }
    ancestors = {name for name, each in lineages.items() if lineages["30"].descends_from(each)}
    assert ancestors == {"10", "20", "22"}
    assert lineages["23"].descends_from(lineages["10"]) and lineages["25"].descends_from(
        lineages["20"]
    )
    assert reload(tmp_path / "step_30", world=1) == 1


def load_all(path):
    """All that two ranks saved, on one; or why not."""
    wanted = {
        f"w{i}": ShardedTensor.from_rank_offsets(f"w{i}", torch.zeros(2 * (2000 + i), 4))
        for i in range(3)
    }
    wanted |= {f"rng{i}": dc.mapping.ShardedObject("rng", None, (2,), (i,)) for i in range(2)}
    try:
        loaded = dc.load(wanted, str(path))
    except BaseException as error:
        return "damage" if isinstance(error, DamagedCheckpointError) else "error"
    return {key: each.numpy().tobytes() if key[0] == "w" else each for key, each in loaded.items()}


def mutations(file, other, count, dice):
    """A file's bytes with one bit flipped, all over it and in its ending; then another save's."""
    data = file.read_bytes()
    with io.BytesIO(data) as stream:
        if file.name == ".metadata":
            pickle.load(stream)
        ending = stream.tell() or max(len(data) - 80, 0)
    endings = [dice.randrange(min(ending, len(data) - 1), len(data)) for _ in range(count // 2)]
    for at in [*damage.places(data, count, dice), *endings]:
        yield at, data[:at] + bytes([data[at] ^ 1 << dice.randrange(8)]) + data[at + 1 :]
    yield "swapped", other.read_bytes()


@pytest.mark.parametrize("sealed", [True, False])
def test_no_flipped_bit_or_swapped_file_gives_other_values(saves, tmp_path, sealed):
    """FLIPS=N flips N bits all over each file."""
    count = int(os.environ.get("FLIPS", 20))

    def campaign(name, pattern, count):
        path, dice = shutil.copytree(saves[1], tmp_path / name), random.Random(0)
        if not sealed:
            damage.unseal(path)
        right, found = load_all(path), collections.defaultdict(list)
        for file in sorted(path.glob(pattern)):
            before = file.read_bytes()
            for where, data in mutations(file, saves[0] / file.name, count, dice):
                if where == "swapped" and not sealed:
                    continue
                file.write_bytes(data)
                got = load_all(path)
                kind = got if isinstance(got, str) else "right" if got == right else "wrong"
                found[kind].append((file.name, where))
                if kind != "right" and name == "patched" and verify(path).ok:
                    found["passed by verify"].append((file.name, where))
            file.write_bytes(before)
        return found

    (stock,) = values(on_stock(lambda _: campaign("stock", "*.distcp", 5), world=1))
    # Without a seal, only the records have checksums.
    pattern = "*" if sealed else "*.distcp"
    (found,) = run(lambda _: campaign("patched", pattern, count), world=1, deadline=120 + count)
    print({kind: len(places) for kind, places in found.items()})
    assert stock["wrong"] and found["damage"] and found["wrong"] == []
    if sealed:
        assert found["passed by verify"] == []
        assert {name for name, _ in found["error"]} <= {"metadata.json"}
