"""Applies each patch when its module is imported, and keeps their state. Knows no fix."""

import functools
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple

import wrapt

from ..errors import GateError, PatchError
from ..log import logger, rank
from ..version import __version__
from .patch import Patch
from .wrappers import Change, Ledger, Wrapper


class Hook(NamedTuple):
    """Says which patch a fix applies to one of upstream's modules."""

    fix: str
    module: str
    #: As "ADAPTER:NAME". The adapter is imported only after `module`.
    patch_name: str

    def load_patch(self) -> Patch:
        patch: Patch = pkgutil.resolve_name(self.patch_name)
        return patch


@dataclass(frozen=True)
class FixStatus:
    state: Literal["applied", "waiting", "skipped", "disabled"]
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.state} ({self.reason})" if self.reason else self.state


class Engine:
    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks = hooks
        self.installed = False
        #: The fixes that are switched on.
        self.chosen: frozenset[str] = frozenset()
        self._strict = False
        self._announced = False
        self._ledger = Ledger()
        self._registered: set[str] = set()
        #: Why a patch was skipped, or "" if it was applied. Absent while it waits.
        self._outcomes: dict[Hook, str] = {}
        self._modules: dict[Hook, ModuleType] = {}

    def install(self, chosen: frozenset[str], strict: bool) -> None:
        self.installed, self.chosen, self._strict = True, chosen, strict
        self._forget_replaced()
        for name in {hook.module for hook in self._waiting()}:
            if name not in sys.modules and name not in self._registered:
                self._register(name)
            elif name in sys.modules and not _finished(name):
                logger.warning(
                    "%s is in the middle of its import; if status() says that its fix still"
                    " waits, call install() again, or import nemo_ckpt_fix earlier", name,
                )  # fmt: skip
        self._apply_ready()

    def uninstall(self) -> None:
        # wrapt cannot unregister a hook. Ours find nothing waiting from here on.
        self.installed, self.chosen, self._announced = False, frozenset(), False
        self._outcomes.clear()
        self._ledger.undo()

    def status(self) -> dict[str, FixStatus]:
        self._forget_replaced()
        return {hook.fix: self._status(hook.fix) for hook in self._hooks}

    def is_applied(self, fix: str) -> bool:
        self._forget_replaced()
        return self._status(fix).state == "applied"

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        """Wrap a function that another tool may replace at any time, unless it is wrapped still."""
        self._ledger.make([Change(owner, name, wrapper)])

    def _register(self, name: str) -> None:
        try:
            wrapt.register_post_import_hook(functools.partial(self._imported, name), name)
            self._registered.add(name)
        except KeyError:  # wrapt 1.14 takes a module whose hooks have fired to be there for good.
            logger.warning("%s was unloaded; call install() again after importing it", name)

    def _forget_replaced(self) -> None:
        """Forget the patches of modules that have left sys.modules. Those come back unpatched."""
        for hook in list(self._outcomes):
            if sys.modules.get(hook.module) is not self._modules[hook]:
                del self._outcomes[hook]

    def _status(self, fix: str) -> FixStatus:
        if fix not in self.chosen:
            return FixStatus("disabled", "by the settings" if self.installed else "not installed")
        outcomes = [why for hook, why in self._outcomes.items() if hook.fix == fix]
        if any(outcomes):
            return FixStatus("skipped", "; ".join(filter(None, outcomes)))
        if outcomes:
            return FixStatus("applied")
        module = next(hook.module for hook in self._hooks if hook.fix == fix)
        return FixStatus("waiting", f"{module} is not imported")

    def _waiting(self) -> list[Hook]:
        return [p for p in self._hooks if p.fix in self.chosen and p not in self._outcomes]

    def _imported(self, name: str, module: ModuleType) -> None:
        self._registered.discard(name)
        try:
            self._apply_ready(name)
        except PatchError as error:
            # Raising would only fail this import, which callers catch, and which passes
            # unpatched the second time.
            print(f"[nemo_ckpt_fix] {error}", file=sys.stderr, flush=True)
            os._exit(1)

    def _apply_ready(self, just_imported: str = "") -> None:
        for hook in self._waiting():
            ready = hook.module == just_imported or _finished(hook.module)
            # Importing an adapter can fire another hook, which may have dealt with this patch.
            if ready and hook not in self._outcomes:
                self._apply(hook)
        skipped = "; ".join(filter(None, self._outcomes.values()))
        if skipped and self._strict:
            raise PatchError(f"NEMO_CKPT_FIX_STRICT is set and a patch does not fit: {skipped}")
        if self._outcomes and not self._announced and rank() == 0:
            self._announced = True
            usable = [fix for fix in self.status() if self._is_usable(fix)]
            logger.info("version %s active: %s", __version__, ", ".join(usable) or "no fix")

    def _is_usable(self, fix: str) -> bool:
        """Say whether a fix is applied, or will be when the job imports a module that it has."""
        if (state := self._status(fix).state) != "waiting":
            return state == "applied"
        return any(_is_installed(hook.module) for hook in self._hooks if hook.fix == fix)

    def _apply(self, hook: Hook) -> None:
        module = self._modules[hook] = sys.modules[hook.module]
        self._outcomes[hook] = ""
        try:
            self._ledger.make(list(hook.load_patch().changes_to(module)))
        except Exception as error:
            why = str(error) if isinstance(error, GateError) else repr(error)
            self._outcomes[hook] = f"{hook.module}: {why}"
            logger.warning("%s does not fit and leaves %s alone: %s", hook.fix, hook.module, why)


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
