"""Times the look for NaN, over a state whose every tensor is a parameter."""

import json
import sys

import measure
import torch
from loads import on_ranks
from measure import medians, sharded, timed

from nemo_ckpt_fix.checkpoint import nan
from nemo_ckpt_fix.undo import collector_paused


def contend(shape, options, rank):
    values = {k: torch.nn.Parameter(v) for k, v in measure.tensors(shape, options["scale"]).items()}
    state = {"model": sharded(values, shape)}
    assert nan.search(state).proved == ""
    with collector_paused():  # As it is during a save.
        found = medians(lambda: {"look_ms": 1000 * timed(lambda: nan.search(state))}, options)
    values["t0"].data.view(-1)[-1] = torch.nan
    assert nan.search(state).proved == "t0"
    return found | {"tensors": len(values)}


if __name__ == "__main__":
    for shape in ("large", "many"):
        found = on_ranks(contend, shape, json.loads(sys.argv[1]))
        print("RESULT", json.dumps({shape: found}), flush=True)
