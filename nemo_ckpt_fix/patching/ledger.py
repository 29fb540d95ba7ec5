"""What was replaced where, so that aliases can follow a patch and all of it can be undone."""

import builtins
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import wrapt

#: Most of a job's modules are in these, which import nothing that we patch.
_HOLD_NO_ALIASES = ("torch.", "numpy.", "sympy.", "mpmath.", "networkx.", "scipy.", "pandas.")


class _Wrapper(wrapt.FunctionWrapper):  # type: ignore[misc]
    """Pickles and copies as a plain function does. wrapt's own wrapper refuses to."""

    def __reduce_ex__(self, protocol: object) -> str:
        return str(self.__qualname__)

    def __copy__(self) -> "_Wrapper":
        return self

    def __deepcopy__(self, memo: object) -> "_Wrapper":
        return self


@dataclass(eq=False)
class _Entry:
    owner: object
    name: str
    original: Any
    inherited: bool
    replacement: Any = None
    #: Cleared on undo, which silences a wrapper that another tool has wrapped or kept.
    live: bool = True


def is_wrapper(function: object) -> bool:
    """Whether it is one of the wrappers that a patch puts in place."""
    return type(function) is _Wrapper


class Ledger:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def replace(self, targets: Iterable[tuple[object, str, Callable[..., Any]]]) -> None:
        """Wrap each `owner.name`: with a wrapt wrapper, or a factory that takes the original."""
        added: list[_Entry] = []
        for owner, name, wrapper in targets:
            # A module that has no `open` of its own, say, uses the built-in one.
            original = inspect.getattr_static(owner, name, getattr(builtins, name, None))
            if not self._covers(original):
                entry = _Entry(owner, name, original, name not in vars(owner))
                # A function with two names gets one wrapper, or pickle would tell them apart.
                twins = (each for each in added if each.original is original and _has_aliases(each))
                twin = next(twins, None)
                entry.replacement = twin.replacement if twin else self._wrap(entry, wrapper)
                setattr(owner, name, entry.replacement)
                added.append(entry)
        self._entries += added
        _rebind({id(each.original): each.replacement for each in added if _has_aliases(each)})

    def undo(self) -> None:
        entries, self._entries = self._entries, []
        for entry in entries:
            entry.live = False
            if vars(entry.owner).get(entry.name) is not entry.replacement:
                continue
            if entry.inherited:
                delattr(entry.owner, entry.name)
            else:
                setattr(entry.owner, entry.name, entry.original)
        _rebind({id(each.replacement): each.original for each in entries if _has_aliases(each)})

    @staticmethod
    def _wrap(entry: _Entry, wrapper: Callable[..., Any]) -> object:
        if isinstance(wrapper, type) or wrapper.__code__.co_argcount == 1:
            return wrapper(entry.original)
        return _Wrapper(entry.original, wrapper, lambda: entry.live)

    def _covers(self, layer: object) -> bool:
        """Whether one of our wrappers is in this stack already, as in a re-exported function."""
        ours = {id(entry.replacement) for entry in self._entries}
        return id(inspect.unwrap(layer, stop=lambda each: id(each) in ours)) in ours  # type: ignore[arg-type]


def _has_aliases(entry: _Entry) -> bool:
    return isinstance(entry.owner, ModuleType) and callable(entry.original) and not entry.inherited


def _rebind(replacements: dict[int, object]) -> None:
    """Make every `from x import y` that has already run point at the replacement of y."""
    if not replacements:
        return
    for path, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not path.startswith(_HOLD_NO_ALIASES):
            # Not vars(): a lazy module would import itself on being asked.
            namespace = object.__getattribute__(module, "__dict__")
            if replacements.keys().isdisjoint(map(id, namespace.values())):
                continue  # Nearly all of thousands of modules, and several times faster to say.
            for name, value in list(namespace.items()):
                if id(value) in replacements:
                    namespace[name] = replacements[id(value)]
