"""NeMo's own AutoResume and exp_manager, when the -last checkpoint is damaged."""

import math
import os
import shutil

import pytest

from nemo_ckpt_fix.format.layout import NOTE
from rig import answers, damage, launch, run, values
from rig.mcore import on_stock
from rig.real_nemo import APIS, fit, step_in, weights_in


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    run(lambda _: fit(path, "nemo2", 3, async_save=False) and None)
    return path


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def resume(folder, steps, api="nemo2", **more):
    """The first step that it trains, and whether its weights are right at the end."""

    def on_rank(rank):
        seen = []
        options = {"async_save": False, "resume": "auto", **more}
        model = fit(folder, api, steps, each_step=lambda t: seen.append(t.global_step), **options)
        return seen[0], bool(model.shard.eq(steps * (1 + rank)).all())

    return on_rank


def test_the_next_start_skips_what_a_load_has_proved_damaged(folder, tmp_path):
    for name in ("step=3-last", "step=3"):
        damage.zero(weights_in(folder / "checkpoints" / name), "shard")
    stock = shutil.copytree(folder, tmp_path / "stock")
    assert values(on_stock(resume(stock, 4), hang_after=20))[1] == (4, False)
    for _ in range(2):
        assert all("wrong CRC" in each.value for each in launch(resume(folder, 4)))
    outcomes = launch(resume(folder, 4))
    assert values(outcomes) == [(3, True)] * 2
    assert outcomes[0].log.count("RESUMING FROM STEP 2, AND LOSING 1 STEPS") == 1
    assert run(resume(folder, 5)) == [(5, True)] * 2
    assert run(lambda _: step_in(folder / "checkpoints/step=5-last"), patched=False) == [5, 5]


def test_a_note_stops_counting_once_the_checkpoint_is_repaired(folder, saved):
    last = weights_in(folder / "checkpoints/step=3-last")
    file = damage.cut(last)
    launch(resume(folder, 4))
    assert (last / NOTE).exists()
    shutil.copy2(saved / last.relative_to(folder) / file, last)
    outcomes = launch(resume(folder, 4))
    assert values(outcomes) == [(4, True)] * 2 and "RESUMING" not in outcomes[0].log


@pytest.mark.parametrize("api", APIS)
def test_default_names_with_averaged_twins_after_a_change_of_group(tmp_path, api):
    names = {"filename": "m--{loss:.0f}-{epoch}-{consumed_samples}", "save_top_k": 3}
    (folder := tmp_path / "run").mkdir()
    run(lambda _: fit(folder, api, 3, async_save=False, **names) and None)
    (last,) = folder.glob("checkpoints/*-last")
    shutil.copytree(last, f"{last}-EMA")
    shutil.rmtree(str(last).removesuffix("-last"))
    damage.zero(weights_in(last), "shard")
    stock = shutil.copytree(folder, tmp_path / "stock")
    assert values(on_stock(resume(stock, 4, api, **names), hang_after=20))[1] == (4, False)
    assert all("wrong CRC" in each.value for each in launch(resume(folder, 4, api, **names)))
    for path in folder.rglob("*"):
        os.chown(path, -1, os.getgid())  # As Kubernetes does at each mount.
    outcomes = launch(resume(folder, 4, api, **names))
    assert values(outcomes) == [(3, True)] * 2
    assert "RESUMING FROM SAMPLE 16, AND LOSING 8 SAMPLES" in outcomes[0].log


@pytest.fixture(scope="module", params=APIS)
def by_either(request, saved, tmp_path_factory):
    if request.param == "nemo2":
        return request.param, saved
    path = tmp_path_factory.mktemp("run")
    run(lambda _: fit(path, request.param, 3, async_save=False) and None)
    return request.param, path


def test_the_only_last_is_marked_unfinished(by_either, tmp_path):
    api, saved = by_either
    whole, cut = (shutil.copytree(saved, tmp_path / name) for name in ("whole", "cut"))
    for folder in (whole, cut):
        (folder / "checkpoints/step=3-last-unfinished").touch()
    damage.cut(weights_in(cut / "checkpoints/step=3-last"))
    assert "is unfinished" in on_stock(resume(whole, 4, api), hang_after=20)[0].value
    assert "is unfinished" in launch(resume(cut, 4, api))[0].value
    assert answers(whole) == [str(whole / "checkpoints/step=3-last")] * 2
    assert run(resume(whole, 4, api)) == [(4, True)] * 2


def test_of_two_lasts_the_seals_decide(by_either, tmp_path):
    api, saved = by_either
    folder = shutil.copytree(saved, tmp_path / "run")
    (folder / "checkpoints/step=2").rename(older := folder / "checkpoints/step=2-last")
    os.utime(older)  # As a copy may leave it.
    stock = shutil.copytree(folder, tmp_path / "stock")
    found = on_stock(resume(stock, 4, api), hang_after=20)[0].value
    assert found == (3, True) if api == "nemo2" else "Multiple checkpoints" in found
    assert answers(folder) == [str(folder / "checkpoints/step=3-last")] * 2
    assert run(resume(folder, 4, api)) == [(4, True)] * 2


def test_a_last_with_nan_is_passed_over(by_either, tmp_path):
    api, saved = by_either
    folder = shutil.copytree(saved, tmp_path / "run")

    def poison(trainer):
        trainer.lightning_module.weight.data.fill_(math.nan)

    options = {"async_save": False, "resume": "auto", "each_step": poison}
    run(lambda _: fit(folder, api, 4, **options) and None)
    shutil.rmtree(folder / "checkpoints/step=3-last", ignore_errors=True)
    stock = shutil.copytree(folder, tmp_path / "stock")
    assert values(on_stock(resume(stock, 5, api), hang_after=20))[0][0] == 5
    assert run(resume(folder, 5, api)) == [(4, True)] * 2
    assert run(lambda _: step_in(folder / "checkpoints/step=5-last"), patched=False) == [5, 5]


def test_whole_steps_and_no_last(folder):
    shutil.rmtree(folder / "checkpoints/step=3-last")
    outcomes = launch(resume(folder, 1))
    assert values(outcomes) == [(1, True)] * 2 and outcomes[0].log.count("NOT RESUMING FROM") == 1
