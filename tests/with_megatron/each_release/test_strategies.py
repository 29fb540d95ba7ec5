"""Cached plans, the fully parallel wrappers, other tools' changes, and what goes on the wire."""

import functools
import importlib.util
import os

import pytest
import torch
import torch.distributed as dist

import nemo_ckpt_fix
from nemo_ckpt_fix.fixes import catalog
from rig import caught, kinds, launch, mcore, run, values
from rig.mcore import MODES, dc, folders, loaded_step, on_stock, reload, save, state

modes = pytest.mark.parametrize("mode", MODES)


def test_every_fix_for_megatron_fits():
    def states(rank):
        found = nemo_ckpt_fix.status()
        return str(found["filesystem_async"]), str(found["dist_checkpointing"])

    assert run(states, world=1, settings={"strict": 1}) == [("applied", "applied")]


#: The releases that have each module or target which others lack. A misspelt one is in none.
ONLY_IN = {
    "megatron.core.dist_checkpointing.validation": range(8, 99),
    "megatron.core.dist_checkpointing.strategies.filesystem_async": range(7, 20),
    "megatron.core.dist_checkpointing.strategies.async_utils": range(7, 20),
    "megatron.core.dist_checkpointing.strategies.state_dict_saver": range(7, 20),
    "megatron.core.dist_checkpointing.strategies.common": range(8, 99),
    "megatron.core.distributed.fsdp.src.megatron_fsdp.uneven_dtensor": range(14, 99),
    "load_sharded_metadata": range(8, 99),
    "save_integrity_manifest": range(18, 99),
    "_save_common_dict": range(7, 8),
    "TorchCommonSaveStrategy.save_common": range(8, 17),
    "save_common": range(17, 19),
    "next": (),
    "_get_write_results_queue": range(8, 17),
    "get_write_results_queue": range(17, 99),
    "AsyncCallsQueue.warmup_persistent_caller": range(17, 99),
}


def test_the_catalog_names_what_this_release_has():
    for hook in catalog.HOOKS:
        nvrx = hook.module.startswith("nvidia") and mcore.HAS_NVRX
        if not nvrx and not hook.module.startswith("megatron.core"):
            continue
        if mcore.MINOR not in ONLY_IN.get(hook.module, range(99)):
            with pytest.raises(ModuleNotFoundError):
                importlib.import_module(hook.module)
            continue
        module = importlib.import_module(hook.module)
        for target in hook.load_patch().targets:
            expected = mcore.MINOR in ONLY_IN.get(target.name, range(99))
            path = target.name.split(".")
            found = functools.reduce(lambda owner, name: getattr(owner, name, None), path, module)
            assert found is not None or not expected, (hook.module, target)


@modes
@pytest.mark.skipif(not mcore.CACHES_PLANS, reason="this release caches no plans")
def test_a_key_is_added_after_the_plan_was_cached(tmp_path, mode):
    def grow(parent, mode):
        strategy = mcore.strategy(cached_metadata=True)
        for step, path in enumerate(folders(parent, *"12345"), 1):
            save(state(step, tensors=3 + (step > 3)), path, mode, sharded_strategy=strategy)

    stock, patched = folders(tmp_path, "stock", "patched")
    if mode == "sync" and mcore.OWN_ASYNC:  # Later sync saves ignore the cache.
        outcomes = on_stock(lambda _: grow(stock, mode), hang_after=20)
        assert "raised" in kinds(outcomes) or reload(stock / "4", tensors=4) != 4
    run(lambda _: grow(patched, mode))
    assert reload(patched / "3") == 3
    assert [reload(patched / name, tensors=4) for name in "45"] == [4, 5]


