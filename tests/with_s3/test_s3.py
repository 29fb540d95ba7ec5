"""msc:// paths on a real S3 server."""

import importlib

import pytest

from rig import command, damage, in_rank, kinds, launch, mcore, plain, run, values
from rig.mcore import MODES, loaded_step, on_stock, reload, save, state

pytestmark = mcore.needs_msc
modes = pytest.mark.parametrize("mode", MODES)
clients = pytest.mark.parametrize("client", ["boto3", "rust"])
STEP = "run/iter_0000001"
URL = f"msc://store/{STEP}"
#: More than two parts of an upload for each rank.
LARGE = {"tensors": 3, "size": 3_500_000}


def job(bucket, function, start=launch, **options):
    def with_client(rank):
        mcore.MSC.enable()
        return function(rank)

    return start(with_client, env=bucket.env, **options)


def write(bucket, step, mode="sync", url=URL, **shape):
    return job(bucket, lambda _: save(state(step, **shape), url, mode), settings={"files": 1})


def data_files(bucket):
    return [name for name in bucket.names(STEP) if name.endswith(".distcp")]


@modes
def test_a_checkpoint_is_replaced_and_stock_loads_it(bucket, mode):
    for step in (1, 2):
        values(write(bucket, step, mode))
    assert len(data_files(bucket)) == 2
    assert not any("nemo_ckpt_fix" in name for name in bucket.names(STEP))
    assert values(job(bucket, lambda _: loaded_step(URL), on_stock, hang_after=20)) == [2, 2]
    assert job(bucket, lambda _: loaded_step(URL), run) == [2, 2]


@clients
def test_a_load_reads_only_the_ranges_that_it_needs(bucket):
    values(write(bucket, 1, tensors=10, size=500_000))
    whole = sum(each["sent"] for each in bucket.requests() if ".distcp" in each["path"])
    assert job(bucket, lambda _: loaded_step(URL, tensors=1, size=500_000), run) == [1, 1]
    read = sum(each["received"] for each in bucket.requests() if ".distcp" in each["path"])
    assert whole / 10 <= read < whole / 8


def test_damage_is_named_by_a_load_and_by_the_commands(bucket):
    second = "run/iter_0000002"

    def train(_):
        for step, name in enumerate((STEP, second), 1):
            save(state(step, size=2000), f"msc://store/{name}")

    job(bucket, train, run)
    assert command("verify", "msc://store/run", **bucket.env).returncode == 0
    copy = bucket.download(second)
    name = damage.zero(copy, "w1")
    bucket.put(f"{second}/{name}", (copy / name).read_bytes())

    def load(_):
        return loaded_step(f"msc://store/{second}", size=2000)

    assert "mixed" in values(job(bucket, load, on_stock, hang_after=20))
    assert all("wrong CRC" in each.value and name in each.value for each in job(bucket, load))
    assert command("verify", "msc://store/run", **bucket.env).returncode == 1
    assert command("resume", "msc://store/run", **bucket.env).stdout == f"{URL}\n"


@pytest.mark.parametrize("action", ["drop", "lose the reply", "throttle"])
@pytest.mark.parametrize(
    ("client", "method", "name", "shape"),
    [("boto3", "PUT", ".distcp", {}), ("rust", "PUT", "partNumber=2", LARGE),
     ("boto3", "PUT", f"{STEP}/.metadata", {}), ("boto3", "DELETE", "", {})],
    ids=["a file", "a part", "the index", "a delete"],
)  # fmt: skip
def test_a_save_outlasts_passing_faults(bucket, action, method, name, shape):
    values(write(bucket, 1))
    bucket.spoil(action, method, name, times=3)
    values(write(bucket, 2, **shape))
    assert [each["action"] for each in bucket.requests()].count(action) == 3
    assert (reload(bucket.download(STEP), **shape), len(data_files(bucket))) == (2, 2)


