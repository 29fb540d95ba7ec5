"""Runs the real commit code of several processes in every order, on a file system in memory.

A process is a function of what its system calls have returned. To find its next call it is run
again from the start on those results, and stopped at the first call that has none. Two runs that
stop at the same line with the same variables count as one, which keeps the search finite.
A kill needs no step of its own: it is a process that is never scheduled again.
"""

import errno
import logging
import operator
import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from nemo_ckpt_fix.storage import commit, destination, durable, stage

DIRECTORY = None
#: A pause after which a process tries once more, and then gives up waiting.
_AGES = 3600
_CHANGES = {"replace", "mkdir", "rmdir", "unlink", "utime", "write"}


class File(NamedTuple):
    content: bytes
    mtime: int


class Failed(NamedTuple):
    errno: int


def apply(tree, verb, path, *more):
    """A call's result, and the tree after it. A tree maps each path to a File or DIRECTORY."""
    target = more[0] if verb == "replace" else path
    creates = verb in ("mkdir", "write")
    if os.path.dirname(target) not in tree or not (creates or path in tree):
        return Failed(errno.ENOENT), tree
    inside = ()
    if verb in ("listdir", "rmdir"):
        inside = tuple(sorted(os.path.basename(p) for p in tree if os.path.dirname(p) == path))
    if verb == "mkdir" and path in tree:
        return Failed(errno.EEXIST), tree
    if verb == "rmdir" and inside:
        return Failed(errno.ENOTEMPTY), tree
    if verb not in _CHANGES:
        return {"listdir": inside, "sync": None}.get(verb, tree[path]), tree
    after = {p: each for p, each in tree.items() if p != path}
    if verb == "utime":
        after[path] = tree[path]._replace(mtime=more[0])
    elif verb == "replace":
        after[target] = tree[path]
    elif creates:
        after[path] = File(*more) if more else DIRECTORY
    return None, after


class _Stopped(BaseException):
    pass


class System:
    """What the code under test gets for os, shutil, time and durable. `answer` makes each call."""

    def __init__(self):
        self.answer, self.now, self.pause, self.stages = None, 0, 0, 0
        self.with_retries = durable.with_retries
        for verb in ("mkdir", "rmdir", "unlink", "sync"):
            setattr(self, verb, lambda path, verb=verb: self.call(verb, path))

    def call(self, verb, path, *more):
        result = self.answer((verb, str(path), *more))
        if isinstance(result, Failed):
            raise OSError(result.errno, "simulated")
        return result

    def replace(self, source, target):
        self.call("replace", source, str(target))

    def listdir(self, path):
        return list(self.call("listdir", path))

    def stat(self, path):
        found = self.call("stat", path) or File(b"", 0)
        return SimpleNamespace(st_size=len(found.content), st_mtime_ns=found.mtime)

    lstat = stat

    def utime(self, path, ns):
        self.call("utime", path, ns[1])

    def write(self, path, fill):
        parts = []
        fill(SimpleNamespace(write=parts.append))
        self.call("write", path, b"".join(parts), 0)

    def rmtree(self, path, ignore_errors):
        try:
            names = self.listdir(path)
        except OSError:
            return
        for name in [*names, ""]:
            try:
                if name in ("new", "old", "retired"):
                    self.rmtree(path / name, True)
                else:
                    self.unlink(path / name) if name else self.rmdir(path)
            except OSError:
                continue

    def monotonic(self):
        return self.now

    def sleep(self, _):
        self.now += self.pause

    def uuid4(self):
        self.stages += 1
        return SimpleNamespace(hex=f"{self.stages:016x}")

    @contextmanager
    def installed(self):
        with ExitStack() as stack:
            for module in (commit, destination, stage):
                for name in {"os", "shutil", "time", "durable", "uuid"} & vars(module).keys():
                    stack.enter_context(mock.patch.object(module, name, self))
            read = lambda path: self.call("read", path).content  # noqa: E731
            stack.enter_context(mock.patch.object(Path, "read_bytes", read))
            stack.callback(logging.disable, logging.NOTSET)
            logging.disable()
            yield self

    def run(self, function, tree):
        """By itself and to its end. Returns its result, and the tree after it."""

        def answer(call):
            nonlocal tree
            result, tree = apply(tree, *call)
            return result

        self.answer, self.now, self.pause, self.stages = answer, 0, _AGES, 99
        return function(self), tree


class Point:
    """Where a process stands: before `call` or, if that is None, at its end with `outcome`."""

    def __init__(self, results, call=None, outcome=None):
        self.results, self.call, self.outcome, self.after = results, call, outcome, {}


class Process:
    def __init__(self, system, function, *, may_fail=False, read_only=False):
        self._system, self._function, self._points = system, function, {}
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
            last = results[-1:] if call[0] == "stat" else None
            raise _Stopped((call, last, self._system.now, _frames()))

        self._system.answer, self._system.now, self._system.stages = answer, 0, 0
        self._system.pause = _AGES * (self.may_fail or self.read_only)
        try:
            outcome = self._function(self._system)
        except _Stopped as stopped:
            (key,) = stopped.args
            return self._points.setdefault(key, Point(results, key[0]))
        return self._points.setdefault(outcome, Point(results, outcome=outcome))


def _frames():
    found, frame = [], sys._getframe(2)
    while frame.f_code.co_name != "_replay":
        values = (each for each in frame.f_locals.values() if not callable(each))
        found.append((frame.f_code, frame.f_lasti, *map(_as_key, values)))
        frame = frame.f_back
    return tuple(found)


def _as_key(value):
    if hasattr(value, "__next__"):
        return operator.length_hint(value)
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
