"""Runs the real commit code of several processes in every order, on a file system in memory.

A process is a function of what its system calls have returned. To find its next call it is run
again from the start on those results, and stopped at the first call that has none. Two runs that
stop at the same line with the same variables count as one, which keeps the search finite.
A kill needs no step of its own: it is a process that is never scheduled again.
"""

import dis
import errno
import functools
import io
import operator
import os
import sys
from contextlib import contextmanager, suppress
from typing import NamedTuple
from unittest import mock

from nemo_ckpt_fix.storage import commit
from nemo_ckpt_fix.storage.paths import Sink, Source, Status, StoragePath

DIRECTORY = None
#: A pause after which a process tries once more, and then gives up waiting.
_AGES = 3600
_CHANGES = {"replace", "mkdir", "rmdir", "unlink", "write", "create", "link"}


class Failed(NamedTuple):
    errno: int


def apply(tree, verb, path, *more):
    """A call's result, and the tree after it. A tree maps each path to its bytes or DIRECTORY."""
    target = more[0] if verb in ("replace", "link") else path
    creates = verb in ("mkdir", "write", "create")
    if os.path.dirname(target) not in tree or not (creates or path in tree):
        return Failed(errno.ENOENT), tree
    inside = ()
    if verb in ("listdir", "rmdir"):
        inside = tuple(sorted(os.path.basename(p) for p in tree if os.path.dirname(p) == path))
    if verb in ("mkdir", "create", "link") and target in tree:
        return Failed(errno.EEXIST), tree
    if verb == "rmdir" and inside:
        return Failed(errno.ENOTEMPTY), tree
    if verb == "unlink" and tree[path] is DIRECTORY:
        return Failed(errno.EISDIR), tree
    if verb not in _CHANGES:
        return {"listdir": inside, "read": tree[path]}.get(verb), tree
    after = {p: each for p, each in tree.items() if p != path}
    if verb == "replace":
        after[target] = tree[path]
    elif verb == "link":  # No file changes once it has been written, so a copy will do.
        after[target] = after[path] = tree[path]
    elif creates:
        after[path] = more[0] if more else DIRECTORY
    return None, after


class _Stopped(BaseException):
    pass


class _Content(Source):
    def __init__(self, data):
        self._data, self.size = data, len(data)

    def __repr__(self):
        return repr(self._data)

    def fill(self, offset, views):
        stream = io.BytesIO(self._data[offset:])
        return sum(map(stream.readinto, views))


class _Written(Sink):
    def __init__(self, path, verb):
        self._path, self._verb = path, verb

    def write(self, parts):
        SYSTEM.call(self._verb, self._path, b"".join(parts))

    def finish(self): ...

    def abandon(self): ...


class _Listing(list):
    """Shows what a loop over it has yet to visit, which is in no variable."""

    def __iter__(self):
        SYSTEM.loops.append(left := self[:])
        while left:
            yield left.pop(0)


class MemoryPath(StoragePath):
    """Makes each operation one system call, as LocalPath does."""

    creates_exclusively = True

    def stat(self):
        SYSTEM.call("stat", self)
        return Status(0, 0, 0, False)

    def listdir(self):
        return _Listing(SYSTEM.call("listdir", self))

    def open_source(self):
        return _Content(SYSTEM.call("read", self))

    def create(self, *, exclusive=False, size=0):
        return _Written(self, "create" if exclusive else "write")

    def move(self, target):
        return self._unless(errno.ENOENT, "replace", target.path)

    def delete(self):
        return self._unless(errno.ENOENT, "unlink")

    def link(self, target):
        SYSTEM.call("link", self, target.path)

    def mkdir(self, *, parents=False):
        self._unless(errno.EEXIST, "mkdir")

    def rmdir(self):
        with suppress(FileNotFoundError):
            self._unless(errno.ENOTEMPTY, "rmdir")

    def _unless(self, number, verb, *more):
        try:
            SYSTEM.call(verb, self, *more)
        except OSError as error:
            if error.errno != number:
                raise
            return False
        return True


class System:
    """Answers the calls of whichever process is running, and stands in for its clock."""

    def __init__(self):
        self.answer, self.now, self.pause, self.loops = None, 0, 0, []

    def call(self, verb, path, *more):
        result = self.answer((verb, str(path), *more))
        if isinstance(result, Failed):
            raise OSError(result.errno, "simulated")
        return result

    def monotonic(self):
        return self.now

    def sleep(self, _):
        self.now += self.pause

    @contextmanager
    def installed(self):
        with mock.patch.object(commit, "time", self), mock.patch.object(commit, "logger"):
            yield self

    def run(self, function, tree):
        """By itself and to its end. Returns its result, and the tree after it."""

        def answer(call):
            nonlocal tree
            result, tree = apply(tree, *call)
            return result

        self.answer, self.now, self.pause, self.loops = answer, 0, _AGES, []
        return function(), tree


