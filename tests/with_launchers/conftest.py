import pytest

from rig.processes import Process


@pytest.fixture
def start(tmp_path):
    """start(*command, **variables) gives a Process."""
    started = []

    def one(*command, **variables):
        started.append(Process(tmp_path / f"log{len(started)}", command, variables))
        return started[-1]

    yield one
    for each in reversed(started):
        each.kill()
