import json

import pytest

from rig import command, output


def test_stock_fails_every_scene_and_patched_none():
    pytest.importorskip("megatron")
    scenes = json.loads(output(command("demo", "--json")))["scenes"]
    assert len(scenes) >= 6
    assert {scene["patched"] for scene in scenes} == {"saved; reloads with the right values"}
    assert all(scene["stock"] != scene["patched"] for scene in scenes), scenes
