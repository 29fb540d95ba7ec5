"""Imports run down the layers, only fixes/ reads the context, and the catalog's names exist."""

import ast
import importlib
import importlib.util

import pytest

from nemo_ckpt_fix.fixes import catalog
from rig import ROOT

LAYERS = (
    "cli", "demo", "fixes", "patching", "checkpoint", "distributed", "transfer", "runs", "storage",
    "format",
)  # fmt: skip
UPSTREAM = {"megatron", "apex", "nemo", "nvidia_resiliency_ext"}


def imported_by(layer):
    found = set()
    for path in (ROOT / "nemo_ckpt_fix" / layer).rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                found |= {f"{source}.{each.name}" for each in node.names}
    return {name.removeprefix("nemo_ckpt_fix.").partition(".")[0] for name in found}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(layer):
    forbidden = set(LAYERS[: LAYERS.index(layer)])
    forbidden |= UPSTREAM if "fixes" in forbidden else set()
    forbidden |= {"torch"} if layer in ("patching", "runs", "storage", "format") else set()
    forbidden |= {"transfer", "storage", "format"} if layer == "distributed" else set()
    assert imported_by(layer) and not imported_by(layer) & forbidden


def files_that_mention(*words):
    package = ROOT / "nemo_ckpt_fix"
    found = (path for path in package.rglob("*.py") if any(w in path.read_text() for w in words))
    return {str(path.relative_to(package)) for path in found}


def test_only_the_fixes_read_the_context():
    assert {name.partition("/")[0] for name in files_that_mention("context.get(")} == {"fixes"}
    # Lock-step itself has to find its attempt from within torch's collectives.
    readers = {name.partition("/")[0] for name in files_that_mention("current_attempt(")}
    assert readers == {"fixes", "distributed"}


def test_no_other_state_travels_unseen():
    assert files_that_mention("ContextVar(", "threading.local") == {
        "fixes/context.py",
        "distributed/attempt.py",  # The attempt.
        "log.py",  # The id that events carry.
        "undo.py",  # What has to be undone after an interrupt.
    }


@pytest.mark.parametrize("hook", catalog.HOOKS, ids=lambda hook: hook.module[-24:])
def test_a_hook_names_a_patch_that_has_wrappers(hook):
    targets = hook.load_patch().targets
    assert hook.fix in catalog.FIXES
    assert targets and all(callable(target.ours) for target in targets)
