"""Generated programs, played stock and patched. Callers see the same, but for one short table."""

import functools
import os
import pickle
from collections import Counter

import torch
import torch.distributed as dist

from rig import ROOT, faults, launch, mcore, programs, values

#: The manual shows these.
OVERLAP = "Saves overlap, or a load meets a save in flight"
REPLACE = "The destination is not empty"
STRUCTURE = "The state's structure changes under cached plans"
ONE_RANK = "Only some ranks meet an error"
ARGUMENT = "`save` is given a state dict"
#: These are not compared here.
UNSEEN = (
    "An error is raised", "Megatron's save writes its data files",
    "The destination is a bucket, or has been used before and has no hard links",
    "A save has fewer data files than the one that it replaces", "A save or load succeeds",
    "`.metadata` and `common.pt`", "From 0.19, a `common.pt` lies in the directory",
    "A checkpoint is damaged",
    "`--ckpt-step` names a step older than a non-persistent one",
    "A job exits with a save in flight",
)  # fmt: skip
INTENDED = (OVERLAP, REPLACE, STRUCTURE, ONE_RANK, ARGUMENT, *UNSEEN)


def broadcast_any_dtype(broadcast, tensor, *args, **kwargs):
    """As NCCL can, and gloo cannot."""
    if not (tensor.is_complex() or "float8" in str(tensor.dtype)):
        return broadcast(tensor, *args, **kwargs)
    dense = tensor.contiguous()
    if work := broadcast(dense.view(-1).view(torch.uint8), *args, **kwargs):
        work.wait()
    tensor.copy_(dense)
    return work


def play(program, folder, patched):
    """For each rank, what it saw of each step. Stock stops at its first error, if it has peers."""
    folder.mkdir()

    def on_rank(rank):
        mcore.pretend_cuda_is_the_cpu()
        if not patched:
            dist.broadcast = functools.partial(broadcast_any_dtype, dist.broadcast)
        player = programs.Player(program, folder)
        for number in range(len(program.steps)):
            seen = player.play(number)
            if "gloo/transport" in seen.get("message", ""):
                return  # It hung until its peers were killed.
            (folder / f"part{rank}").write_bytes(pickle.dumps(seen))
            (folder / f"part{rank}").rename(folder / f"seen{rank}.{number}")
            if "raised" in seen and not patched and program.world > 1:
                return
            faults.wait_for(lambda n=number: len(list(folder.glob(f"seen*.{n}"))) == program.world)

    if patched:
        values(launch(on_rank, world=program.world))
    else:
        mcore.on_stock(on_rank, world=program.world, hang_after=1, deadline=40)
    files = (sorted(folder.glob(f"seen{rank}.*"), key=step_of) for rank in range(program.world))
    return [[pickle.loads(file.read_bytes()) for file in own] for own in files]


def step_of(file):
    return int(file.suffix[1:])


def parting(program):
    """The first step from which stock is no guide, and why."""
    in_flight, used, structures = set(), set(), set()
    for number, step in enumerate(program.steps):
        if step.verb == "finalize":
            in_flight.clear()
        if step.directory in in_flight or (step.verb == "save" and in_flight):
            return number, OVERLAP
        if step.verb != "save":
            continue
        # Later releases overwrite in place, which is safe unless the save fails.
        if step.directory in used and (mcore.MINOR <= 11 or step.mistake or step.mode == "later"):
            return number, REPLACE
        structures.add((step.size, step.mistake, step.parts))
        if "cached" in program.strategy and len(structures) > 1:
            return number, STRUCTURE
        used.add(step.directory)
        in_flight |= {step.directory} if step.mode == "later" else set()
    return len(program.steps), None


def compare(program, stock, patched, counts):
    end, why = parting(program)
    for number, step in enumerate(program.steps[:end]):
        theirs = [own[number] if number < len(own) else {} for own in stock]
        failed = any("raised" in each for each in theirs)
        counts["steps"] += 1
        counts["steps that raise"] += failed
        for rank, expected in enumerate(theirs):
            found, where = patched[rank][number], f"rank {rank}, step {number}: {step}"
            if "raised" in expected:
                missing = set(expected["raised"]) - set(found.get("raised", ()))
                assert not missing, (where, expected["message"], found.get("message"))
                assert step.verb in programs.QUERIES or "CheckpointError" in found["raised"], where
            elif failed and "raised" in found:
                assert "CheckpointError" in found["raised"], where
                counts[ONE_RANK] += 1
            else:
                assert "raised" not in found, (where, found)
                assert found.get("returned") == expected.get("returned"), where
                if step.verb == "save":
                    assert found["argument"] == found["argument before"], where
                    counts[ARGUMENT] += expected["argument"] != expected["argument before"]
                # On CPU, upstream leaves such a replica's own tensor uninitialized.
                elif not (step.parallel and step.target == "hollow"):
                    assert found.get("argument") == expected.get("argument"), where
        # What a failed save leaves differs too, and stock's peers may be lost in a collective.
        if failed and (program.world > 1 or step.verb in ("save", "finalize")):
            return
    counts.update(filter(None, [why]))


def check_values(program, patched, folder):
    """Past the parting too: stock loads from each directory the last save that succeeded there."""
    last = {}
    for number, step in enumerate(program.steps):
        if step.verb == "save" and "raised" not in patched[0][number]:
            last[step.directory] = number, step

    def reload(rank):
        for name, (number, step) in last.items():
            if step.mistake is None:
                loaded = mcore.dc.load(programs.build(program, step, 0), str(folder / name))
                saved = programs.build(program, step, number + 1)["e0"].data
                assert programs.describe(loaded["e0"]) == programs.describe(saved), name
                if "own" in loaded:
                    right = (torch.arange(8.0) * (number + 1)).chunk(len(step.parts))
                    assert all(map(torch.equal, loaded["own"], map(right.__getitem__, step.parts)))

    values(launch(reload, world=program.world, patched=False))


def test_callers_see_what_they_see_on_stock(tmp_path):
    counts = Counter()
    first = 100 * mcore.MINOR  # Each release gets programs of its own.
    for seed in range(first, first + int(os.environ.get("DIFFERENTIAL_PROGRAMS", "5"))):
        program, folder = programs.generate(seed), tmp_path / str(seed)
        stock = play(program, tmp_path / f"stock{seed}", patched=False)
        patched = play(program, folder, patched=True)
        try:
            compare(program, stock, patched, counts)
            check_values(program, patched, folder)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {program}") from error
    print(dict(counts))
    assert counts["steps"] >= 5


def test_the_manual_shows_the_intended_differences():
    manual = (ROOT / "docs/guarantees.md").read_text()
    table = manual.partition("## Differences from stock")[2].partition("\n## ")[0]
    rows = [line.split("|")[1].strip() for line in table.splitlines() if line.startswith("| ")]
    assert rows[1:] == list(INTENDED)
