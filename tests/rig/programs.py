"""Seeded programs of saves and loads, with mistakes among them, and a rank that plays one."""

import dataclasses
import hashlib
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist

from rig import mcore
from rig.mcore import MINOR, ShardedTensor, dc

DTYPES = (
    torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8,
    torch.uint8, torch.bool, torch.complex64, torch.float8_e4m3fn,
)  # fmt: skip
KINDS = (
    "sharded", "replicated", "stacked", "flattened", "factory", "object", "replicated object",
    "common", "common tensor", "local",
)  # fmt: skip
SAVE_MISTAKES = ("overlap", "hole", "factory raises", "unpicklable", "no directory", "other dtype")
LOAD_MISTAKES = ("extra key", "other shape", "no directory", "factory raises", "hole")
QUERIES = (
    "check_is_distributed_checkpoint", "load_common_state_dict", "load_tensors_metadata",
    "load_plain_tensors",
)  # fmt: skip


@dataclass(frozen=True)
class Entry:
    key: str
    kind: str
    dtype: torch.dtype
    shape: tuple
    layout: str
    #: "top", or the kind of container that it is in.
    place: str


@dataclass(frozen=True)
class Step:
    verb: str
    directory: str
    #: Which entries the state has, counted from the first.
    size: int
    mistake: str | None = None
    #: For a save: "sync", "async", or "later" to finalize it after the next step.
    mode: str = "sync"
    validate: bool = True
    #: For a load: "hollow" has no data, and "cast" another dtype.
    target: str = "plain"
    strict: str = "assume_ok_unexpected"
    parallel: bool = False
    #: How the last rank cuts a tensor of its own: into these parts, in this order.
    parts: tuple = (0,)


@dataclass(frozen=True)
class Program:
    world: int
    strategy: str
    entries: tuple
    steps: tuple


def generate(seed):
    dice = random.Random(seed)
    kinds = ["sharded", *dice.choices(KINDS, k=dice.randint(2, 7))]
    entries = []
    for index, kind in enumerate(kinds):
        shape = (2 * dice.randint(1, 3), *dice.choices([1, 2, 3, 40], k=dice.randint(0, 2)))
        layout = dice.choice(["dense", "dense", "transposed", "every other", "part of a buffer"])
        place = dice.choice(["top", "dict", "list"]) if index else "top"
        entries.append(Entry(f"e{index}", kind, dice.choice(DTYPES), shape, layout, place))
    steps, sizes = [], {}
    for number in range(dice.randint(4, 8)):
        verb = dice.choice(["save", "save", "load", "load", dice.choice(QUERIES)])
        wrong, validate = dice.random() < 0.15, dice.random() < 0.8
        if verb == "save" or not sizes:
            name = dice.choice(list(sizes)) if sizes and dice.random() < 0.15 else str(number)
            sizes[name] = len(entries) - (dice.random() < 0.1)
            mistake = dice.choice(SAVE_MISTAKES) if wrong else None
            mode = dice.choice(["sync", "sync", "async", "later"])
            steps.append(Step("save", name, sizes[name], mistake, mode, validate or wrong))
            parts = random.Random(f"{seed}/{number}").choice([(0,), (0,), (0, 1), (1, 0)])
            steps[-1] = dataclasses.replace(steps[-1], parts=parts)
            continue
        name = dice.choice(list(sizes))
        steps.append(
            Step(
                verb, name, dice.randint(max(sizes[name] - 1, 1), sizes[name]),
                dice.choice(LOAD_MISTAKES) if wrong else None, validate=validate,
                target=dice.choice(["plain", "plain", "hollow", "cast"]),
                strict=dice.choice(["assume_ok_unexpected", "log_all", "return_all", "raise_all"]),
                parallel=dice.random() < 0.3,
            )
        )  # fmt: skip
    for number in reversed(range(len(steps))):
        if steps[number].mode == "later":
            steps.insert(number + 2, Step("finalize", "", 0))
    # So that every program ends by comparing values.
    steps += [Step("load", name, size) for name, size in sizes.items()]
    strategy = dice.choice(["default", "own", "cached", "parallel", "cached and parallel"])
    return Program(dice.choice([1, 2, 2, 3]), strategy, tuple(entries), tuple(steps))


class Refusal(ValueError):
    pass


def _tensor(entry, version, owner, dtype=None):
    """Small whole numbers, which every dtype holds exactly."""
    seed = version * 1000 + int(entry.key[1:]) * 10 + owner
    values = torch.randint(0, 8, entry.shape, generator=torch.Generator().manual_seed(seed))
    values = (values * bool(version)).to(entry.dtype).to(dtype or entry.dtype)
    rows, *rest = entry.shape
    if entry.layout == "transposed":
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    room = torch.zeros(2 * rows, *rest, dtype=values.dtype)
    places = {"dense": values, "every other": room[::2], "part of a buffer": room[1 : rows + 1]}
    return places[entry.layout].copy_(values)


