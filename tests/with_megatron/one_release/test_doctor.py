"""`doctor`, and what all the commands share."""

import json

import pytest

from nemo_ckpt_fix.cli.doctor import diagnose_nccl
from rig import ROOT, command, inherited_path, output, unknown_apex

GIB = 1 << 30


def findings(done):
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"])
    return report, {each["check"]: (each["result"], each["detail"]) for each in report["checks"]}


def test_a_good_node(tmp_path):
    pytest.importorskip("megatron")
    path = [ROOT / "patches", *inherited_path()]
    report, found = findings(
        command("doctor", tmp_path / "new/run", "--json", path=path, GLOO_SOCKET_IFNAME="lo")
    )
    assert report["ok"]
    assert {"python", "wrapt", "torch", "megatron-core"} <= set(report["versions"])
    assert found["dist_checkpointing"] == found["filesystem_async"] == ("ok", "fits")
    assert found["reader"] == found["plan_reuse"] == found["finish_at_exit"] == ("ok", "fits")
    assert "NEMO_CKPT_FIX_ENABLE=nccl_guard" in found["nccl_guard"][1]
    assert found["auto-load"] == ("ok", "active")
    assert "serves one node only" in found["gloo"][1]
    assert "GB free" in found["storage"][1]
    assert not list(tmp_path.iterdir())


def test_a_node_with_everything_wrong(tmp_path):
    (tmp_path / "sitecustomize.py").touch()
    (tmp_path / "megatron.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    done = command(
        "doctor", tmp_path / "sitecustomize.py/run", "--json", GLOO_SOCKET_IFNAME="nosuchif0",
        path=[unknown_apex(tmp_path), ROOT / "patches", ROOT], NEMO_CKPT_FIX_STRICT="1",
        CUDA_VISIBLE_DEVICES="",
    )  # fmt: skip
    _, found = findings(done)
    failed = {check: detail for check, (result, detail) in found.items() if result == "fail"}
    assert list(failed) == ["apex_state_dict", "dist_checkpointing", "auto-load", "gloo", "storage"]
    assert "has no _state_dict_v2" in failed["apex_state_dict"]
    assert f"hidden by {tmp_path}/sitecustomize.py" in failed["auto-load"]
    assert "libcudnn" in failed["dist_checkpointing"]
    assert "nosuchif0" in failed["gloo"]
    assert "Not a directory" in failed["storage"]


@pytest.mark.parametrize(
    ("free", "cure", "words"),
    [
        (80, {"NCCL_CUMEM_ENABLE": "0"}, "It starts with NCCL_CUMEM_ENABLE=0: set that"),
        (80, None, "retrying cannot help"),
        (1, None, "run this on an empty card"),
    ],
)
def test_what_is_concluded_when_nccl_does_not_start(free, cure, words):
    failure = {"error": "Failed to CUDA calloc", "free": free * GIB, "total": 80 * GIB}
    finding = diagnose_nccl(lambda lead: {"took": 0} if lead == cure else failure)
    assert finding.result == "FAIL"
    assert words in finding.detail


@pytest.mark.parametrize("name", ["demo", "doctor", "verify", "resume", "path"])
def test_help_and_wrong_usage(name):
    assert "--json" in output(command(name, "--help"))
    assert command(name, "--no-such-option").returncode == 2


def test_a_bad_setting_is_one_line():
    done = command("doctor", NEMO_CKPT_FIX_TIMEOUT="soon")
    assert done.returncode == 2
    assert done.stderr.startswith("nemo-ckpt-fix: NEMO_CKPT_FIX_TIMEOUT='soon': use a number")
