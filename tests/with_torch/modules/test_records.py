"""Whatever tensor goes in, torch.load and any zip reader accept the record that comes out."""

import io
import tempfile
import zipfile
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_ckpt_fix.format import records
from nemo_ckpt_fix.transfer import segments
from rig.writing import job_of, records_of

DTYPES = [
    torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32,
    torch.int16, torch.int8, torch.uint8, torch.bool, torch.complex64, torch.complex128,
    torch.float8_e4m3fn, torch.float8_e5m2,
]  # fmt: skip
VIEWS = [
    lambda t: t,
    lambda t: t.permute(*reversed(range(t.dim()))) if t.dim() else t,
    lambda t: t[1:] if t.dim() else t,
    lambda t: t[..., ::2] if t.dim() else t,
    lambda t: t[..., :1] if t.dim() else t,
    lambda t: t.expand(3, *t.shape),
    lambda t: t.unsqueeze(-1),
    lambda t: t.conj(),
    lambda t: t.conj().imag if t.is_complex() else t,
]


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(DTYPES))
    shape = torch.Size(draw(st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 17]), max_size=3)))
    seed = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    count = (shape.numel() + 1) * dtype.itemsize
    raw = torch.randint(2 if dtype is torch.bool else 256, (count,), generator=seed).byte()
    tensor = raw.view(dtype)[1:].view(shape)
    for view in draw(st.lists(st.sampled_from(VIEWS), max_size=2)):
        tensor = view(tensor)
    return tensor


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).tolist() if len(flat) else []


def assert_is_a_record_of(record, tensor):
    assert zipfile.ZipFile(io.BytesIO(record)).testzip() is None
    assert bits(torch.load(io.BytesIO(record), weights_only=False)) == bits(tensor)


@given(
    st.lists(tensors(), min_size=1, max_size=8),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from([61, 4096]),
)
def test_any_tensors_in_any_files_cut_anywhere(items, files, snapshot, slab):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(segments, "SLAB", slab):
        job = job_of(Path(folder), items, files)
        if snapshot:
            job.snapshot()
        for record, tensor in zip(records_of(job, Path(folder)), items, strict=True):
            assert_is_a_record_of(record, tensor)


@given(st.binary(), st.binary())
def test_crcs_of_pieces_join(first, second):
    joined = records.join_crcs(zlib.crc32(first), zlib.crc32(second), len(second))
    assert joined == zlib.crc32(first + second)


def test_a_view_is_saved_without_the_rest_of_its_storage(tmp_path):
    whole = torch.rand(1000, 1000)
    views = [whole[3], whole[:, 3]]
    for record, view in zip(records_of(job_of(tmp_path, views), tmp_path), views, strict=True):
        assert len(record) < 6000
        assert torch.equal(torch.load(io.BytesIO(record), weights_only=True), view)


@pytest.fixture
def zip64_for_all(monkeypatch):
    monkeypatch.setattr(records, "_ZIP64_FROM", 0)
    records.framing.cache_clear()
    yield
    records.framing.cache_clear()


def test_the_fields_for_more_than_4_gib(tmp_path, zip64_for_all):
    tensor = torch.rand(300, 7)
    (record,) = records_of(job_of(tmp_path, [tensor]), tmp_path)
    assert b"PK\x06\x06" in record
    assert_is_a_record_of(record, tensor)
