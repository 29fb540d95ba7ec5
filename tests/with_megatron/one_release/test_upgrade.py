"""What earlier releases left behind, made by their own code from the history."""

import io
import itertools
import shutil
import subprocess
import tarfile

import pytest
from torch.distributed.checkpoint.metadata import TensorProperties

from nemo_ckpt_fix.storage.verify import verify
from rig import ROOT, answers, damage, inherited_path, mcore, output, python, run

RELEASES = {"0.1.0": "09529d7", "0.2.0": "a45129f", "0.3.0": "c8483d9"}
KILLED_COMMIT = """
import errno, os, shutil, sys
from pathlib import Path
from nemo_ckpt_fix.storage import commit

if hasattr(commit, "begin"):
    stage = commit.begin(Path({path!r}), [], always_stage=False)
else:
    from nemo_ckpt_fix.storage import destination
    stage = destination.begin(Path({path!r}), [])
shutil.copytree({new!r}, stage.new, dirs_exist_ok=True)
renames = []
def kill(event, arguments):
    if event == "os.rename" and len(renames.append(0) or renames) == {rename}:
        os._exit(9)
    if event == "os.rename" and {undo} and str(arguments[0]).endswith("new/metadata.json"):
        raise OSError(errno.EDQUOT, "so that it is undone")
sys.addaudithook(kill)
try:
    stage.commit([]) if hasattr(stage, "commit") else commit.commit(stage, [], lambda: None)
except OSError:
    assert {undo}
"""


@pytest.fixture
def released(request, tmp_path):
    command = ["git", "-C", ROOT, "archive", RELEASES[request.param], "nemo_ckpt_fix"]
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "released")
    return tmp_path / "released"


@pytest.mark.parametrize(
    ("released", "undo"),
    [("0.1.0", False), ("0.2.0", False), ("0.2.0", True)],
    indirect=["released"],
)
def test_a_commit_that_was_killed_at_any_rename_opens_whole(tmp_path, released, undo):
    old, new = mcore.folders(tmp_path, "old", "new")
    run(lambda _: mcore.save(mcore.state(1), old), settings={"files": 2})
    mcore.write_checkpoint(new, 2)
    paths = []
    for rename in itertools.count(1):
        path = shutil.copytree(old, tmp_path / str(rename))
        done = python(
            KILLED_COMMIT.format(path=str(path), new=str(new), rename=rename, undo=undo), released
        )
        if done.returncode != 9:
            break
        paths.append(path)
    assert done.returncode == 0, done.stderr
    assert [mcore.is_complete(path) for path in paths] == [True] * 2 + [False] * (len(paths) - 2)
    expected = [1, 1] + [2] * (len(paths) - 2)
    assert len(paths) > 10
    found, _ = run(lambda _: list(map(mcore.loaded_step, paths)))
    if undo:  # From the rename at which it turns back.
        back = found.index(1, 2)
        expected[back:] = [1] * len(paths[back:])
    assert found == expected
    assert run(lambda _: list(map(mcore.loaded_step, paths)), patched=False) == [expected] * 2


@pytest.mark.skipif(hasattr(TensorProperties, "strides"), reason="0.2.0 cannot save on this torch")
@pytest.mark.parametrize("released", ["0.2.0"], indirect=True)
def test_a_release_without_seals_and_this_one_read_each_others_checkpoints(tmp_path, released):
    sealed, unsealed = mcore.folders(tmp_path, "sealed", "unsealed")
    run(lambda _: mcore.save(mcore.state(1), sealed), world=1)
    code = f"""
    import torch.distributed as dist
    from nemo_ckpt_fix.testing import shims
    dc = shims.import_megatron()
    shims.without_gpu()
    from nemo_ckpt_fix.testing import model
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dc.save(model.state(2), {str(unsealed)!r})
    print(model.loaded_step({str(sealed)!r}))
    """
    assert output(python(code, released, *inherited_path(), GLOO_SOCKET_IFNAME="lo")) == "1"
    assert (verify(unsealed).verdict, verify(unsealed).seal) == ("whole", None)
    assert mcore.reload(unsealed, world=1, patched=True) == 2


@pytest.mark.parametrize("released", ["0.3.0"], indirect=True)
def test_the_lineage_that_the_last_release_sealed(tmp_path, released):
    code = f"""
    import os
    import torch.distributed as dist
    from nemo_ckpt_fix.checkpoint.lineage import HISTORY
    from nemo_ckpt_fix.testing import shims
    dc = shims.import_megatron()
    shims.without_gpu()
    from nemo_ckpt_fix.testing import model
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def job(run, *actions):
        HISTORY.start_branch()
        for verb, step in map(str.split, actions):
            path = os.path.join({str(tmp_path)!r}, run, "iter_" + step.zfill(7))
            if step == "teacher":
                path, step = {str(tmp_path / "teacher")!r}, 1
            os.makedirs(path, exist_ok=True)
            dc.save(model.state(int(step)), path) if verb == "save" else model.loaded_step(path)

    job("", "save teacher")
    job("aside", "load teacher", "save 10", "load teacher", "save 20", "load teacher", "save 30")
    job("back", "save 10")
    job("back", "load 10", "save 23")
    job("back", "load 10", "save 20", "save 30")
    """
    output(python(code, released, *inherited_path(), GLOO_SOCKET_IFNAME="lo"))
    for folder in (tmp_path / "aside", tmp_path / "back"):
        (folder / "latest_checkpointed_iteration.txt").write_text("30")
        damage.cut(folder / "iter_0000030")
        assert list(folder.glob("*/.nemo_ckpt_fix.abandoned.json"))
        assert answers(folder) == [str(folder / "iter_0000020")] * 2
        assert mcore.reload(folder / "iter_0000020", world=1, patched=True) == 20
    run(lambda _: mcore.save(mcore.state(2), tmp_path / "back/iter_0000023"), world=1)
    assert mcore.leftovers(tmp_path / "back/iter_0000023") == []
