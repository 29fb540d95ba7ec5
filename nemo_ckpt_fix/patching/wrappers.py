"""Installs and removes our wrappers, gives them each call, and tells them from other tools'."""

import builtins
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import wrapt

from ..undo import interruptible

T = TypeVar("T")
Function = Callable[..., Any]

#: The packages whose functions are originals, and not another tool's wrappers.
_UPSTREAM = frozenset({"megatron", "apex", "nvidia_resiliency_ext"})
#: What those build on, decorators included.
_LIBRARIES = frozenset({"torch", "multistorageclient", "contextlib"})
#: Most of a job's modules are in these, which import nothing that we patch.
_HOLD_NO_ALIASES = ("torch.", "numpy.", "sympy.", "mpmath.", "networkx.", "scipy.", "pandas.")


@dataclass(frozen=True)
class Call:
    """A call to one of upstream's functions, as the wrapper around that function gets it."""

    #: What the wrapper has taken the place of. A method is bound to its object already.
    function: Function
    #: That object, or None.
    instance: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        """Make the call, and return its result."""
        return self.function(*self.args, **self.kwargs)

    @property
    def arguments(self) -> dict[str, Any]:
        """Return all arguments by name, with the defaults.

        Releases differ in their order and number.
        """
        function, args = self.function, self.args
        if inspect.ismethod(function):
            args = function.__self__, *args
            function = function.__func__
        bound = inspect.signature(innermost(function)).bind(*args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments

    @property
    def first_argument(self) -> Any:
        """Return the first argument after `self`, whatever this release calls it."""
        if self.args:
            return self.args[0]
        return list(self.arguments.values())[1 if inspect.ismethod(self.function) else 0]

    def argument(self, position: int, name: str) -> Any:
        """Return an argument as it was passed, or None. This needs no look at the signature."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    @property
    def module(self) -> ModuleType:
        """Return the module in which upstream defines the function."""
        return sys.modules[innermost(self.function).__module__]

    def replacing(self, old: object, new: object) -> "Call":
        """Return the same call with another object in place of one of its arguments."""
        args = tuple(new if each is old else each for each in self.args)
        kwargs = {name: new if each is old else each for name, each in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)

    def with_keywords(self, **keywords: object) -> "Call":
        return replace(self, kwargs=self.kwargs | keywords)


Wrapper = Callable[[Call], object]


def wrap(function: Function, wrapper: Callable[[Call], T]) -> Callable[..., T]:
    """Return a function that gives its calls to a wrapper, for one object to use for a time."""
    return lambda *args, **kwargs: wrapper(Call(function, None, args, kwargs))


class _Installed(wrapt.FunctionWrapper):  # type: ignore[misc]
    """One of our wrappers. Unlike wrapt's own, it pickles and copies as a plain function does."""

    def __reduce_ex__(self, protocol: object) -> str:
        return str(self.__qualname__)

    def __copy__(self) -> "_Installed":
        return self

    def __deepcopy__(self, memo: object) -> "_Installed":
        return self


def innermost(function: Function) -> Any:
    """Return upstream's own function, from under decorators and other tools' wrappers."""
    function = inspect.unwrap(function)
    if not (inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_VARARGS):
        return function
    # A wrapper written without functools.wraps keeps the original in a cell or a global.
    held = inspect.getclosurevars(function)
    inner = [f for f in (*held.nonlocals.values(), *held.globals.values()) if inspect.isfunction(f)]
    upstream = (f for f in inner if f.__module__.partition(".")[0] in _UPSTREAM)
    return next(map(inspect.unwrap, upstream), function)


def is_defined_in(function: Function, module: ModuleType) -> bool:
    """Say whether a function is that module's own code, and no wrapper that carries its name."""
    source = getattr(getattr(function, "__code__", None), "co_filename", None)
    return source == module.__file__ and not hasattr(function, "__wrapped__")


def is_changed(function: Any) -> bool:
    """Say whether any layer of a function is another tool's."""
    if type(function) is _Installed:
        return is_changed(function.__wrapped__)
    if type(function) in (staticmethod, classmethod) or inspect.ismethod(function):
        return is_changed(function.__func__)
    if function is None or isinstance(function, property):
        return False
    if type(function) is not FunctionType:  # Such as a partial, or wrapt's wrapper.
        return True
    # By its globals, because functools.wraps copies __module__.
    package = function.__globals__.get("__name__", "").partition(".")[0]
    if package not in _LIBRARIES | _UPSTREAM:
        return True
    return is_changed(getattr(function, "__wrapped__", None))


def changed(owner: object, *names: str) -> list[str]:
    """Pick the attributes that another tool has replaced: on an object, its class or a module."""
    return [name for name in names if is_changed(inspect.getattr_static(owner, name, None))]


@dataclass(eq=False)
class Change:
    """The replacement of one attribute of a module or a class."""

    owner: object
    name: str
    #: A wrapper, or else a factory that is given the original and returns what takes its place.
    ours: Function
    is_factory: bool = False

    def __post_init__(self) -> None:
        # A module that has no `open` of its own, say, uses the built-in one.
        builtin = getattr(builtins, self.name, None)
        self.original: Any = inspect.getattr_static(self.owner, self.name, builtin)
        self._is_inherited = self.name not in vars(self.owner)
        self._is_live = True
        self.replacement: object = None

    @property
    def has_aliases(self) -> bool:
        """Say whether other modules may have imported the original by name."""
        is_own = isinstance(self.owner, ModuleType) and not self._is_inherited
        return is_own and callable(self.original)

    def build(self) -> object:
        """Return what is to take the original's place."""
        if self.is_factory:
            return self.ours(self.original)
        enter = interruptible(lambda *parts: self.ours(Call(*parts)))
        return _Installed(self.original, enter, lambda: self._is_live)

    def undo(self) -> None:
        """Put the original back. A wrapper that another tool has wrapped or kept is silenced."""
        self._is_live = False
        if vars(self.owner).get(self.name) is not self.replacement:
            return
        if self._is_inherited:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)


class Ledger:
    """Records what was replaced where, so that aliases follow a patch and all can be undone."""

    def __init__(self) -> None:
        self._changes: list[Change] = []

    def make(self, changes: Iterable[Change]) -> None:
        """Make these changes, except to functions that one of our wrappers is around already."""
        made: list[Change] = []
        aliases: dict[int, object] = {}
        for change in changes:
            if not self._covers(change.original):
                # A function with two names gets one wrapper, or pickle would tell them apart.
                twin = aliases.get(id(change.original))
                change.replacement = change.build() if twin is None else twin
                setattr(change.owner, change.name, change.replacement)
                made.append(change)
                if change.has_aliases:
                    aliases[id(change.original)] = change.replacement
        self._changes += made
        _rebind(aliases)

    def undo(self) -> None:
        changes, self._changes = self._changes, []
        for change in changes:
            change.undo()
        _rebind({id(each.replacement): each.original for each in changes if each.has_aliases})

    def _covers(self, function: Function) -> bool:
        ours = {id(change.replacement) for change in self._changes}
        return id(inspect.unwrap(function, stop=lambda each: id(each) in ours)) in ours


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