@modes
def test_no_collective_of_a_save_or_load_uses_the_groups_themselves(tmp_path, mode):
    def round_trip(rank):
        mcore.pretend_cuda_is_the_cpu()
        groups = [dist.group.WORLD, dist.new_group()]
        saving = mcore.fully_parallel.FullyParallelSaveStrategyWrapper(mcore.strategy(), groups[1])
        loading = mcore.fully_parallel.FullyParallelLoadStrategyWrapper(
            dc.strategies.torch.TorchDistLoadShardedStrategy(), groups[1]
        )
        before = [group._get_sequence_number_for_group() for group in groups]
        save(mcore.replicated(3), tmp_path, mode, sharded_strategy=saving)
        loaded = dc.load(mcore.replicated(0), str(tmp_path), loading)
        assert [group._get_sequence_number_for_group() for group in groups] == before
        assert dist.new_group().group_name == str(int(groups[1].group_name) + 1)
        return all(torch.equal(loaded[key], each.data) for key, each in mcore.replicated(3).items())

    assert run(round_trip) == [True, True]
    assert all(path.stat().st_size > 20_000 for path in tmp_path.glob("*.distcp"))


def test_without_gloo_the_metadata_stays_on_the_group(tmp_path):
    def round_trip(rank):
        records = []
        nemo_ckpt_fix.on_save(records.append)
        if rank == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "nosuchif0"
        for mode in MODES:
            save(state(4), tmp_path, mode)
        return records[0].transport, loaded_step(tmp_path)

    outcomes = launch(round_trip)
    assert values(outcomes) == [("nccl", 4)] * 2
    assert "gloo cannot connect (rank 1: " in outcomes[0].log


@pytest.mark.parametrize("disabled", ["filesystem_async", "dist_checkpointing"])
def test_each_fix_works_without_the_other(tmp_path, disabled):
    def both_modes(rank):
        mcore.fork_the_manager()
        for mode, path in zip("12", folders(tmp_path, *"12"), strict=True):
            save(state(4), path, "sync" if mode == "1" else "temporal")

    run(both_modes, settings={"disable": disabled})
    assert [reload(tmp_path / name) for name in "12"] == [4, 4]


@pytest.mark.parametrize("theirs", ["first", "second"])
def test_another_tools_wrappers_on_the_same_functions(tmp_path, theirs):
    def wrap(owner, name, calls):
        inner = getattr(owner, name)

        @functools.wraps(inner)
        def wrapper(*args, **kwargs):
            calls.append(name)
            return inner(*args, **kwargs)

        setattr(owner, name, wrapper)

    inner = dc.strategies.torch.TorchDistSaveShardedStrategy, "save"
    if mcore.OWN_ASYNC:
        inner = mcore.filesystem_async.FileSystemWriterAsync, "prepare_write_data"

    def coexist(rank):
        calls, records = [], []
        if theirs == "second":
            nemo_ckpt_fix.install()
        wrap(dc, "save", calls)
        wrap(dc, "load", calls)
        wrap(*inner, calls)
        nemo_ckpt_fix.install()
        nemo_ckpt_fix.on_save(records.append)
        ours, stock = folders(tmp_path, "ours", "stock")
        for step in (1, 2):
            save(state(step), ours)
        nemo_ckpt_fix.uninstall()
        mcore.fork_the_manager()
        save(state(3), stock)
        return loaded_step(ours), loaded_step(stock), len(records), calls

    calls = ["save", inner[1]] * 3 + ["load"] * 2
    outcomes = launch(coexist, patched=False)
    assert values(outcomes) == [(2, 3, 2, calls)] * 2
    assert outcomes[0].log.count("has its own prepare_write_data") == mcore.OWN_ASYNC


