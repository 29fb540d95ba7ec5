"""Automodel's own writer and reader of sharded safetensors. It writes a file piece by piece."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from nemo_ckpt_fix import DamagedCheckpointError
from rig import damage, launch, mount, plain, run, values, verify
from rig.plain import KEYS, on_stock, raised_by

storage = pytest.importorskip("nemo_automodel.components.checkpoint._backports.hf_storage")
FILES = [f"shard-0000{rank}-model-00001-of-00001.safetensors" for rank in (1, 2)]


def tensors(step):
    sharded = {key: plain.state(step)[key] for key in KEYS}
    return sharded | {
        "scalar": torch.tensor(step),
        "odd": torch.full((3,), step, dtype=torch.uint8),
    }


def save(path, **options):
    writer = storage._HuggingFaceStorageWriter(str(path), save_sharded=True, **options)
    dcp.save(tensors(1), storage_writer=writer)
    dist.barrier()


def is_right(path, reader=storage._HuggingFaceStorageReader):
    dcp.load(loaded := tensors(0), storage_reader=reader(str(path)))
    local = [
        [getattr(v, "_local_tensor", v) for v in each.values()] for each in (loaded, tensors(1))
    ]
    return all(map(torch.equal, *local))


def test_its_shards_are_sealed_and_its_export_is_stocks(tmp_path):
    def job(folder):
        (folder / "export").mkdir(parents=True)
        options = {"consolidated_output_path": str(folder / "export")}
        options["fqn_to_index_mapping"] = dict.fromkeys([*KEYS, "scalar", "odd"], 1)
        return lambda _: save(folder, **options)

    ours, stocks = tmp_path / "ours", tmp_path / "stocks"
    run(job(ours))
    values(on_stock(job(stocks)))
    assert sorted(os.listdir(ours)) == sorted(os.listdir(stocks)) == ["export", *FILES]
    exports = [
        {f.name: f.read_bytes() for f in (each / "export").iterdir()} for each in (ours, stocks)
    ]
    assert exports[0] == exports[1] and len(exports[0]) == 2
    assert (verify(ours).sealed, verify(ours).verdict) == (True, "whole")
    for reader in (storage._HuggingFaceStorageReader, dcp.HuggingFaceStorageReader):
        assert values(on_stock(lambda _, reader=reader: is_right(ours, reader))) == [True] * 2
    outcomes = launch(lambda _: is_right(ours))
    assert values(outcomes) == [True] * 2 and "checked=all" in outcomes[0].log

    (exported,) = (ours / "export").glob("*.safetensors")
    assert (
        run(lambda _: is_right(exported))
        == values(on_stock(lambda _: is_right(exported)))
        == [True] * 2
    )

    damage.flip(ours / FILES[1], -1000)
    assert values(on_stock(lambda _: is_right(ours))) == [True, False]
    errors = run(lambda _: raised_by(is_right, ours))
    assert all(isinstance(each, DamagedCheckpointError) and each.tensor == "w2" for each in errors)


def test_a_mount_that_takes_files_only_in_order_gets_stocks_bytes(tmp_path):
    (ours := tmp_path / "storage").mkdir()
    with mount.mounted(ours, tmp_path / "mount", "sequential") as folder:
        outcomes = launch(lambda _: save(folder))
    values(outcomes)
    assert "not sealed: its storage takes a file only from start to end" in outcomes[0].log
    values(on_stock(lambda _: save(tmp_path / "stocks")))
    assert sorted(os.listdir(ours)) == FILES
    assert all((ours / n).read_bytes() == (tmp_path / "stocks" / n).read_bytes() for n in FILES)
    assert run(lambda _: is_right(ours)) == [True] * 2
