"""Times saves and loads by two CPU ranks, each on its own client of a GlusterFS volume."""

import json
import sys
from functools import partial
from pathlib import Path

import measure
import torch.distributed as dist

from rig import gluster, mcore, run

#: Elements in each of a rank's four tensors.
SIZES = {"tiny": 1000, "256 MB": 8_000_000}


def time_all(paths, size, options, rank):
    mcore.fork_the_manager()
    shape, names = {"tensors": 4, "size": size}, iter(range(1000))

    def together(call):
        dist.barrier()
        return measure.timed(lambda: (call(), dist.barrier()))

    def once():
        path = paths[rank] / str(next(names))
        if rank == 0:
            path.mkdir()
        first, second = mcore.state(1, **shape), mcore.state(2, **shape)
        return {
            "save": together(lambda: mcore.save(first, path)),
            "save over it": together(lambda: mcore.save(second, path)),
            "load": together(lambda: mcore.loaded_step(path, **shape)),
        }

    once()
    found = measure.medians(once, options | {"seconds": float("inf")})
    assert mcore.loaded_step(paths[rank] / "0", **shape) == 2
    return found


def main(options):
    with measure.scratch(options["disk"]) as folder, gluster.volume(Path(folder)) as mounts:
        for name, size in SIZES.items():
            for side in ("stock", "patched"):
                paths = [mount / f"{name} {side}" for mount in mounts]
                paths[0].mkdir()
                on_rank = partial(time_all, paths, size, options)
                found = run(on_rank, patched=side == "patched", deadline=600)[0]
                print("RESULT", json.dumps({f"{name}, {side}": found}), flush=True)


if __name__ == "__main__":
    if gluster.IS_AVAILABLE:
        main(json.loads(sys.argv[1]))
    else:
        print(f"gluster: {gluster.NEEDS}", file=sys.stderr)
