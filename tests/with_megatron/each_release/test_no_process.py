"""Saves start no process, so nothing that trips up a helper process can stop them."""

import runpy
import sys

import psutil

from nemo_ckpt_fix.demo import ranks
from rig import kinds, launch, run
from rig.mcore import CALLERS, MINOR, folders, on_stock, reload, save, spawns_a_manager, state


def save_in_every_mode(parent, modes=("sync", *CALLERS)):
    for mode, path in zip(modes, folders(parent, *modes), strict=True):
        save(state(3), path, mode)


def assert_all_reload(parent, modes=("sync", *CALLERS)):
    assert [reload(parent / mode) for mode in modes] == [3] * len(modes)


def test_daemonic_process(tmp_path):
    stock, patched = folders(tmp_path, "stock", "patched")
    failed = launch(lambda _: save_in_every_mode(stock), patched=False, daemon=True, hang_after=1)
    assert "daemonic processes are not allowed to have children" in str(failed)
    run(lambda _: save_in_every_mode(patched), daemon=True)
    assert_all_reload(patched)


def test_fork_is_refused(tmp_path):
    def without_fork(parent):
        def refuse(event, _):
            if event in ("os.fork", "os.posix_spawn", "subprocess.Popen"):
                raise BlockingIOError(11, "Resource temporarily unavailable")

        before = psutil.Process().children()
        sys.addaudithook(refuse)
        save_in_every_mode(parent)
        return psutil.Process().children() == before  # multiprocessing's spawn is not audited.

    stock, patched = folders(tmp_path, "stock", "patched")
    assert "Resource temporarily unavailable" in str(on_stock(lambda _: without_fork(stock)))
    assert run(lambda _: without_fork(patched)) == [True, True]
    assert_all_reload(patched)


def test_forked_writers_are_killed(tmp_path):
    def with_a_killer(rank, parent):
        if rank == 1:
            ranks.kill_forked_writers()
        save_in_every_mode(parent, ["temporal"])

    stock, patched = folders(tmp_path, "stock", "patched")
    outcomes = on_stock(lambda rank: with_a_killer(rank, stock))
    assert "returned" not in kinds(outcomes)
    assert not 8 <= MINOR <= 16 or kinds(outcomes) == ["hung", "hung"]
    run(lambda rank: with_a_killer(rank, patched))
    assert_all_reload(patched, ["temporal"])


UNGUARDED = """
import fcntl, os
lock = open(f"{__file__}.lock{os.environ['RANK']}", "a")
print("top level", file=lock, flush=True)
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
work()
"""


@spawns_a_manager
def test_script_with_no_main_guard_that_takes_a_lock(tmp_path):
    def as_main(parent):
        work = {"work": lambda: save_in_every_mode(parent)}
        runpy.run_path(str(parent / "train.py"), work, "__main__")

    stock, patched = folders(tmp_path, "stock", "patched")
    for parent in (stock, patched):
        (parent / "train.py").write_text(UNGUARDED)
    assert "EOFError" in str(launch(lambda _: as_main(stock), patched=False, hang_after=5))
    run(lambda _: as_main(patched))
    assert (patched / "train.py.lock1").read_text() == "top level\n"
    assert_all_reload(patched)
