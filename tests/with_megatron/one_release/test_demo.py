import json
import re

import pytest

from rig import command, output

#: What stock megatron-core 0.16 must be seen to do, so that a broken scene is not taken for it.
STOCK = {
    "Save from a daemonic worker process": "daemonic processes are not allowed to have children",
    # Two saves race for one results queue, and stock may or may not notice.
    "Two async saves in flight": "reports success, but|raised CheckpointException",
    "Save to a directory still being saved": "reports success, but|raised CheckpointException",
    "One rank hits a file size limit; save again": "CheckpointException",
    "Forked writers are killed (injected)": "rank 0 hangs; rank 1 hangs",
    "One rank's allocation fails once (injected)": "rank 0 hangs; rank 1 raised RuntimeError: NCCL",
}


def test_stock_fails_each_scene_in_its_own_way_and_patched_none():
    pytest.importorskip("megatron")
    report = json.loads(output(command("demo", "--json")))
    if not report["megatron_core"].startswith("0.16."):
        pytest.skip("stock's failures differ with the release")
    scenes = {scene["failure"]: scene for scene in report["scenes"]}
    mixed = scenes.pop("One rank's file is from the save before; load it")
    assert mixed["stock"].startswith("loads a mix") and mixed["patched"].startswith("refused")
    assert {scene["patched"] for scene in scenes.values()} == {
        "saved; reloads with the right values"
    }
    for title, words in STOCK.items():
        assert re.search(words, scenes[title]["stock"]), scenes[title]
