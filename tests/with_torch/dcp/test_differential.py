"""Generated programs of torch's own saves and loads, played stock and patched."""

import functools
import inspect
import os
import pickle
import random
import re
import signal
from collections import Counter

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._tensor import Replicate, Shard, distribute_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from rig import ROOT, plain, plain_options, run

DTYPES = (
    torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8,
    torch.uint8, torch.bool, torch.complex64,
)  # fmt: skip
KINDS = "rows", "columns", "replicated", "plain", "transposed", "view", "scalar", "empty", "object"
MISTAKES = "extra key", "other shape", "unpicklable", "no directory"
#: `make differential` sets it. Only then is there time for async_save to start its process.
PROGRAMS = os.environ.get("DIFFERENTIAL_PROGRAMS")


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
        records = len(each.storage_data or ())
        # Which of a rank's files holds a record is the writer's choice. A tag would still show.
        files = {re.sub(r"\d\.distcp$", "", name) for name in plain.files_in(each)}
        return sorted(each.state_dict_metadata), each.planner_data, records, files
    return each


def outcome(call, state=None):
    try:
        return "returned", describe(call()), describe(state)
    except BaseException as error:
        # With the same classes but for ours, the same `except` clauses catch it.
        print(repr(error)[:300])
        kinds = [kind for kind in type(error).__mro__ if "nemo_ckpt_fix" not in kind.__module__]
        return "raised", {kind.__name__ for kind in kinds}


def listing(folder):
    """The names that have to be there, and the data files that only an earlier save has used."""
    names, in_use = {each.name for each in folder.iterdir()}, set()
    for name in {".metadata"} & names or [name for name in names if name.endswith(".metadata")]:
        index = pickle.loads((folder / name).read_bytes())
        in_use |= {place.relative_path for place in index.storage_data.values()}
    stale = {name for name in names - in_use if name.endswith(".distcp")}
    return "listed", names - stale, stale


class Program:
    """One rank's part. On stock each async save is awaited at once, which is what it stands for."""

    def __init__(self, seed, folder, group, is_stock):
        self.dice = dice = random.Random(seed)
        self.folder, self.group, self.is_stock = folder, group, is_stock
        shapes = [(dice.randint(2, 9), dice.choice([1, 3, 40])) for _ in range(dice.randint(2, 7))]
        self.entries = [(dice.choice(KINDS), dice.choice(DTYPES), shape) for shape in shapes]
        self.training = Training() if HAS_FSDP else None
        self.seen, self.saved, self.in_flight, self.drawn = {}, [], {}, Counter()
        self.with_index_for_each_rank = set()

    def play(self):
        """Returns what this rank has seen of each step, and how often each option was drawn."""
        print("playing", self.folder.name)
        signal.alarm(60)  # So that a hang ends the test.
        for step in range(1, self.dice.randint(5, 10)):
            mistake = self.dice.choice(MISTAKES) if self.dice.random() < 0.2 else None
            if self.training:
                self.training.step()
            if self.saved and self.dice.random() < 0.35:
                self.load(step, mistake)
            else:
                self.save(step, mistake)
            if self.dice.random() < 0.4:
                self.come_to_rest(step)
        self.come_to_rest("end")
        for number, path in enumerate(self.saved):  # So that it ends by comparing values.
            state = self.state_to_load(path)
            load = functools.partial(dcp.load, state, checkpoint_id=path)
            self.seen["last load", number] = outcome(load, state)
        return self.seen, self.drawn

    def state(self, version, mistake=None):
        nested = {f"e{index}": value(*entry, version) for index, entry in enumerate(self.entries)}
        state = {"nested": nested, "w": torch.full((3 + (mistake == "other shape"),), version)}
        extras = {"extra key": {"extra": torch.ones(2)}, "unpicklable": {"f": lambda: 0}}
        return state | extras.get(mistake, {}) | ({"training": self.training} if HAS_FSDP else {})

    def note(self, options):
        self.drawn.update(type(each).__name__ for each in options.values())
        self.drawn.update(list(options))

    def load(self, step, mistake):
        path = self.folder / "absent" if mistake == "no directory" else self.dice.choice(self.saved)
        state, options = self.state_to_load(path, mistake), plain_options.of_load(self.dice, path)
        options |= self.dice.choice([{}, {}, {"process_group": self.group}, self.alone(dcp.load)])
        if options.get("no_dist"):  # No collective tells this rank that the others have saved.
            self.wait_for_saves()
        self.note(options)
        self.seen["load", step] = outcome(lambda: dcp.load(state, **options), state)

    def state_to_load(self, path, mistake=None):
        state = self.state(0, mistake)
        # With an index for each rank, stock's load hangs if it fails on only some of them.
        is_unsafe = path in self.with_index_for_each_rank and dist.get_world_size() > 1
        return {"w": state["w"]} if is_unsafe else state

    def alone(self, function):
        return {"no_dist": True} if plain.takes(function, "no_dist") else {}

    def save(self, step, mistake):
        dice, is_async = self.dice, self.dice.random() < 0.6
        alone = self.alone(dcp.async_save) if dice.random() < 0.1 else {}
        path = self.folder / (f"{step}-alone{dist.get_rank()}" if alone else str(step))
        # Stock's failed save spoils the checkpoint that it replaces.
        used = [each for each in self.saved if ("alone" in each.name) == bool(alone)]
        if used and not mistake and dice.random() < 0.55:
            path = dice.choice(used)
        elif alone or dist.get_rank() == 0:
            path.mkdir(parents=True, exist_ok=True)
            (path / "notes.txt").touch()
        state = self.state(step, mistake)
        options = plain_options.of_save(dice, path, is_alone=bool(alone), will_fail=bool(mistake))
        options |= alone
        if not alone and (is_async or dice.random() < 0.3):
            options["process_group"] = self.group
        if is_async:
            may_spawn = bool(PROGRAMS) and not (mistake or alone) and options.keys() == {
                "checkpoint_id", "planner", "process_group",
            }  # fmt: skip
            options |= plain_options.of_async_save(dice, dist.get_rank(), may_spawn=may_spawn)
        self.note(options)
        self.drawn.update({"used directory": path in self.saved, "in flight": bool(self.in_flight)})
        if is_async:
            self.begin(step, state, options)
        else:
            self.seen["save", step] = outcome(lambda: dcp.save(state, **options))
        if "use_collectives" in options:
            self.with_index_for_each_rank.add(path)
            self.remove_outdated_index(step, path)
        if not mistake and path not in self.saved:
            self.saved.append(path)

    def remove_outdated_index(self, step, path):
        """Stock would go on to load the new files by the old index. We remove it if it is ours."""
        self.wait_for_saves()
        outcomes = [self.seen.get((name, step), [None])[0] for name in ("save", "result")]
        index = path / ".metadata"
        is_mine = "returned" in outcomes and (dist.get_rank() == 0 or "alone" in path.name)
        if is_mine and index.exists() and index.read_bytes().endswith(pickle.STOP):
            index.unlink()
        dist.barrier()

    def begin(self, step, state, options):
        def call():
            response = dcp.async_save(state, **options)
            if hasattr(response, "staging_completion"):
                response.staging_completion.result()
            self.in_flight[step] = future = getattr(response, "upload_completion", response)
            if self.is_stock:
                future.exception()
            return type(response).__name__

        self.seen["async_save", step] = outcome(call)

    def wait_for_saves(self):
        for step in list(self.in_flight):
            self.seen["result", step] = outcome(self.in_flight.pop(step).result)
        dist.barrier()

    def come_to_rest(self, label):
        self.wait_for_saves()
        for number, path in enumerate(self.saved):
            if list(path.glob("*.metadata")):
                self.seen["listing", label, number] = listing(path)
        dist.barrier()


