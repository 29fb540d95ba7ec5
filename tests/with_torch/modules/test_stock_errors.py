"""Errors that are ours and stock's at once."""

import copy
import errno
import json
import pickle
import subprocess
import threading

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

from nemo_ckpt_fix import CheckpointError
from nemo_ckpt_fix.errors import combine, pack, unpack


class Awkward(Exception):
    """pickle cannot rebuild it, and one attribute cannot leave the process."""

    def __init__(self, key, *, hint):
        super().__init__(f"no {key}")
        self.hint, self.lock = hint, threading.Lock()


CASES = [
    (KeyError("w0"), ["args"]),
    (OSError(errno.ENOENT, "No such file", "/a/b"), ["errno", "strerror", "filename", "args"]),
    (ModuleNotFoundError("no te", name="te"), ["name"]),
    (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"), ["encoding", "object", "reason"]),
    (json.JSONDecodeError("bad", "{", 1), ["pos", "doc"]),
    (subprocess.CalledProcessError(3, "cp"), ["returncode", "cmd"]),
    (MemoryError(), ["args"]),
    (torch.cuda.OutOfMemoryError("no room"), ["args"]),
    (CheckpointException("read", {}), ["failures"]),
    (Awkward("w0", hint="rename it"), ["hint", "args"]),
]


@pytest.mark.parametrize(("stock", "names"), CASES, ids=lambda each: type(each).__name__)
def test_it_has_stocks_type_and_attributes_wherever_it_goes(stock, names):
    made = combine("loading failed", (3,), [stock, ArithmeticError])
    relayed = combine("loading failed", (3,), [unpack(pack(stock)), ArithmeticError])
    again = combine("loading failed", (3,), [made])
    for error in (made, relayed, again, copy.copy(made), pickle.loads(pickle.dumps(made))):
        for kind in (CheckpointError, type(stock), ArithmeticError):
            with pytest.raises(kind, match=r"^loading failed$"):
                raise error
        assert error.ranks == (3,)
        assert [getattr(error, name) for name in names] == [getattr(stock, name) for name in names]
    assert str(type(made)("as a data loader raises it again")).startswith("as a data")


def test_a_class_that_cannot_travel_or_be_combined_gives_way_to_its_base():
    class Local(ValueError):
        pass

    error = combine("failed", (), [Local(), FileNotFoundError(), ImportError()])
    assert isinstance(error, Local) and isinstance(error, FileNotFoundError)
    assert isinstance(pickle.loads(pickle.dumps(error)), ValueError)


def test_a_model_that_an_error_holds_stays_behind(monkeypatch):
    pickled = []
    monkeypatch.setattr(torch.Tensor, "__reduce_ex__", lambda *_: pickled.append(1))
    error = AttributeError("no bias", name="bias", obj=torch.nn.Linear(1000, 1000, bias=False))
    error.notes = [str(number) for number in range(100_000)]
    relayed = unpack(pack(error))
    assert (relayed.name, relayed.obj, hasattr(relayed, "notes")) == ("bias", None, False)
    assert not pickled
