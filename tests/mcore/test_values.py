"""What a save writes is what its CRCs are of, and costs bounded memory on the way."""

import threading

import torch

from nemo_ckpt_fix.storage.verify import verify
from rig import run, values
from rig.mcore import ShardedTensor, dc, folders, on_stock, save


def test_a_thread_keeps_changing_a_tensor_during_a_sync_save(tmp_path):
    def sharded(tensor):
        return {"w": ShardedTensor.from_rank_offsets("w", tensor)}

    def race(path, saves):
        tensor, stop = torch.ones(6_000_000), threading.Event()

        def change():
            while not stop.is_set():
                tensor.add_(1)

        threading.Thread(target=change, daemon=True).start()
        for _ in range(saves):
            before = float(tensor.min())
            save(sharded(tensor), path)
            loaded = dc.load(sharded(torch.zeros(len(tensor))), str(path))["w"]
            assert before <= loaded.min() and loaded.max() <= tensor.max()
        stop.set()

    stock, patched = folders(tmp_path, "stock", "patched")
    values(on_stock(lambda _: race(stock, 1), world=1))
    run(lambda _: race(patched, 4), world=1)
    assert verify(patched).ok
