"""An upstream of the future. What we have not met must change nothing."""

import copyreg
import pickle

import pytest
from torch.distributed.checkpoint import filesystem, metadata

from nemo_ckpt_fix import DamagedCheckpointError
from nemo_ckpt_fix.storage.verify import verify
from rig import caught, run, values
from rig.mcore import MODES, dc, folders, loaded_step, on_stock, save, state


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


@pytest.mark.parametrize(
    "future", [another_property, enums_by_name, classes_one_letter_from_todays]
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
