"""Generated programs of torch's own saves and loads, played stock and patched."""

import os
import random

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._tensor import Replicate, Shard, distribute_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from rig import plain, run

DTYPES = (
    torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8,
    torch.uint8, torch.bool, torch.complex64,
)  # fmt: skip
KINDS = "rows", "columns", "replicated", "plain", "transposed", "view", "scalar", "empty", "object"
MISTAKES = "extra key", "other shape", "unpicklable", "no directory"


class Training:
    """A real FSDP2 model and its optimizer, as torch's recipes save them."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
        for module in (*self.model, self.model):
            fully_shard(module, mesh=plain.mesh())
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)

    def step(self):
        self.model(torch.ones(2, 5) * (dist.get_rank() + 1)).square().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self):
        return dict(
            zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, state):
        options = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **options)


#: Older releases of FSDP2 cannot run on the CPU.
HAS_FSDP = hasattr(torch.cpu.Stream, "record_event")


def value(kind, dtype, shape, version):
    whole = torch.randint(0, 8, shape, generator=torch.Generator().manual_seed(version))
    whole = (whole * bool(version)).to(dtype)
    placements = {"rows": Shard(0), "columns": Shard(1), "replicated": Replicate()}
    if kind in placements:
        return distribute_tensor(whole.double(), plain.mesh(), [placements[kind]]).to(dtype)
    return {
        "plain": whole, "transposed": whole.t(), "view": whole[1:], "scalar": whole[0, 0],
        "empty": whole[:0], "object": {"version": version, "names": ("a", version)},
    }[kind]  # fmt: skip


def describe(each):
    if hasattr(each, "state_dict"):
        return describe(each.state_dict())
    if isinstance(each, torch.Tensor):
        local = each.to_local() if hasattr(each, "to_local") else each
        return type(each).__name__, str(each.dtype), local.tolist()
    if isinstance(each, dict):
        return {key: describe(inner) for key, inner in each.items()}
    if isinstance(each, dcp.Metadata):
        return repr(sorted(each.state_dict_metadata)), each.planner_data, len(each.storage_data)
    return each


def play(seed, folder):
    """What this rank sees of each step."""
    dice, seen, saved = random.Random(seed), [], []
    shapes = [(dice.randint(2, 9), dice.choice([1, 3, 40])) for _ in range(dice.randint(2, 7))]
    entries = [(dice.choice(KINDS), dice.choice(DTYPES), shape) for shape in shapes]
    training = Training() if HAS_FSDP else None

    def build(version, mistake=None):
        state = {f"e{index}": value(*entry, version) for index, entry in enumerate(entries)}
        state = {"nested": state, "w": torch.full((3 + (mistake == "other shape"),), version)}
        state |= {"extra key": {"extra": torch.ones(2)}, "unpicklable": {"f": lambda: 0}}.get(
            mistake, {}
        )
        return state | ({"training": training} if training else {})

    def attempt(call, state):
        try:
            seen.append(("returned", describe(call()), describe(state)))
        except BaseException as error:
            seen.append(("raised", {kind.__name__ for kind in type(error).__mro__}))

    for version in range(1, dice.randint(4, 8)):
        mistake = dice.choice(MISTAKES) if dice.random() < 0.25 else None
        if training:
            training.step()
        if saved and dice.random() < 0.5:
            state = build(0, mistake)
            path = folder / ("absent" if mistake == "no directory" else dice.choice(saved))
            planner = dcp.DefaultLoadPlanner(
                **dice.choice([{}, {"flatten_sharded_tensors": False}])
            )
            attempt(lambda: dcp.load(state, checkpoint_id=path, planner=planner), state)  # noqa: B023
            continue
        # Stock's failed save spoils the checkpoint that it replaces.
        name = dice.choice(saved) if saved and not mistake and dice.random() < 0.4 else str(version)
        state, mode = build(version, mistake), dice.choice(["sync", "thread"])
        writer = dcp.FileSystemWriter(folder / name, dice.random() < 0.8)
        attempt(lambda: plain.save(state, None, mode, storage_writer=writer), state)  # noqa: B023
        saved += [name] * (seen[-1][0] == "returned" and not mistake)
    for name in saved:  # So that every program ends by comparing values.
        state = build(0)
        attempt(lambda: dcp.load(state, checkpoint_id=folder / name), state)  # noqa: B023
    return seen


def test_callers_see_what_they_see_on_stock(tmp_path):
    count, steps, errors = int(os.environ.get("DIFFERENTIAL_PROGRAMS", "6")), 0, 0
    for world in (1, 2, 3):
        seeds = range(world - 1, count, 3)

        def all_programs(side, seeds=seeds):
            return lambda _: [play(seed, tmp_path / f"{side}{seed}") for seed in seeds]

        stock = run(all_programs("stock"), world=world, patched=False, deadline=3600)
        patched = run(all_programs("patched"), world=world, deadline=3600)
        for theirs, ours in zip(stock, patched, strict=True):
            for seed, expected, found in zip(seeds, theirs, ours, strict=True):
                for number, (one, other) in enumerate(zip(expected, found, strict=True)):
                    is_error = one[0] == other[0] == "raised"
                    assert one[1] <= other[1] if is_error else one == other, (seed, number)
                    steps, errors = steps + 1, errors + is_error
    print({"steps": steps, "steps that raise": errors})
    assert steps > 4 * count and errors < steps / 3
