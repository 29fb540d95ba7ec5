"""msc:// paths, on a profile that needs no server. tests/with_launchers has a real one."""

import json
import os

import pytest

from nemo_ckpt_fix import DamagedCheckpointError
from rig import caught, command, damage, faults, mcore, replicas, run, values, verify
from rig.mcore import MODES, folders, loaded_step, on_stock, reload, save, state

pytestmark = mcore.needs_msc
modes = pytest.mark.parametrize("mode", MODES)
STEP = "msc://store/run/iter_0000001"
#: Stock 0.17 looks for the directory on the local disk, and so loads no remote one.
loads = pytest.mark.skipif(mcore.MINOR == 17, reason="this release cannot load from a bucket")


@pytest.fixture
def bucket(tmp_path):
    (tmp_path / "bucket/run/iter_0000001").mkdir(parents=True)
    return tmp_path / "bucket/run/iter_0000001"


@pytest.fixture
def env(tmp_path, bucket):
    provider = {"type": "file", "options": {"base_path": str(tmp_path / "bucket")}}
    config = {
        "profiles": {"store": {"storage_provider": provider}},
        "path_mapping": {f"{tmp_path}/lustre/": "msc://store/"},
    }
    (tmp_path / "msc.json").write_text(json.dumps(config))
    return {"MSC_CONFIG": str(tmp_path / "msc.json")}


def with_client(function):
    return lambda rank: (mcore.MSC.enable(), function(rank))[1]


@modes
def test_a_failed_save_leaves_the_old_checkpoint_and_nothing_of_its_own(bucket, env, mode):
    def fail(rank):
        save(state(1), STEP, mode)
        before = sorted(os.listdir(bucket))
        faults.fail(bucket, "create", "", "ENOSPC", times=99 * rank)
        assert "No space left" in str(caught(save, state(2), STEP, mode))
        assert sorted(os.listdir(bucket)) == before

    run(with_client(fail), env=env)
    assert reload(bucket) == 1
    run(with_client(lambda _: save(state(3), STEP, mode)), env=env)
    assert (reload(bucket), len(list(bucket.glob("*.distcp"))), verify(bucket).ranks) == (
        3,
        2,
        2,
    )


@loads
def test_damage_is_named_by_a_load_and_by_the_commands(bucket, env):
    second = STEP.replace("0001", "0002")
    folders(bucket.parent, "iter_0000002")
    run(
        with_client(lambda _: [save(state(2, size=2000), each) for each in (STEP, second)]), env=env
    )
    assert run(with_client(lambda _: loaded_step(second, size=2000)), env=env) == [2, 2]
    assert command("verify", "msc://store/run", **env).returncode == 0
    name = damage.zero(bucket.with_name("iter_0000002"), "w1")

    def load(rank):
        error = caught(loaded_step, second, size=2000)
        return isinstance(error, DamagedCheckpointError), error.path, error.file

    stock = on_stock(with_client(lambda _: loaded_step(second, size=2000)), env=env, hang_after=20)
    assert "mixed" in values(stock)
    assert run(with_client(load), env=env) == [(True, second, name)] * 2
    (found,) = json.loads(command("verify", "--json", "msc://store/run/", **env).stdout)["paths"]
    assert (found["ok"], found["newest_good"]) == (False, STEP)
    assert command("resume", "--repair", "msc://store/run", **env).stdout == f"{STEP}\n"
    assert (bucket.parent / "latest_checkpointed_iteration.txt").read_text() == "1"
    unknown = command("verify", "msc://other/run", **env)
    assert unknown.returncode == 1 and "other" in unknown.stdout and not unknown.stderr


@modes
def test_a_local_path_that_is_mapped_to_a_bucket(tmp_path, bucket, env, mode):
    def write(name, mode):
        save(state(4), tmp_path / "lustre" / name, mode)
        return loaded_step(tmp_path / "bucket" / name)

    folders(tmp_path / "bucket", "stock", "patched")
    if mode == "sync":
        stock = on_stock(with_client(lambda _: write("stock", mode)), env=env, hang_after=20)
        assert values(stock) == [4, 4]
    assert run(with_client(lambda _: write("patched", mode)), env=env) == [4, 4]
    assert verify(tmp_path / "bucket/patched").sealed and not (tmp_path / "lustre").exists()


@loads
def test_a_profile_with_replicas(tmp_path):
    def save_and_load_twice(_):
        fetched, found = replicas.count_downloads(), []
        for step in (1, 2):
            save(state(step, **mcore.LARGE), STEP)
            found.append(loaded_step(STEP, **mcore.LARGE))
            replicas.wait_for_copies()
        return found, fetched.value < 1 << 20

    env = replicas.profile(tmp_path)
    (tmp_path / "store/run/iter_0000001").mkdir(parents=True)
    assert run(with_client(save_and_load_twice), env=env, world=1) == [([1, 2], True)]
    assert reload(tmp_path / "store/run/iter_0000001", world=1, **mcore.LARGE) == 2
