"""multi-storage-client's own writer and reader, on profiles that need no server."""

import json
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

from rig import replicas, run, verify

client = pytest.importorskip("multistorageclient.contrib.torch.filesystem")
PATH = "msc://store/ckpt"


def tensors(step):
    return {f"w{number}": torch.full((1 << 18,), float(step)) for number in range(8)}


def save_and_load(step, **options):
    dcp.save(tensors(step), storage_writer=client.MultiStorageFileSystemWriter(PATH, **options))
    dcp.load(back := tensors(0), storage_reader=client.MultiStorageFileSystemReader(PATH))
    return torch.cat(list(back.values())).unique().item()


def test_a_profile_with_replicas_is_left_to_stock(tmp_path):
    def twice(_):
        fetched = replicas.count_downloads()
        first = save_and_load(1)
        replicas.wait_for_copies()
        return first, fetched.value >> 20

    def again(_):
        return [(save_and_load(step), replicas.wait_for_copies())[0] for step in (2, 3)]

    found = []
    for side in ("stock", "patched"):
        options = {
            "world": 1,
            "patched": side == "patched",
            "env": replicas.profile(tmp_path / side),
        }
        found.append((run(twice, **options), run(again, **options)))
    assert found[0] == found[1] and found[1][1] == [[2, 3]]


def test_a_plain_profile_is_taken_over_unless_the_writer_has_options(tmp_path):
    provider = {"type": "file", "options": {"base_path": str(tmp_path)}}
    (tmp_path / "msc.json").write_text(
        json.dumps({"profiles": {"store": {"storage_provider": provider}}})
    )
    env = {"MSC_CONFIG": str(tmp_path / "msc.json")}
    assert run(lambda _: [save_and_load(1), save_and_load(2)], env=env) == [[1, 2]] * 2
    assert (verify(tmp_path / "ckpt").ranks, len(os.listdir(tmp_path / "ckpt"))) == (2, 3)

    def with_options(_):
        try:
            return save_and_load(3, writer_options=client.StreamingWriterOptions(8 << 20, 1))
        except dcp.CheckpointException as error:  # This kind of profile cannot stream.
            return "Streaming writes are not supported" in str(error)

    assert run(with_options, env=env) == run(with_options, env=env, patched=False) == [True, True]
