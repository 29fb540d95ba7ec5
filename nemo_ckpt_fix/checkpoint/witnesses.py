"""Asks other hosts whether they see the damage that one rank has found. Its cache may be stale."""

import itertools
import socket
from collections.abc import Callable

from ..distributed.attempt import Attempt


def dissenter(attempt: Attempt, finder: int, sees_damage: Callable[[], bool]) -> int | None:
    """Return a rank that looks and finds no damage, or None. A collective.

    A rank that cannot see the file at all has nothing to say against the finder.
    """
    root = attempt.root
    on_two_hosts = attempt.round("hosts", {socket.gethostname(): root.rank}, _first_two)
    # Containers may share a name. Whether ranks fill one node after another or take them in turn,
    # the first two and the last are not all on one.
    witnesses = {*on_two_hosts.values(), *root.ranks[:2], root.ranks[-1]} - {finder}
    disagrees = root.rank in witnesses and not sees_damage()
    rank: int | None = attempt.round("witnesses", root.rank if disagrees else None)
    return rank


def _first_two(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    return dict(itertools.islice((first | second).items(), 2))
