"""`verify`, on checkpoints that stock and patched Megatron really wrote."""

import json
import os
import pickle
import shutil
import sys

import pytest

from nemo_ckpt_fix import cli
from rig import ROOT, mcore, output, python, values
from rig.mcore import reload, save, state, write_checkpoint

SHAPE = {"size": 20_000}


@pytest.fixture(scope="module", params=["stock", "patched"])
def written(request, tmp_path_factory):
    path, other = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("other")
    write_checkpoint(other, 2)
    if request.param == "stock":
        values(mcore.on_stock(lambda _: save(state(1, **SHAPE), path), hang_after=20))
    else:
        write_checkpoint(path, 1, **SHAPE)
    return path, other


@pytest.fixture
def path(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "modèle 1")


@pytest.fixture
def verify(capsys):
    def run(*arguments):
        code = cli.main(["verify", *map(str, arguments), "--json"])
        result = json.loads(capsys.readouterr().out)
        assert code == (not result["ok"])
        return result["paths"][0]

    return run


def problems(result):
    return [each for checkpoint in result["checkpoints"] for each in checkpoint["problems"]]


def largest_shard(path):
    return max(path.glob("__1_*.distcp"), key=lambda each: each.stat().st_size)


def test_a_whole_checkpoint_is_read_without_torch_and_left_as_it_was(path, request):
    before = {each: each.stat().st_mtime_ns for each in (path, *path.iterdir())}
    code = f"""
    import sys, nemo_ckpt_fix.cli
    print(nemo_ckpt_fix.cli.main(["verify", {str(path)!r}]), "torch" in sys.modules)
    """
    verdict, ending = output(python(code, ROOT)).splitlines()
    assert (verdict.split("  (")[0], ending) == (f"ok   {path}", "0 False")
    sealed = request.node.callspec.params["written"] == "patched"
    assert verdict.endswith(" by 2 ranks)" if sealed else ", not sealed)")
    assert {each: each.stat().st_mtime_ns for each in (path, *path.iterdir())} == before


def test_a_flipped_bit(path, verify):
    data = bytearray(largest_shard(path).read_bytes())
    data[200_000] ^= 4
    largest_shard(path).write_bytes(data)
    assert verify(path)["checkpoints"][0]["verdict"] == "damaged"
    (problem,) = problems(verify(path))
    assert problem["file"] == largest_shard(path).name
    assert (problem["tensor"][0], problem["message"]) == ("w", "its data is corrupt (wrong CRC)")
    assert verify(path, "--quick")["ok"]


def test_truncation_and_missing_files(path, verify):
    os.truncate(largest_shard(path), largest_shard(path).stat().st_size - 1)
    assert "past the end of the file" in problems(verify(path, "--quick"))[0]["message"]
    (path / "__0_0.distcp").unlink()
    assert "is missing" in problems(verify(path, "--quick"))[0]["message"]
    (path / "metadata.json").write_text("")
    assert "cannot be read" in problems(verify(path))[0]["message"]
    (path / "metadata.json").unlink()
    assert "the save did not finish" in problems(verify(path))[0]["message"]


def test_another_saves_index(path, written, verify):
    shutil.copy(written[1] / ".metadata", path)
    assert reload(path) in ("unreadable", "mixed")
    assert any(each["tensor"] == "w0" for each in problems(verify(path, "--quick")))


def test_no_code_in_a_pickle_is_run(path, verify):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(path / "ran"),)

    (path / ".metadata").write_bytes(pickle.dumps(Touch()))
    assert ".metadata" in [each["file"] for each in problems(verify(path))]
    assert not (path / "ran").exists()


@pytest.mark.parametrize("name", ["iter_{:07d}", "v1/checkpoints/m--loss=1.0-step={}-last/weights"])
def test_a_run_directory(path, tmp_path, verify, name):
    run = tmp_path / "run"
    copies = [shutil.copytree(path, run / name.format(step)) for step in (100, 20, 3)]
    assert verify(run)["newest_good"] == str(copies[0]).removesuffix("/weights")
    if "weights" in name:
        copies[0].parent.with_name(f"{copies[0].parent.name}-unfinished").touch()
    else:
        (copies[0] / "metadata.json").unlink()
    result = verify(run)
    assert (result["ok"], result["newest_good"]) == (False, str(copies[1]).removesuffix("/weights"))


def test_what_is_no_checkpoint(tmp_path, verify):
    (tmp_path / "metadata.json").write_text('{"dataset": "c4"}')
    assert "not a distributed checkpoint" in verify(tmp_path)["error"]
    assert "No such file" in verify(tmp_path / "missing")["error"]
    assert "Not a directory" in verify(f"{sys.executable}/inside")["error"]
    assert "not in torch.save's format" in problems(verify(sys.executable))[0]["message"]
