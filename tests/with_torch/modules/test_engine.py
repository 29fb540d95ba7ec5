"""Hooks, gates, aliases and undoing, on a small module that stands for any upstream."""

import importlib
import pickle
import sys
from types import SimpleNamespace

import pytest
import wrapt

from nemo_ckpt_fix import PatchError
from nemo_ckpt_fix.patching.engine import Engine, Hook
from nemo_ckpt_fix.patching.patch import Patch, wraps

SOURCES = {
    "upstream": "def save(path):\n    return [path]\n",
    "caller": "from upstream import save\n",
}


@pytest.fixture
def engine_for(tmp_path, monkeypatch):
    for name, source in SOURCES.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    made = []

    def make(parameters="path", needed=("save",)):
        patch = Patch()
        for name in (*needed, "only_in_some"):
            declare = wraps(name, patch, optional=name not in needed, parameters=parameters)
            declare(lambda call: [*call.run(), "ours"])
        monkeypatch.setitem(sys.modules, "adapter", SimpleNamespace(PATCH=patch))
        made.append(Engine([Hook("fix", "upstream", "adapter:PATCH")]))
        return made[-1]

    yield make
    for engine in made:
        engine.uninstall()
    for name in SOURCES:
        sys.modules.pop(name, None)
        wrapt.importer._post_import_hooks.pop(name, None)


def install(engine, strict=False):
    engine.install(frozenset({"fix"}), strict)
    return engine


@pytest.mark.parametrize("imported_first", [False, True])
def test_once_in_any_order_and_through_aliases(engine_for, imported_first):
    if imported_first:
        importlib.import_module("caller")
    engine = install(install(engine_for()))
    assert engine.status()["fix"].state == ("applied" if imported_first else "waiting")
    caller = importlib.import_module("caller")
    for _ in range(2):
        assert install(engine).status()["fix"].state == "applied"
        assert caller.save("a") == sys.modules["upstream"].save("a") == ["a", "ours"]
        assert pickle.loads(pickle.dumps(caller.save)) is caller.save
        engine.uninstall()
        assert (caller.save("a"), engine.status()["fix"].state) == (["a"], "disabled")


def test_a_module_that_is_imported_anew_is_not_called_patched_until_it_is(engine_for):
    engine = install(engine_for())
    importlib.import_module("upstream")
    del sys.modules["upstream"]
    again = importlib.import_module("upstream")
    assert (again.save("a"), engine.status()["fix"].state) == (["a"], "waiting")
    assert install(engine).status()["fix"].state == "applied"
    assert again.save("a") == ["a", "ours"]


def test_installing_while_a_module_is_unloaded_hooks_it_or_says_what_to_do(engine_for, logged):
    engine = install(engine_for())
    importlib.import_module("upstream")
    del sys.modules["upstream"]
    install(engine)
    again = importlib.import_module("upstream")
    if wrapt.__version__.startswith("1.14"):
        assert "upstream was unloaded; call install() again after importing it" in logged
        install(engine)
    assert again.save("a") == ["a", "ours"]


def test_a_hook_that_fires_after_uninstall_does_nothing(engine_for):
    install(engine_for()).uninstall()
    assert importlib.import_module("caller").save("a") == ["a"]


def test_another_tools_wrapper_outlives_ours(engine_for):
    upstream = importlib.import_module("upstream")
    engine = install(engine_for())
    ours = upstream.save
    upstream.save = lambda path: [*ours(path), "theirs"]
    assert upstream.save("a") == ["a", "ours", "theirs"]
    engine.uninstall()
    assert upstream.save("a") == ["a", "theirs"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"parameters": "directory"}, "save() has no directory"),
        ({"needed": ("save", "load")}, "it has no load"),
    ],
)
def test_what_does_not_fit_is_left_whole_and_said_so(engine_for, logged, options, reason):
    engine = install(engine_for(**options))
    assert importlib.import_module("caller").save("a") == ["a"]
    assert str(engine.status()["fix"]) == f"skipped (upstream: {reason})"
    assert logged[0] == f"fix does not fit and leaves upstream alone: {reason}"
    with pytest.raises(PatchError, match="STRICT"):
        install(engine_for(**options), strict=True)
