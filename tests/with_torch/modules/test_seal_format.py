"""Whatever bytes the seal's parser is given, it ends quickly, in one of the three verdicts."""

import io
import os
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_ckpt_fix.errors import Damage, Unknown
from nemo_ckpt_fix.format import seal
from nemo_ckpt_fix.format.seal import Checksum, Lineage, Seal, SealedFile
from rig import damage, run

PICKLE = b"\x80\x04N."
FILES = [SealedFile.of("__0_0.distcp", [7, 9], [1, 2]), SealedFile.of("b", [1 << 32], [3])]
EXAMPLE = Seal(
    "ab" * 16, 1.5, 2, Lineage("new", 3, {"old": 9}), {".metadata": Checksum.of(PICKLE)},
    seal.by_name(FILES),
)  # fmt: skip
#: EXAMPLE, as version 1 stores it. Every later release has to read this.
VERSION_1 = bytes.fromhex(
    "4e43462d5345414c512bf61401000000f000000000000000a50000007b226964223a226162616261626162616261"
    "626162616261626162616261626162616261626162222c2274696d65223a312e352c2272616e6b73223a322c226c"
    "696e65616765223a7b226272616e6368223a226e6577222c226e756d626572223a332c22616e636573746f727322"
    "3a7b226f6c64223a397d7d2c22736d616c6c5f66696c6573223a7b222e6d65746164617461223a5b342c32303333"
    "3735373838375d7d7d0c00100000000000000002000000045f5f305f302e64697374637007000000090000000100"
    "0000020000000100000000000100000001000000086200000000010000000300000004000000000000004e43462d"
    "5345414c"
)


def read(ending):
    return seal.read(io.BytesIO(PICKLE + ending))


def test_version_1():
    found = read(VERSION_1)
    assert found == EXAMPLE
    assert [found.crc_of("__0_0.distcp", *place) for place in [(7, 9), (7, 8)]] == [2, None]
    assert found.crc_of("b", 0, 1 << 32) == 3


@given(st.dictionaries(st.text(st.characters(codec="utf-8")), st.lists(st.integers(0, 1 << 40))))
def test_any_files_come_back_as_they_went(lengths):
    files = [SealedFile.of(name, each, [n % 99 for n in each]) for name, each in lengths.items()]
    whole = Seal("id", 0.0, 1, EXAMPLE.lineage, {}, seal.by_name(files))
    found = read(whole.encode(len(PICKLE)))
    assert found == whole
    assert {name: [s.length for s in f.spans()] for name, f in found.data_files.items()} == lengths


def test_no_flipped_bit_passes_for_another_seal_or_a_later_version():
    for bit in range(8 * len(VERSION_1)):
        data = bytearray(VERSION_1)
        data[bit // 8] ^= 1 << bit % 8
        try:
            assert read(bytes(data)) is None
        except Damage as error:
            assert "its seal is" in str(error)


def with_body(body):
    return seal.enclose(body, len(PICKLE))


def with_header(header, files=b""):
    return with_body(len(header).to_bytes(4, "little") + header + files)


def test_an_absurd_seal_is_refused_in_bounded_memory(tmp_path):
    header_size = int.from_bytes(VERSION_1[24:28], "little")
    header, empty_file = VERSION_1[28 : 28 + header_size], bytes(14) + b"\x04"

    def refuse(_):
        absurd = [
            with_header(b"[" * 200_000),
            with_header(b"[" + b"[]," * 9_000_000 + b"0]"),
            with_header(header.replace(b'"ranks":2', b'"ranks":1e999')),
            with_header(header, empty_file * 4_000_000),
            with_header(header, bytes(10) + b"\xff\xff\xff\xff\x08"),
        ]
        with open(tmp_path / "sparse", "wb+") as sparse, damage.capped(mib=300, seconds=10):
            for ending in absurd:
                with pytest.raises(Unknown):
                    read(ending)
            sparse.write(seal.MAGIC + bytes(8) + (1 << 39).to_bytes(8, "little"))
            with pytest.raises(Damage, match="cut short"):
                seal.read_at(sparse, 0)
            sparse.truncate(1 << 40)
            with pytest.raises(Unknown, match="past a limit"):
                seal.read_at(sparse, 0)
        return True

    assert run(refuse, world=1) == [True]


def test_fuzzed_under_a_cap_on_memory_and_time():
    """FUZZ=N tries N seals. Half have their CRC made right again, so that they are parsed."""
    count = int(os.environ.get("FUZZ", 20_000))

    def fuzz(_):
        dice, found = random.Random(0), Counter()
        with damage.capped(mib=100, seconds=10 + count / 2000):
            for number in range(count):
                ending = damage.mutated(VERSION_1, dice)
                if number % 2:
                    ending = with_body(damage.mutated(VERSION_1[24:-16], dice))
                try:
                    parsed = read(ending)
                except (Damage, Unknown) as error:
                    found[type(error).__name__] += 1
                    continue
                assert number % 2 or parsed in (None, EXAMPLE)
                if parsed:
                    for name in parsed.data_files:
                        parsed.crc_of(name, 0, 7)
                found["read" if parsed else "unsealed"] += 1
        return found

    (found,) = run(fuzz, world=1, deadline=120 + count / 1000)
    assert found.keys() == {"Damage", "Unknown", "read", "unsealed"}
