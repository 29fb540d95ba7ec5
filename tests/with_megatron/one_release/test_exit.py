import pytest

from rig import ROOT, inherited_path, mcore, python

SCRIPT = """
import sys
import torch.distributed as dist
from rig import faults, mcore
from nemo_ckpt_fix.demo import shims

shims.without_gpu()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mcore.save(mcore.state(1), {path!r})
hold, queue = faults.Hold({path!r}), mcore.new_queue()
request = mcore.request(mcore.state(2), {path!r})
request.add_finalize_fn(lambda: print("finalized"))
queue.schedule_async_request(request)
faults.wait_for(lambda: hold.held.value)
if not {stuck}:
    hold.release()
sys.exit(3)
"""


@pytest.mark.parametrize("stuck", [False, True])
def test_exit_with_a_save_in_flight(tmp_path, stuck):
    done = python(
        SCRIPT.format(path=str(tmp_path), stuck=stuck), *inherited_path(), ROOT / "tests",
        NEMO_CKPT_FIX_TIMEOUT="1" if stuck else "", GLOO_SOCKET_IFNAME="lo",
    )  # fmt: skip
    assert (done.returncode, "finalized" in done.stdout) == (3, not stuck), done.stderr
    assert ("gave up on the saves in flight" in done.stderr) == stuck
    (summary,) = [line for line in done.stderr.splitlines() if "summary: " in line]
    assert summary.startswith(f"[nemo_ckpt_fix] summary: saves={1 if stuck else 2} pause=")
    assert "it never happened" not in done.stderr
    assert mcore.reload(tmp_path, world=1) == (1 if stuck else 2)