def _value(entry, version, step):
    rank, world, key = dist.get_rank(), dist.get_world_size(), entry.key
    mistake = step.mistake if key == "e0" else None
    dtype = torch.float64 if step.target == "cast" and not entry.dtype.is_complex else None
    if mistake == "other dtype" and rank:
        dtype = torch.int32
    if mistake == "other shape":
        entry = dataclasses.replace(entry, shape=(entry.shape[0] + 1, *entry.shape[1:]))
    own, shared = _tensor(entry, version, rank, dtype), _tensor(entry, version, 0, dtype)
    offset = {"overlap": (0, 0, world + 1), "hole": (0, rank, world + 1)}.get(
        mistake, (0, rank, world)
    )

    def shard(key, data, *offsets, **options):
        made = ShardedTensor.from_rank_offsets(key, data, *offsets, **options)
        return made.without_data() if step.target == "hollow" else made

    def split(key, data, replica_id, *_):
        if mistake == "factory raises":
            raise Refusal(key)
        halves = enumerate(data.chunk(2))
        return [
            ShardedTensor.from_rank_offsets(key, half, (0, i * world + rank, 2 * world))
            for i, half in halves
        ]

    def join(halves):
        return torch.cat([half.to(torch.complex128) for half in halves])

    kind = "factory" if mistake == "factory raises" else entry.kind
    if kind == "flattened" and 8 <= MINOR <= 15:
        whole = slice(0, own.numel())
        return ShardedTensor.from_rank_offsets_flat(
            key, own.flatten().contiguous(), entry.shape, offset, flattened_range=whole
        )
    local = getattr(dc.mapping, "LocalNonpersistentObject", None)
    return {
        "replicated": lambda: shard(key, shared, replica_id=rank),
        "stacked": lambda: [
            shard(key, _tensor(entry, version * (layer + 1), rank, dtype), (0, layer, 3),
                  (1, rank, world), prepend_axis_num=1)
            for layer in range(3)
        ],
        "factory": lambda: dc.mapping.ShardedTensorFactory(key, own, split, join),
        "object": lambda: dc.mapping.ShardedObject(key, [version, own], (world,), (rank,)),
        "replicated object": lambda: dc.mapping.ShardedObject(key, version, (1,), (0,), rank),
        "common": lambda: {"version": version},
        "common tensor": lambda: shared.to(torch.complex64),
        "local": lambda: (local or dc.mapping.LocalNonpersitentObject)(rank),
    }.get(kind, lambda: shard(key, own, offset))()  # fmt: skip


def build(program, step, version):
    """The state of that version. Version 0 is all zeros, to load into."""
    state = {}
    for entry in program.entries[: step.size]:
        value = _value(entry, version, step)
        wrapped = {"top": value, "dict": {"inner": value}, "list": [value]}
        state[entry.key] = wrapped[entry.place]
    rank, world = dist.get_rank(), dist.get_world_size()
    if rank == world - 1:
        pieces = (torch.arange(8.0) * version).chunk(len(step.parts))
        state["own"] = [
            ShardedTensor.from_rank_offsets("own", pieces[each], (0, each, len(pieces)))
            for each in step.parts
        ]
    if step.mistake == "extra key":
        state["extra"] = ShardedTensor.from_rank_offsets("extra", torch.ones(2), (0, rank, world))
    if step.mistake == "unpicklable":
        state["code"] = dc.mapping.ShardedObject("code", lambda: None, (world,), (rank,))
    return state


def describe(value):
    """Something that is equal if the values are, and can cross processes."""
    if isinstance(value, torch.Tensor):
        numbers = [] if value.is_meta else value.to(torch.complex128).flatten().tolist()
        return str(value.dtype), tuple(value.shape), hashlib.sha1(str(numbers).encode()).hexdigest()
    if isinstance(value, dict):
        return {str(key): describe(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [describe(each) for each in value]
    if isinstance(value, set):
        return sorted(map(str, value))
    if callable(value):
        return "function"
    return (type(value).__name__, describe(vars(value))) if hasattr(value, "__dict__") else value


class Player:
    def __init__(self, program, folder):
        self.program, self.folder, self._queue = program, folder, mcore.new_queue("temporal")
        cached = "cached" in program.strategy and mcore.CACHES_PLANS
        strategy = mcore.strategy(**{"cached_metadata": True} if cached else {})
        if "parallel" in program.strategy:
            parallel = mcore.fully_parallel.FullyParallelSaveStrategyWrapper
            strategy = parallel(strategy, None, cached)
        self.strategy = None if program.strategy == "default" else strategy

    def play(self, number):
        """What a caller sees of one step."""
        step = self.program.steps[number]
        path = self.folder / ("absent" if step.mistake == "no directory" else step.directory)
        state = build(self.program, step, number + 1 if step.verb == "save" else 0)
        seen = {"argument before": describe(state)}
        try:
            if step.verb == "finalize":
                self._queue.maybe_finalize_async_calls(blocking=True)
            else:
                seen["returned"] = describe(self._call(step, state, path))
                seen["argument"] = describe(state)
        except BaseException as error:
            seen["raised"] = [kind.__name__ for kind in type(error).__mro__]
            seen["message"] = str(error)[-300:]
        return seen

    def _call(self, step, state, path):
        if step.verb in QUERIES:
            return getattr(dc, step.verb)(str(path))
        options = {"validate_access_integrity": step.validate}
        if step.verb == "load":
            base = dc.strategies.torch.TorchDistLoadShardedStrategy()
            parallel = mcore.fully_parallel.FullyParallelLoadStrategyWrapper
            options |= {"strict": step.strict} if MINOR >= 8 else {}
            return dc.load(state, str(path), parallel(base) if step.parallel else None, **options)
        mcore.folders(self.folder, step.directory)
        options["sharded_strategy"] = self.strategy
        if step.mode != "later":
            return mcore.save(state, path, "sync" if step.mode == "sync" else "temporal", **options)
        self._queue.schedule_async_request(mcore.request(state, path, "temporal", **options))
        return None
