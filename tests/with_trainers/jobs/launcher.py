"""Starts a job again and again, as torchrun would, but imports its libraries only once.

    python launcher.py JOB

Each line on standard input asks for one start, in JSON. The answer is a line with its exit code.
"""

import json
import os
import runpy
import signal
import sys


def become_rank(job, rank, start):
    log = os.open(start["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(start["variables"], RANK=str(rank), LOCAL_RANK=str(rank))
    sys.argv = [job, *start["arguments"]]
    runpy.run_path(job, run_name="__main__")
    sys.exit(0)


def wait_for(ranks):
    """Once one rank has failed, kill the others and whatever they have started."""
    failed, running = 0, set(ranks)
    while running:
        pid, status = os.wait()
        running.discard(pid)
        failed = failed or status
        for each in ranks if status else ():
            try:
                os.killpg(each, signal.SIGKILL)
            except ProcessLookupError:
                continue
    return int(bool(failed))


def main(job):
    runpy.run_path(job).get("import_libraries", lambda: None)()
    del sys.modules["reporting"]  # It reads each start's variables.
    for line in sys.stdin:
        start, ranks = json.loads(line), []
        for rank in range(int(start["variables"]["WORLD_SIZE"])):
            if (pid := os.fork()) == 0:
                os.setsid()
                become_rank(job, rank, start)
            ranks.append(pid)
        print("EXIT", wait_for(ranks), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
