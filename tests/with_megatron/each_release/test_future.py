"""An upstream of the future. What we have not met must change nothing."""

import copyreg
import inspect
import json
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import filesystem, metadata

import nemo_ckpt_fix
from nemo_ckpt_fix import DamagedCheckpointError
from rig import caught, damage, mcore, run, values, verify
from rig import future as later
from rig.mcore import MODES, dc, folders, loaded_step, on_stock, reload, save, state


def another_property():
    """As torch 2.15 added strides."""
    kind = metadata.TensorProperties
    get, put = kind.__getstate__, kind.__setstate__
    kind.__getstate__ = lambda self: (*get(self), "more")
    kind.__setstate__ = lambda self, state: put(self, state[:-1])


def enums_by_name():
    """As Python 3.11.2 pickles them."""
    copyreg.pickle(metadata._MEM_FORMAT_ENCODING, lambda each: (getattr, (type(each), each.name)))


def classes_one_letter_from_todays():
    kind = metadata.ChunkStorageMetadata
    kind.__name__ = kind.__qualname__ = "ChunkStorageMetadat2"
    metadata.ChunkStorageMetadat2 = kind


def another_version_and_section():
    """The index says more of itself, with a class that is new."""
    filesystem.CURRENT_DCP_VERSION = "2.0.0"
    metadata.Section = type("Section", (set,), {"__module__": metadata.__name__})
    metadata.ChunkStorageMetadata.__getstate__ = lambda self: {
        **vars(self),
        "section": metadata.Section({1}),
    }


@pytest.mark.parametrize(
    "future",
    [another_property, enums_by_name, classes_one_letter_from_todays, another_version_and_section],
)
def test_more_fields_and_classes_in_the_index(tmp_path, future, monkeypatch):
    monkeypatch.setattr(filesystem, "pickle", pickle)  # In place of today's list of classes.
    stock, *ours = folders(tmp_path, "stock", *MODES)

    def patched(_):
        future()
        for path in ours:
            save(state(2), path, path.name)
        missing_key = caught(dc.load, state(0, tensors=4), str(stock))
        assert not isinstance(missing_key, DamagedCheckpointError)
        return [loaded_step(path) for path in (stock, *ours)]

    values(on_stock(lambda _: (future(), save(state(1), stock)), hang_after=20))
    assert run(patched) == [[1, 2, 2]] * 2
    index = pickle.loads((ours[0] / ".metadata").read_bytes()) if future is enums_by_name else None
    if meta := getattr(index, "storage_meta", None):
        assert meta.checkpoint_id == str(ours[0])
    assert all(verify(path).ok for path in (stock, *ours))
    assert run(lambda _: (future(), loaded_step(ours[1]))[1], patched=False) == [2, 2]


def test_more_fields_and_another_version_in_the_marker(tmp_path):
    def future():
        dump = json.dump
        more = {"sharded_backend_version": 2} | ({"layout": "new"} if mcore.MINOR >= 20 else {})
        json.dump = lambda fields, stream: dump(fields | more, stream)
        if hasattr(dc.strategies, "base"):  # To 0.19 a strategy is looked up by version.
            registry = getattr(dc.strategies.base, "default_strategies", {})
            loaded_step(today)
            for known in registry.values():
                known |= {(name, 2): each for (name, _), each in known.items()}

    today, stock, ours = folders(tmp_path, "today", "stock", "ours")
    mcore.write_checkpoint(today, 1)
    values(on_stock(lambda _: (future(), save(state(1), stock)), hang_after=20))
    found = run(lambda _: (future(), save(state(2), ours), loaded_step(stock), loaded_step(ours)))
    assert [each[2:] for each in found] == [(1, 2)] * 2
    assert [verify(path).verdict for path in (stock, ours)] == ["unknown", "whole"]
    assert verify(stock).ok


def test_new_keywords_on_the_functions_that_we_wrap(tmp_path):
    def play(parent):
        later.add_keywords()
        for mode, path in zip(modes, folders(parent, *modes), strict=True):
            save(state(2, size=2000), path, mode, future=True)
        assert dc.load(state(0, size=2000), str(path), future=True)["step"] == 2
        return later.received

    def load_damaged(_):
        later.add_keywords()
        return isinstance(caught(loaded_step, patched / "sync", size=2000), DamagedCheckpointError)

    modes, (stock, patched) = ("sync", "temporal"), folders(tmp_path, "stock", "patched")
    (theirs,) = values(on_stock(lambda _: play(stock), world=1))
    (ours,) = run(lambda _: play(patched), world=1, settings={"strict": 1})
    assert {"save", "save_config", "read_data", "prepare_write_data"} <= theirs
    # To 0.14 stock's sync save passes through a queue, and ours does not.
    assert (
        theirs - later.REPLACED - {"maybe_finalize_async_calls", "schedule_async_request"} <= ours
    )
    assert [reload(patched / mode, world=1, size=2000) for mode in modes] == [2, 2]
    damage.zero(patched / "sync", "w1")
    assert run(load_damaged, world=1) == [True]


def test_a_new_keyword_on_a_collective(tmp_path):
    """As torch 2.16 added `config`."""

    def sums(rank):
        all_reduce, found = dist.all_reduce, []
        if "config" not in inspect.signature(all_reduce).parameters:
            dist.all_reduce = lambda *args, config=None, **kwargs: all_reduce(*args, **kwargs)
        known = dist.all_reduce
        dist.all_reduce = lambda *args, later=None, **kw: (found.append(later), known(*args, **kw))[
            1
        ]

        def build(*_):
            for options in ({"config": None}, {"later": "asked"}):
                dist.all_reduce(flag := torch.tensor([rank + 1]), **options)
                found.append(flag.item())
            return tensor

        sharded = state(2)
        tensor = sharded["w0"]
        sharded["w0"] = dc.mapping.ShardedTensorFactory("w0", tensor.data, build, lambda x: x)
        save(sharded, *folders(tmp_path, str(nemo_ckpt_fix.status()["reader"].state)))
        return [each for each in found if each]

    assert values(on_stock(sums, hang_after=20)) == run(sums) == [[3, "asked", 3]] * 2
    assert reload(tmp_path / "applied") == 2
