"""`verify` on what is no sealed checkpoint: it says what it has checked, and what it has not."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

from nemo_ckpt_fix import cli
from rig import answers, damage, plain, run, values, verified, verify
from rig.plain import loaded_step, on_stock, save, state

WEIGHTS = {"w": torch.arange(300_000.0)}


def printed(capsys, path):
    code = cli.main(["verify", str(path)])
    return code, capsys.readouterr().out


def test_safetensors_outside_a_run_are_ok_but_listed_as_unchecked(tmp_path, capsys):
    library = pytest.importorskip("safetensors.torch")
    (folder := tmp_path / "export").mkdir()
    library.save_file(WEIGHTS, file := folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    for path, names in ((file, ""), (folder, "config.json, "), (tmp_path, "config.json, ")):
        code, text = printed(capsys, path)
        assert code == 0 and text.startswith("ok ") and "0 records" not in text
        assert f"not checked: {names}model.safetensors\n" in text
    assert library.load_file(file)["w"].equal(WEIGHTS["w"])
    damage.cut_file(file)
    assert [verify(each).verdict for each in (file, folder)] == ["damaged"] * 2
    with pytest.raises(Exception, match=r"incomplete metadata|MetadataIncompleteBuffer"):
        library.load_file(file)


@pytest.mark.parametrize("name", ["model.pt", "last.ckpt", "pytorch_model.bin", "weights"])
def test_a_file_of_torch_save_is_checked_by_its_own_checksums(tmp_path, name):
    torch.save(WEIGHTS, file := tmp_path / name)
    assert (verify(file).verdict, verify(file).checked_files) == ("whole", [name])
    assert verified(file).newest_good == str(file)
    assert torch.load(file)["w"].equal(WEIGHTS["w"])
    damage.zero_file(file)
    assert not torch.load(file)["w"].equal(WEIGHTS["w"])
    assert verify(file).verdict == "damaged" and verified(file, "--quick").ok
    assert name == "weights" or verify(tmp_path).verdict == "damaged"


def test_a_file_of_another_kind_is_unknown(tmp_path):
    run(lambda _: save(state(1), tmp_path))
    (tmp_path / "notes.pt").write_text("These are no weights.")
    for name in ("notes.pt", "__0_0.distcp"):
        assert (verify(tmp_path / name).verdict, verify(tmp_path / name).ok) == ("unknown", False)
    assert (verify(tmp_path).verdict, verify(tmp_path).unchecked_files) == ("whole", ["notes.pt"])
    assert plain.reload(tmp_path) == 1


@pytest.mark.parametrize("patched", [False, True], ids=["unsealed", "sealed"])
@pytest.mark.parametrize("content", ['{"step": 1}', "[1, 2]", ""])
def test_a_trainers_own_metadata_json_is_no_marker(tmp_path, patched, content):
    run(lambda _: save(state(1), tmp_path), patched=patched)
    (tmp_path / "metadata.json").write_text(content)
    found = verify(tmp_path)
    assert (found.verdict, found.sealed, found.records) == ("whole", patched, 7)
    assert found.unchecked_files == ["metadata.json"] and plain.reload(tmp_path) == 1
    damage.zero(tmp_path)
    assert verify(tmp_path).verdict == "damaged"


@pytest.mark.skipif(not plain.takes(dcp.save, "use_collectives"), reason="needs a newer torch")
def test_a_checkpoint_with_an_index_for_each_rank_is_checked(tmp_path):
    run(lambda _: save(state(1), tmp_path, use_collectives=False))
    found = verify(tmp_path)
    assert (found.verdict, found.records, found.unchecked_files) == ("whole", 8, [])
    assert values(on_stock(lambda _: loaded_step(tmp_path))) == [1, 1]
    damage.zero_file(tmp_path / "__1_0.distcp")
    assert verify(tmp_path).problems[0]["file"] == "__1_0.distcp"
    (tmp_path / "__1.metadata").unlink()
    assert verify(tmp_path).unchecked_files == ["__1_0.distcp"]


def test_a_step_of_torch_save_files_names_them(tmp_path, capsys, monkeypatch):
    for number in (1, 2):
        (step := tmp_path / f"checkpoint-{number}").mkdir()
        for name in ("pytorch_model.bin", "optimizer.pt"):
            torch.save(WEIGHTS, step / name)
        (step / "trainer_state.json").write_text(json.dumps({"global_step": number}))
    code, text = printed(capsys, tmp_path)
    assert code == 0 and "0 records" not in text
    assert (
        f"{step}  (checked optimizer.pt, pytorch_model.bin)\n       not checked: trainer_s" in text
    )
    (tmp_path / "best").symlink_to(step.name)
    monkeypatch.chdir(step)
    assert [len(verified(each).checkpoints) for each in (tmp_path, "../best", ".")] == [2, 1, 1]
    damage.zero_file(step / "optimizer.pt")
    assert not any(verified(each).ok for each in (tmp_path, "../best", "."))
    assert not torch.load(step / "optimizer.pt")["w"].equal(WEIGHTS["w"])
    assert answers(tmp_path) == [str(tmp_path / "checkpoint-1")] * 2


@pytest.mark.parametrize("form", ["epoch_0_step_{}", "my_step_{}_of_9"])
def test_a_part_of_a_step_is_never_the_newest_good_checkpoint(tmp_path, form):
    older, newer = (tmp_path / form.format(number) for number in (1, 2))
    parts = [step / part for step in (older, newer) for part in ("model", "optim")]
    run(lambda _: [save(state(1), each) for each in parts])
    (newer / "config.yaml").touch()
    assert verified(tmp_path).newest_good == verified(newer).newest_good == str(newer)
    damage.zero(newer / "model")
    assert plain.reload(newer / "model") == "mixed"
    assert (verified(tmp_path).newest_good, verified(newer).newest_good) == (str(older), None)
    assert str(newer) not in [each["path"] for each in verified(newer).checkpoints if each["ok"]]
    assert verified(newer / "optim").ok and verified(newer / "optim").newest_good is None