@pytest.mark.parametrize("override", ["prepare_local_plan", "write_preloaded_data"])
def test_a_subclass_of_the_writer(tmp_path, override):
    writes = override == "write_preloaded_data"

    def with_subclass(rank):
        base = mcore.filesystem_async.FileSystemWriterAsync

        def plan(self, *args, **kwargs):
            (tmp_path / "called").touch()
            return base.prepare_local_plan(self, *args, **kwargs)

        def write(*args, **kwargs):
            return base.write_preloaded_data(*args, **kwargs)

        if writes:
            mcore.shims.adapt_write_item()
        own = staticmethod(write) if writes else plan
        subclass = type("Theirs", (base,), {override: own})
        dc.strategies.torch.FileSystemWriterAsync = mcore.filesystem_async.FileSystemWriterAsync = (
            subclass
        )
        for step, mode in enumerate(("sync", "temporal")):
            save(state(step), *folders(tmp_path, "ckpt"), mode)

    outcomes = launch(with_subclass)
    values(outcomes)
    assert (tmp_path / "called").exists() == (not writes)
    assert ("write_preloaded_data, so it writes its own way" in outcomes[0].log) == writes
    assert ("Theirs has its own" in outcomes[0].log) == writes
    assert reload(tmp_path / "ckpt") == 1


@modes
def test_every_kind_of_value_reloads_with_stock_on_another_world_size(tmp_path, mode):
    def tensors():
        torch.manual_seed(0)
        dtypes = (torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool)
        found = {str(dtype): (torch.rand(6, 5) * 9).to(dtype) for dtype in dtypes}
        if mcore.MINOR >= 8:  # 0.7 refuses it.
            found["strided"] = torch.rand(5, 6).t()
        return found | {"large": torch.rand(6, 1_500_000)}

    def shard(values):
        rank, world = dist.get_rank(), dist.get_world_size()
        return {
            key: mcore.ShardedTensor.from_rank_offsets(
                key, each.chunk(world)[rank], (0, rank, world)
            )
            for key, each in values.items()
        }

    def compare(rank):
        empty = {key: torch.zeros(each.shape, dtype=each.dtype) for key, each in tensors().items()}
        loaded = dc.load(shard(empty), str(tmp_path))
        return all(torch.equal(loaded[key], each.data) for key, each in shard(tensors()).items())

    run(lambda _: save(shard(tensors()), tmp_path, mode), settings={"files": 2})
    assert len(list(tmp_path.glob("*.distcp"))) == 4
    assert run(compare, world=3, patched=False) == [True] * 3


@modes
@pytest.mark.skipif(not mcore.CACHES_PLANS, reason="this release caches no plans")
def test_cached_plans_are_used(tmp_path, mode):
    if mode == "sync" and not mcore.OWN_ASYNC:
        pytest.skip("this release's sync save caches no plans")

    def count_plans(rank):
        planner, made = dc.strategies.torch.MCoreSavePlanner, []
        create = planner.create_global_plan
        planner.create_global_plan = lambda *args: made.append(step) or create(*args)
        strategy = mcore.fully_parallel.FullyParallelSaveStrategyWrapper(
            mcore.strategy(cached_metadata=True), None, True
        )
        for step in range(1, 6):
            save(state(step), tmp_path, mode, sharded_strategy=strategy)
        return max(made, default=0)

    assert run(count_plans)[0] in (1, 2)
    assert reload(tmp_path) == 5


def test_a_rollback_that_raises_hides_no_error_and_leaves_no_peer_waiting(tmp_path):
    class Stubborn(type(mcore.strategy())):
        def __setattr__(self, name, value):
            if name in vars(self) and vars(self).get("frozen"):
                raise AttributeError(f"{name} is read-only")
            super().__setattr__(name, value)

    def fail(rank):
        save(state(1), tmp_path)
        strategy, sharded = Stubborn("torch_dist", 1), state(2)
        strategy.frozen, strategy.cached_local_plan = False, None
        strategy.frozen = rank == 1
        sharded["w0"] = mcore.ShardedTensor.from_rank_offsets("w0", sharded["w0"].data, (0, 0, 2))
        error = caught(save, sharded, tmp_path, sharded_strategy=strategy)
        found = loaded_step(tmp_path), mcore.leftovers(tmp_path)
        save(state(3), tmp_path)
        return type(error).__name__, "Invalid" in str(error), found

    assert run(fail, hang_after=5) == [("CheckpointError", True, (1, []))] * 2
    assert reload(tmp_path) == 3
