"""Applies each patch when its module is imported, and keeps their state. Knows no fix."""

import builtins
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import wrapt

from ..errors import GateError, PatchError
from ..log import logger, rank
from ..version import __version__
from .ledger import Ledger


@dataclass(frozen=True, eq=False)
class Patch:
    """The changes to one upstream module. All of them are made, or none."""

    fix: str
    module: str
    #: Our module that holds the gate and the wrappers. It is imported only after `module`.
    adapter: str
    #: A function of the upstream module that raises GateError.
    #: None if each of the targets is optional.
    gate: str | None
    #: Attribute of `module` -> wrapper. A final "?" marks one that only some releases have.
    targets: Mapping[str, str]


@dataclass(frozen=True)
class FixStatus:
    state: Literal["applied", "waiting", "skipped", "disabled"]
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.state} ({self.reason})" if self.reason else self.state


class Engine:
    def __init__(self, patches: Sequence[Patch]) -> None:
        self.installed = False
        self._patches = patches
        self._chosen: frozenset[str] = frozenset()
        self._strict = False
        self._announced = False
        self._ledger = Ledger()
        self._hooked: set[str] = set()
        #: Why a patch was skipped, or "" if it was applied. Absent while it waits.
        self._outcomes: dict[Patch, str] = {}
        self._modules: dict[Patch, ModuleType] = {}

    def install(self, chosen: frozenset[str], strict: bool) -> None:
        self.installed, self._chosen, self._strict = True, chosen, strict
        self._forget_replaced()
        for name in {patch.module for patch in self._waiting()}:
            if name not in sys.modules and name not in self._hooked:
                self._hook(name)
            elif name in sys.modules and not _finished(name):
                logger.warning(
                    "%s is in the middle of its import; if status() says that its fix still"
                    " waits, call install() again, or import nemo_ckpt_fix earlier", name,
                )  # fmt: skip
        self._apply_ready()

    def uninstall(self) -> None:
        # wrapt cannot unregister a hook. Ours find nothing waiting from here on.
        self.installed, self._chosen, self._announced = False, frozenset(), False
        self._outcomes.clear()
        self._ledger.undo()

    def status(self) -> dict[str, FixStatus]:
        self._forget_replaced()
        return {patch.fix: self._status(patch.fix) for patch in self._patches}

    def is_applied(self, fix: str) -> bool:
        self._forget_replaced()
        return self._status(fix).state == "applied"

    def is_chosen(self, fix: str) -> bool:
        return fix in self._chosen

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Wrap a function that another tool may replace at any time, unless it is wrapped still."""
        self._ledger.replace([(owner, name, wrapper)])

    def _hook(self, name: str) -> None:
        try:
            wrapt.register_post_import_hook(functools.partial(self._imported, name), name)
            self._hooked.add(name)
        except KeyError:  # wrapt 1.14 takes a module whose hooks have fired to be there for good.
            logger.warning("%s was unloaded; call install() again after importing it", name)

    def _forget_replaced(self) -> None:
        """A module that was dropped from sys.modules comes back unpatched."""
        for patch in list(self._outcomes):
            if sys.modules.get(patch.module) is not self._modules[patch]:
                del self._outcomes[patch]

    def _status(self, fix: str) -> FixStatus:
        if fix not in self._chosen:
            return FixStatus("disabled", "by the settings" if self.installed else "not installed")
        outcomes = [why for patch, why in self._outcomes.items() if patch.fix == fix]
        if any(outcomes):
            return FixStatus("skipped", "; ".join(filter(None, outcomes)))
        if outcomes:
            return FixStatus("applied")
        module = next(patch.module for patch in self._patches if patch.fix == fix)
        return FixStatus("waiting", f"{module} is not imported")

    def _waiting(self) -> list[Patch]:
        return [p for p in self._patches if p.fix in self._chosen and p not in self._outcomes]

    def _imported(self, name: str, module: ModuleType) -> None:
        self._hooked.discard(name)
        try:
            self._apply_ready(name)
        except PatchError as error:
            # Raising would only fail this import, which callers catch, and which passes
            # unpatched the second time.
            print(f"[nemo_ckpt_fix] {error}", file=sys.stderr, flush=True)
            os._exit(1)

    def _apply_ready(self, just_imported: str = "") -> None:
        for patch in self._waiting():
            ready = patch.module == just_imported or _finished(patch.module)
            # Importing an adapter can fire another hook, which may have dealt with this patch.
            if ready and patch not in self._outcomes:
                self._apply(patch)
        skipped = "; ".join(filter(None, self._outcomes.values()))
        if skipped and self._strict:
            raise PatchError(f"NEMO_CKPT_FIX_STRICT is set and a patch does not fit: {skipped}")
        if self._outcomes and not self._announced and rank() == 0:
            self._announced = True
            usable = [fix for fix in self.status() if self._is_usable(fix)]
            logger.info("version %s active: %s", __version__, ", ".join(usable) or "no fix")

    def _is_usable(self, fix: str) -> bool:
        """Whether a fix is applied, or will be when the job imports a module that it has."""
        if (state := self._status(fix).state) != "waiting":
            return state == "applied"
        return any(_is_installed(patch.module) for patch in self._patches if patch.fix == fix)

    def _apply(self, patch: Patch) -> None:
        module = self._modules[patch] = sys.modules[patch.module]
        self._outcomes[patch] = ""
        try:
            adapter = importlib.import_module(patch.adapter)
            if patch.gate:
                getattr(adapter, patch.gate)(module)
            self._ledger.replace(list(_targets(patch, module, adapter)))
        except Exception as error:
            why = str(error) if isinstance(error, GateError) else repr(error)
            self._outcomes[patch] = f"{patch.module}: {why}"
            logger.warning("%s does not fit and leaves %s alone: %s", patch.fix, patch.module, why)


def _finished(name: str) -> bool:
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    return module is not None and not getattr(spec, "_initializing", False)


def _is_installed(module: str) -> bool:
    """Look for a module without importing the packages above it, as find_spec would."""
    package, *path = module.split(".")
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            place = os.path.join(folder, *path)
            if os.path.isdir(place) or os.path.isfile(f"{place}.py"):
                return True
    return False


def _targets(
    patch: Patch, module: ModuleType, adapter: ModuleType
) -> Iterator[tuple[object, str, Callable[..., Any]]]:
    for target, wrapper in patch.targets.items():
        *path, name = target.rstrip("?").split(".")
        owner: object = module
        for part in path:
            owner = getattr(owner, part, None)
            # An earlier patch may have put a proxy there, whose own dict has no such name.
            while isinstance(owner, wrapt.ObjectProxy):
                owner = owner.__wrapped__
        if hasattr(owner, name) or (owner is module and hasattr(builtins, name)):
            yield owner, name, getattr(adapter, wrapper)
        elif not target.endswith("?"):
            raise GateError(f"it has no {target}")