SYSTEM = System()


class Point:
    """Where a process stands: before `call` or, if that is None, at its end with `outcome`."""

    def __init__(self, results, call=None, outcome=None):
        self.results, self.call, self.outcome, self.after = results, call, outcome, {}


class Process:
    def __init__(self, function, *, may_fail=False, read_only=False):
        self._function, self._points = function, {}
        self.may_fail, self.read_only = may_fail, read_only
        self.start = self._replay(())

    def step(self, point, result):
        if result not in point.after:
            point.after[result] = self._replay((*point.results, result))
        return point.after[result]

    def _replay(self, results):
        left = list(reversed(results))

        def answer(call):
            if left:
                return left.pop()
            # The last result too: it may be waiting on the interpreter's stack, in no variable.
            last = results and isinstance(results[-1], Failed) if call[0] == "stat" else None
            loops = tuple(tuple(left) for left in SYSTEM.loops if left)
            raise _Stopped((call, last, SYSTEM.now, _frames(), loops))

        SYSTEM.answer, SYSTEM.now, SYSTEM.loops = answer, 0, []
        SYSTEM.pause = _AGES * (self.may_fail or self.read_only)
        try:
            outcome = self._function()
        except _Stopped as stopped:
            (key,) = stopped.args
            return self._points.setdefault(key, Point(results, key[0]))
        return self._points.setdefault(outcome, Point(results, outcome=outcome))


def _frames():
    found, frame = [], sys._getframe(3)
    while frame.f_code.co_name != "_replay":
        live = _live(frame.f_code, frame.f_lasti)
        values = (v for name, v in frame.f_locals.items() if name in live and not callable(v))
        found.append((frame.f_code, frame.f_lasti, *map(_as_key, values)))
        frame = frame.f_back
    return tuple(found)


@functools.cache
def _live(code, at):
    """The variables that may still be read: further on, or in a loop that this line is in."""
    steps = list(dis.get_instructions(code))
    for step in reversed(steps):
        if step.opcode in dis.hasjrel + dis.hasjabs and step.argval <= at <= step.offset:
            at = step.argval
    # From the start of that line, since what it has read so far may be on the interpreter's stack.
    at = max(start for start, _ in dis.findlinestarts(code) if start <= at) if at else 0
    read = (step.argval for step in steps if step.offset >= at and "LOAD_" in step.opname)
    names = (name for each in read for name in (each if type(each) is tuple else [each]))
    return {name for name in names if isinstance(name, str)}


def _as_key(value):
    if type(value) is list:
        return tuple(map(_as_key, value))
    if hasattr(value, "__next__"):
        return operator.length_hint(value)
    if type(value).__repr__ is object.__repr__:  # Its address would tell every run from the last.
        return tuple(map(_as_key, vars(value).values()))
    return repr(sorted(value) if isinstance(value, set) else value)


def explore(tree, processes, faults=1):
    """Yields each reachable state: the tree, where each process stands, and whether one failed.

    A fault fails one call, with or without its effect, or that and every later change.
    """
    trees, numbers, effects = [], {}, {}

    def number(tree):
        if (key := frozenset(tree.items())) not in numbers:
            numbers[key] = len(trees)
            trees.append(tree)
        return numbers[key]

    def choices(at, call, process, broken, left):
        if call[0] in _CHANGES and (broken or process.read_only):
            return [(Failed(errno.EROFS), at, broken, left)]
        if (at, call) not in effects:
            result, after = apply(trees[at], *call)
            effects[at, call] = result, number(after)
        result, after = effects[at, call]
        found = [(result, after, broken, left)]
        if left and process.may_fail:
            kinds = {(at, False), (after, False), (at, True)}
            found += [(Failed(errno.EDQUOT), to, lasting, left - 1) for to, lasting in kinds]
        return found

    first = number(tree), tuple(each.start for each in processes), None, faults
    seen, todo = {first}, [first]
    while todo:
        at, points, broken, left = todo.pop()
        yield trees[at], points, left < faults
        for index, (process, point) in enumerate(zip(processes, points, strict=True)):
            if point.call is None:
                continue
            for result, to, lasting, now in choices(at, point.call, process, broken == index, left):
                moved = (*points[:index], process.step(point, result), *points[index + 1 :])
                state = to, moved, index if lasting else broken, now
                if state not in seen:
                    seen.add(state)
                    todo.append(state)
