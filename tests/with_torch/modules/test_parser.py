"""Whatever bytes the parser is given, it says Damage or gives what torch.load gives."""

import io
import os
import pickle
import random
import zlib
from collections import Counter

import pytest
import torch

from nemo_ckpt_fix.errors import Damage, Unknown
from nemo_ckpt_fix.format import parser, pickles, records
from rig import damage, run

TENSOR = torch.arange(60.0).view(3, 20)
DATA = TENSOR.numpy().tobytes()


def saved(value, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    return stream.getvalue()


def ours():
    framing = records.framing("float32", (3, 20))
    return framing.head + DATA + framing.close(zlib.crc32(DATA))


@pytest.mark.parametrize(
    "value",
    [TENSOR.T, TENSOR[1], TENSOR[:1], (TENSOR * 1j).conj(),
     [TENSOR], "text", TENSOR.to_sparse()],
)  # fmt: skip
def test_what_is_not_one_contiguous_tensor_is_checked_but_not_understood(value):
    with parser.ZipRecord.of(saved(value)) as record:
        assert record.layout() is None and record.check()


def test_fp8_is_understood():
    with parser.ZipRecord.of(saved(TENSOR.to(torch.float8_e5m2))) as record:
        assert record.layout()[1:4] == ("float8_e5m2", (3, 20), 60)


def test_the_format_from_before_zip_is_neither():
    with parser.ZipRecord.of(saved(TENSOR, _use_new_zipfile_serialization=False)) as record:
        assert record.layout() is None and not record.check()


@pytest.mark.parametrize("protocol", range(2, 6))
def test_every_whole_pickle_passes_the_scan(protocol):
    value = [[str(n), n << n % 99, n / 3] for n in range(9000)], "x" * 70_000, b"y" * 300, Counter
    data = pickle.dumps(value, protocol)
    assert pickles.find_end(io.BytesIO(data + b"more")) == len(data)


def test_a_header_that_moves_the_data_past_the_end():
    data = bytearray(ours())
    data[data.index(b"archive/data/0") - 1] ^= 16
    with pytest.raises(Damage), parser.ZipRecord.of(bytes(data)) as record:
        record.layout()


def test_fuzzed_under_a_cap_on_memory_and_time():
    """FUZZ=N tries N records."""
    count = int(os.environ.get("FUZZ", 3000))

    def fuzz(_):
        dice, layouts, found = random.Random(0), parser.Layouts(), Counter()
        seeds = [ours(), saved(TENSOR)]
        # With no CRCs, what is garbled gets as far as the unpickler.
        if hasattr(torch.serialization, "set_crc32_options"):
            torch.serialization.set_crc32_options(False)
            seeds.append(saved(TENSOR))
        with damage.capped(mib=200, seconds=10 + count / 200):
            for _ in range(count):
                data = damage.mutated(dice.choice(seeds), dice)
                try:
                    layout = layouts.of(memoryview(data))
                except (Damage, Unknown):
                    found["damage"] += 1
                    continue
                values = layout and data[len(layout.head) :][: layout.size]
                if layout and layout.crc == zlib.crc32(values):
                    assert (layout.dtype, layout.shape, values) == ("float32", (3, 20), DATA)
                    found["right"] += 1
        return found

    (found,) = run(fuzz, world=1, deadline=120 + count / 100)
    assert found["damage"] > count / 3 and found["right"]
