import re

import pytest

from nemo_ckpt_fix import SettingsError, settings
from nemo_ckpt_fix.fixes import catalog
from rig import ROOT


def read(**values):
    return settings.read({settings.PREFIX + name: text for name, text in values.items()})


@pytest.mark.parametrize("text", ["1", "true", "True", " YES ", "on", '"1"', "1\r"])
def test_ways_to_say_yes(text):
    assert read(STRICT=text).strict is True


@pytest.mark.parametrize("text", ["0", "False", " no", "OFF", "'0'"])
def test_ways_to_say_no(text):
    assert read(OVERWRITE=text).overwrite is False


def test_an_empty_value_is_the_default():
    assert read(TIMEOUT="", OVERWRITE=" ", DISABLE="") == settings.Settings()


def test_names_in_any_case():
    assert settings.read({"nemo_ckpt_fix_Retries": " 5 "}).retries == 5


@pytest.mark.parametrize(
    "text", ["apex_state_dict,filesystem_async", " Filesystem-Async , APEX_STATE_DICT,"]
)
def test_ways_to_list_fixes(text):
    left_out = catalog.chosen(read()) - catalog.chosen(read(DISABLE=text))
    assert left_out == {"apex_state_dict", "filesystem_async"}


def test_the_guard_is_off_unless_enabled_and_disabling_wins():
    assert "nccl_guard" not in catalog.chosen(read())
    assert "nccl_guard" in catalog.chosen(read(ENABLE="nccl_guard"))
    assert catalog.chosen(read(ENABLE="nccl_guard", DISABLE="ALL")) == set()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("STRICT", "maybe"),
        ("TIMEOUT", "10m"),
        ("TIMEOUT", "nan"),
        ("RETRIES", "-1"),
        ("FILES", "1.5"),
    ],
)
def test_a_bad_value_is_named(name, text):
    with pytest.raises(SettingsError, match=f"NEMO_CKPT_FIX_{name}='{text}': use "):
        read(**{name: text})


def test_a_misspelt_fix_is_named():
    with pytest.raises(SettingsError, match=r"DISABLE.*'apex_statedict'.*mean apex_state_dict"):
        catalog.chosen(read(DISABLE="apex_statedict"))


def test_a_misspelt_setting_warns_or_in_strict_mode_raises(logged):
    assert read(TIMOUT="5") == settings.Settings()
    assert "NEMO_CKPT_FIX_TIMOUT is not a setting. Did you mean TIMEOUT?" in logged[0]
    with pytest.raises(SettingsError, match="TIMOUT"):
        read(TIMOUT="5", STRICT="1")


def test_back_off_doubles_up_to_a_bound():
    assert [read().pause(retry) for retry in (0, 1, 2, 10**6)] == [0.5, 1, 2, 30]


def test_the_manual_lists_every_setting_and_no_other():
    listed = re.findall(r"^\| `([A-Z_]+)` ", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    known = [name.removeprefix(settings.PREFIX) for name, *_ in read().listed()]
    assert sorted(listed) == sorted(known)
