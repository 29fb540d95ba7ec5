"""Files that no save would write: each gets a quick refusal that names the cause, in 2 GB."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tarfile
from contextlib import redirect_stderr, redirect_stdout

import pytest

from nemo_ckpt_fix import cli
from nemo_ckpt_fix.format import seal
from rig import caught, clean_environment, damage, inherited_path, mcore, run

STAGE = ".nemo_ckpt_fix.0123456789abcdef"
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    mcore.write_checkpoint(path := tmp_path_factory.mktemp("whole"), 1)
    return path


@pytest.fixture
def step(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "iter_0000010")
    (tmp_path / TRACKER).write_text("20")
    return shutil.copytree(saved, tmp_path / "iter_0000020")


def command(*arguments):
    """Return the exit code and all that it prints, under a cap on memory and on time."""
    done = subprocess.run(
        [sys.executable, "-m", "nemo_ckpt_fix", *map(str, arguments)], timeout=60, text=True,
        env=clean_environment(*inherited_path()), stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
    )  # fmt: skip
    assert "Traceback" not in done.stdout and "MemoryError" not in done.stdout, done.stdout
    return done.returncode, done.stdout


def cut_a_commit_short(step):
    for folder in ("old", "new"):
        (step / STAGE / folder).mkdir(parents=True)
        shutil.copy(step / "metadata.json", step / STAGE / folder)
    (step / "metadata.json").unlink()
    (step / STAGE / "commit.json").write_text('{"install": {}, "retire": {}, "version": 3}')


def spoil(file, how):
    if how == "FIFO":
        file.unlink()
        os.mkfifo(file)
    else:
        os.truncate(file, 40 << 30)
    return "no regular file" if how == "FIFO" else "the limit for such a file"


@pytest.mark.parametrize("how", ["40 GB", "FIFO"])
@pytest.mark.parametrize("name", [".metadata", "metadata.json", f"{STAGE}/commit.json"])
def test_a_file_of_a_checkpoint(step, name, how):
    if STAGE in name:
        cut_a_commit_short(step)
    cause = spoil(step / name, how)
    for verb in ("verify", "resume"):
        code, said = command(verb, step.parent)
        assert code == 1 and cause in said and "skipping" not in said

    def load_and_save(_):
        with damage.capped(mib=2000, seconds=20):
            error = str(caught(mcore.loaded_step, step))
            if STAGE not in name:  # That one holds a checkpoint, which somebody may yet recover.
                mcore.save(mcore.state(2), step)
        return error

    assert all(cause in error for error in run(load_and_save, deadline=40))
    assert STAGE in name or mcore.reload(step) == 2


@pytest.mark.parametrize("how", ["40 GB", "FIFO"])
def test_a_tracker(step, how):
    cause = spoil(step.parent / TRACKER, how)
    code, said = command("resume", step.parent)
    assert code == 1 and cause in said and TRACKER in said


def test_a_journal_that_no_load_can_finish(step):
    cut_a_commit_short(step)
    assert command("resume", step.parent)[0] == 0
    (step / STAGE / "commit.json").write_text("{")
    code, said = command("resume", step.parent)
    assert code == 1 and "its journal is damaged" in said


def reseal(step, **fields):
    """Change fields of a seal, and keep its CRC right."""
    data = (step / ".metadata").read_bytes()
    start = int.from_bytes(data[-16:-8], "little")
    body = data[start + 24 : -16]
    end = 4 + int.from_bytes(body[:4], "little")
    header = json.dumps(json.loads(body[4:end]) | fields).encode()
    body = len(header).to_bytes(4, "little") + header + body[end:]
    (step / ".metadata").write_bytes(data[:start] + seal.enclose(body, start))


def test_a_seal_with_absurd_fields_is_as_good_as_none(saved, step):
    for fields in [
        {"time": 1e300}, {"time": float("nan")}, {"ranks": -1}, {"parts": {"a\0b": True}},
        {"parts": {"/dev/zero": True}}, {"small_files": {".metadata": [-5, 0]}}, {"lineage": 7},
    ]:  # fmt: skip
        shutil.copy(saved / ".metadata", step)
        reseal(step, **fields)
        with redirect_stdout(io.StringIO()) as said, redirect_stderr(said):
            codes = [cli.main([verb, "--json", str(step.parent)]) for verb in ("verify", "resume")]
        assert codes == [0, 0] and "not understood" in said.getvalue(), fields
    assert mcore.reload(step, patched=True) == mcore.reload(step) == 1


def test_a_flipped_bit_in_the_seals_first_magic(step):
    data = bytearray((step / ".metadata").read_bytes())
    data[data.index(seal.MAGIC)] ^= 1
    (step / ".metadata").write_bytes(data)
    code, said = command("verify", step)
    assert code == 1 and said.startswith("BAD") and "wrong magic" in said


def test_no_name_reaches_a_terminal_as_it_is(step):
    folder = shutil.copytree(step.parent, step.parent.with_name(f"{step.parent.name}\x1b[2J\x07"))
    reseal(folder / step.name, nan="\x1b]0;title\x07")
    (folder / "iter_0000010" / "\x1b[31m.pt").write_bytes(b"PK\x03\x04")
    said = command("verify", folder)[1] + command("resume", folder / "absent")[1]
    assert "\\x1b[2J" in said and "\\x1b[31m" in said and not {"\x1b", "\x07"} & set(said)


def nemo_file(path, saved, names):
    with tarfile.open(path, "w") as tar:
        for name in names:
            (member := tarfile.TarInfo(name)).type = tarfile.DIRTYPE
            tar.addfile(member)
        tar.add(saved, "model_weights")
    return path


def test_a_nemo_file_with_many_folders_or_a_deep_name(saved, tmp_path):
    wide = nemo_file(tmp_path / "wide.nemo", saved, map(str, range(20_000)))
    assert command("verify", wide)[0] == 0
    for name, cause in [("a/" * 100_000, "a name in it"), ("a" * 9_000_000, "a header of more")]:
        code, said = command("verify", nemo_file(tmp_path / "deep.nemo", saved, [name]))
        assert code == 1 and cause in said