def is_alike(theirs, ours):
    if theirs and ours and theirs[0] == "listed":
        # We delete stale data files, and may put a record into one that stock leaves empty.
        return theirs[1] <= ours[1] | ours[2] <= theirs[1] | theirs[2]
    return ours == theirs


def test_callers_see_what_they_see_on_stock(tmp_path):
    count, kinds, drawn, differences = int(PROGRAMS or 9), Counter(), Counter(), []
    for world in (1, 2, 3):
        seeds = range(world - 1, count, 3)

        def play(side, seeds=seeds, world=world):
            def on_rank(_):
                group, is_stock = dist.new_group(), side == "stock"
                return [Program(n, tmp_path / f"{side}{n}", group, is_stock).play() for n in seeds]

            # These reach the process that async_save starts.
            env = {"MASTER_ADDR": "127.0.0.1", "NEMO_CKPT_FIX_DISABLE": "all" * (side == "stock")}
            return run(on_rank, world=world, patched=side != "stock", env=env, deadline=3600)

        for theirs, ours in zip(play("stock"), play("patched"), strict=True):
            for seed, (expected, _), (found, options) in zip(seeds, theirs, ours, strict=True):
                steps = dict.fromkeys([*expected, *found])
                pairs = [(seed, step, expected.get(step), found.get(step)) for step in steps]
                differences += [each for each in pairs if not is_alike(*each[2:])][:1]
                kinds.update(seen[0] for seen in found.values())
                drawn += options
    print(dict(kinds), dict(drawn))
    assert not differences, "\n".join(str(each)[:3000] for each in differences)
    assert kinds["returned"] > 2 * kinds["raised"] > 0 and kinds["listed"] > count
    assert min(drawn[name] for name in ("used directory", "in flight", "storage_writer")) >= 3


def test_the_programs_draw_every_option_that_this_torch_has():
    for kind, choices in plain_options.CHOICES.items():
        assert inspect.signature(kind).parameters.keys() - {"path"} <= choices.keys()
    drawn = {"state_dict", "process_group", "no_dist"}
    for dice in map(random.Random, range(100)):
        drawn.update(plain_options.of_save(dice, ROOT), plain_options.of_load(dice, ROOT))
        drawn.update(plain_options.of_async_save(dice, 0, may_spawn=True))
    for function in (dcp.save, dcp.async_save, dcp.load):
        assert inspect.signature(function).parameters.keys() <= drawn
