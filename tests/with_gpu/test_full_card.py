"""Real NCCL on a GPU that is really full. Each test prints stock's error; see them with -s."""

import re

import pytest
import torch
import torch.distributed as dist

import nemo_ckpt_fix
from nemo_ckpt_fix.storage import small_files
from nemo_ckpt_fix.storage.paths import locate
from rig import damage, launch, mcore, plain, run, values
from rig.adam import bits, build, needs_apex, stock, train
from rig.mcore import dc, state

pytestmark = pytest.mark.gpu

ALLOCATION = re.compile(
    r"Failed to CUDA \w+( async)? \d+ bytes|Cuda failure (2 )?'out of memory'"
    r"|CUDA (error: )?out of memory|unhandled cuda error"
)
FILLS = pytest.mark.parametrize("fill", ["cache", "live"])
WORLDS = pytest.mark.parametrize("world", [1, 2])


def fill_card(fill, cached_leave=200):
    """Returns what has to stay alive. The ranks share one card, and each holds a part."""
    host = dist.new_group(backend="gloo")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    dist.barrier(host)
    blocks = []
    for turn in reversed(range(dist.get_world_size())):
        if turn == dist.get_rank():
            blocks = mcore.model.fill_gpu(
                20_000 if turn else 16 if fill == "live" else cached_leave
            )
        dist.barrier(host)
    assert torch.cuda.mem_get_info()[0] < (24 if fill == "live" else cached_leave + 8) * 2**20
    dist.barrier(host)
    return blocks if fill == "live" else None


def assert_stock_fails(function, world, **options):
    outcomes = launch(function, world=world, patched=False, backend="nccl", hang_after=1, **options)
    errors = [str(each.value) for each in outcomes if each.kind == "raised"]
    found = [match[0] for error in errors for match in ALLOCATION.finditer(error)]
    assert found, [(each, each.log[-2000:]) for each in outcomes]
    print(f"\n  stock: {errors[0].partition(':')[0]}: {found[-1]}", end=" ")


@needs_apex
@FILLS
@WORLDS
def test_optimizer_state_dict(fill, world):
    def gather(rank):
        variant = "stored" if fill == "cache" else "remainders"
        trained = train(build(variant, "cuda", process_group=dist.new_group(), bucket_cap_mb=25))
        with stock():
            expected = trained.state_dict()
        # The same state on a group that nothing has used, as after a resume.
        trained.distributed_process_group = dist.new_group()
        # NCCL is loaded by now, and a further communicator needs little room.
        held = fill_card(fill, cached_leave=16)
        gathered = trained.state_dict()
        del held
        return bits(gathered) == bits(expected)

    assert_stock_fails(gather, world)
    assert run(gather, world=world, backend="nccl") == [True] * world


@FILLS
@WORLDS
def test_save_and_load(tmp_path, fill, world):
    def save(rank, prefix="patched"):
        first, second = mcore.folders(tmp_path, f"{prefix}1", f"{prefix}2")
        states = [state(step, device="cuda") for step in (1, 2, 0)]
        held = fill_card(fill)
        mcore.save(states[0], first)
        mcore.save(states[1], second, mcore.DEFAULT)
        step = mcore.loaded_step(first, into=states[2])
        del held
        return step

    assert_stock_fails(lambda rank: (mcore.fork_the_manager(), save(rank, "stock")), world)
    assert run(save, world=world, backend="nccl") == [1] * world
    assert mcore.reload(tmp_path / "patched2", world) == 2


@FILLS
@WORLDS
def test_save_and_load_through_torch_alone(tmp_path, fill, world):
    def save(rank, prefix="patched"):
        states = [plain.state(step, device="cuda") for step in range(len(plain.MODES) + 1)]
        held = fill_card(fill)
        for step, mode in enumerate(plain.MODES, 1):
            # async_save insists on a group that can carry host tensors.
            group = {"process_group": dist.new_group(backend="gloo")} if mode == "thread" else {}
            plain.save(states[step], tmp_path / prefix / mode, mode, **group)
        step = plain.loaded_step(tmp_path / prefix / "sync", into=states[0])
        del held
        return step

    assert_stock_fails(lambda rank: save(rank, "stock"), world)
    assert run(save, world=world, backend="nccl") == [1] * world
    for step, mode in enumerate(plain.MODES, 1):
        assert plain.reload(tmp_path / "patched" / mode, world) == step