@pytest.mark.parametrize("action", ["drop", "cut the reply", "throttle"])
def test_a_load_outlasts_passing_faults(bucket, action):
    values(write(bucket, 1))
    bucket.spoil(action, "GET", ".distcp", times=3)
    assert job(bucket, lambda _: loaded_step(URL), run) == [1, 1]
    assert [each["action"] for each in bucket.requests()].count(action) == 3


@pytest.mark.parametrize(
    ("client", "mode", "shape"),
    [("boto3", "sync", {}), ("boto3", mcore.DEFAULT, LARGE), ("rust", "sync", LARGE)],
)
def test_a_stalled_upload_raises_on_all_ranks_and_leaves_the_old_checkpoint(bucket, mode, shape):
    values(write(bucket, 1))
    bucket.spoil("stall", "PUT", "__1_", times=99)

    def stall(_):
        # Each request also gets a second for each MiB, which would be most of this test.
        in_rank.setattr("nemo_ckpt_fix.deadlines.SLOWEST", 1 << 30)
        save(state(2, **shape), URL, mode)

    outcomes = job(bucket, stall, settings={"timeout": 4}, deadline=40)
    assert kinds(outcomes) == ["raised"] * 2
    assert all("TimeoutError" in each.value for each in outcomes)
    assert reload(bucket.download(STEP)) == 1
    bucket.heal()
    values(write(bucket, 3))
    assert (reload(bucket.download(STEP)), len(data_files(bucket))) == (3, 2)


def test_on_stock_a_stalled_upload_hangs_and_the_old_checkpoint_is_lost(bucket):
    def write_on_stock(step):
        return job(bucket, lambda _: save(state(step), URL), on_stock, deadline=15)

    values(write_on_stock(1))
    bucket.spoil("stall", "PUT", "__1_", times=99)
    assert kinds(write_on_stock(2)) == ["hung"] * 2
    assert reload(bucket.download(STEP)) != 1


def test_an_upload_that_keeps_failing_leaves_the_old_checkpoint(bucket):
    values(write(bucket, 1))
    before = bucket.names(STEP)
    bucket.spoil("drop", "PUT", "__1_", times=9999)
    outcomes = job(bucket, lambda _: save(state(2), URL), settings={"retries": 0})
    assert all(each.kind == "raised" and "__1_" in each.value for each in outcomes)
    assert (bucket.names(STEP), reload(bucket.download(STEP))) == (before, 1)


def test_a_listing_of_more_than_one_page(bucket):
    # These sort before every file of a checkpoint.
    others = [f"-{number:04d}" for number in range(1010)]
    for name in others:
        bucket.put(f"{STEP}/{name}", b"")
    for step in (1, 2):
        values(write(bucket, step))
    assert any("continuation-token" in each["path"] for each in bucket.requests())
    assert (len(data_files(bucket)), bucket.names(STEP)[:1010]) == (2, others)
    assert command("verify", URL, **bucket.env).returncode == 0
    assert reload(bucket.download(STEP)) == 2


def test_through_torch_alone(bucket):
    contrib = importlib.import_module("multistorageclient.contrib.torch")

    def save_step(step):
        writer = contrib.MultiStorageFileSystemWriter(URL)
        plain.save(plain.state(step), URL, storage_writer=writer)

    def load(_):
        return plain.loaded_step(URL, storage_reader=contrib.MultiStorageFileSystemReader(URL))

    job(bucket, lambda _: [save_step(step) for step in (1, 2)], run)
    assert job(bucket, load, run) == job(bucket, load, run, patched=False) == [2, 2]
    copy = bucket.download(STEP)
    name = data_files(bucket)[1]
    damage.zero_file(copy / name)
    bucket.put(f"{STEP}/{name}", (copy / name).read_bytes())
    assert "mixed" in job(bucket, load, run, patched=False)
    assert all("wrong CRC" in each.value for each in job(bucket, load))