@pytest.mark.parametrize("fill", [None, "live"])
def test_fully_parallel_load_moves_tensors_over_nccl_or_gloo(tmp_path, fill):
    def round_trip(rank):
        saving = mcore.fully_parallel.FullyParallelSaveStrategyWrapper(mcore.strategy())
        source, into = mcore.replicated(3, device="cuda"), mcore.replicated(0, device="cuda")
        base = dc.strategies.torch.TorchDistLoadShardedStrategy()
        loading = mcore.fully_parallel.FullyParallelLoadStrategyWrapper(base, dist.new_group())
        held = fill and fill_card(fill)
        mcore.save(source, tmp_path, sharded_strategy=saving)
        loaded = dc.load(into, str(tmp_path), loading)
        del held
        return all(torch.equal(loaded[key].cpu(), source[key].data.cpu()) for key in source)

    outcomes = launch(round_trip, backend="nccl")
    assert values(outcomes) == [True, True]
    assert ("broadcast goes over gloo" in outcomes[0].log) == bool(fill)


def test_strided_tensor_that_has_no_room_to_be_made_contiguous(tmp_path):
    def save(rank):
        source = torch.rand(4096, 4096, device="cuda").t()
        expected = source.cpu()
        held = fill_card("live")
        mcore.save({"w": mcore.ShardedTensor.from_rank_offsets("w", source)}, tmp_path)
        del held
        into = {"w": mcore.ShardedTensor.from_rank_offsets("w", torch.zeros(4096, 4096))}
        return torch.equal(dc.load(into, str(tmp_path))["w"], expected)

    assert run(save, world=1, backend="nccl") == [True]


def test_metadata_stays_on_nccl_when_gloo_cannot_connect(tmp_path):
    def save(rank):
        records = []
        nemo_ckpt_fix.on_save(records.append)
        mcore.save(state(4, device="cuda"), tmp_path, mcore.DEFAULT)
        return records[0].transport, mcore.loaded_step(tmp_path)

    assert run(save, backend="nccl", env={"GLOO_SOCKET_IFNAME": "nosuchif0"}) == [("nccl", 4)] * 2


def test_guard_and_warm_up_let_a_training_collective_through():
    def reduce(rank, warm=False, fill="cache"):
        group, flag = dist.new_group(), torch.ones(1, device="cuda")
        if warm:
            nemo_ckpt_fix.warm_up([group])
        held = fill_card(fill)
        dist.all_reduce(flag, group=group)
        del held
        return flag.item()

    assert_stock_fails(reduce, 2)
    assert run(reduce, backend="nccl", settings={"enable": "nccl_guard"}) == [2, 2]
    assert run(lambda rank: reduce(rank, warm=True, fill="live"), backend="nccl") == [2, 2]


@pytest.mark.parametrize("fill", [None, "live"])
def test_large_records_into_strided_and_converted_targets(tmp_path, fill):
    whole = torch.randn(3, 2048, 4096, generator=torch.Generator().manual_seed(0))

    def wrapped(tensor):
        return {"t": mcore.ShardedTensor.from_rank_offsets("t", tensor)}

    def load(_):
        targets = [
            torch.zeros(whole.shape, device="cuda"),
            torch.zeros(whole.shape, device="cuda", dtype=torch.bfloat16),
            torch.zeros(whole.shape[::-1], device="cuda").permute(2, 1, 0),
        ][: 2 if fill else 3]
        torch.cuda.synchronize()
        held = fill and fill_card(fill)
        with torch.cuda.stream(torch.cuda.current_stream() if fill else torch.cuda.Stream()):
            for target in targets:
                dc.load(wrapped(target), str(tmp_path))
        del held
        return all(torch.equal(each.cpu(), whole.to(each.dtype)) for each in targets)

    run(lambda _: dc.save(wrapped(whole), str(tmp_path)), world=1)
    assert run(load, world=1, backend="nccl") == [True]
    damage.zero(tmp_path)
    assert run(load, world=1, backend="nccl", settings={"disable": "reader"}) == [False]
    assert "wrong CRC" in launch(load, world=1, backend="nccl")[0].value


@pytest.mark.parametrize(("is_full", "size"), [(False, 5000), (False, 20000), (True, 5000)])
def test_the_look_for_nan(tmp_path, is_full, size):
    def model():
        kinds = torch.float32, torch.bfloat16, torch.float16
        values = [torch.full((size,), 6e4, dtype=kind, device="cuda") for kind in kinds * 300]
        values[0][:2] = torch.tensor([torch.inf, -torch.inf])
        values[700][4321] = torch.nan
        values = [torch.nn.Parameter(each, requires_grad=False) for each in values]
        sharded = mcore.ShardedTensor.from_rank_offsets
        return {"model": {f"w{i}": sharded(f"w{i}", each) for i, each in enumerate(values)}}

    def save(_):
        whole = model()
        held = fill_card("live") if is_full else None
        mcore.save(whole, tmp_path)
        del held
        return dc.load(model(), str(tmp_path))["model"]["w700"].isnan().nonzero().tolist()

    assert run(save, world=1, backend="nccl") == [[[4321]]]
    found = small_files.seal_in(locate(tmp_path)).nan
    assert found == "w700" or (is_full and found is None)
    print(f"\n  the seal says {found!r}", end=" ")
