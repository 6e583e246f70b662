"""A job that signals its own process group without pause while it starts workers and loads."""

import json
import multiprocessing
import os
import signal
import sys
import threading

STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


def main(ending, *methods):
    from support.data_sources import Noisy, Pids, run

    from steadyloop.data.feed import Feed
    from steadyloop.data.loader import Loader

    assert os.getpgrp() == os.getpid(), "start this in a session of its own"
    received, done = set(), threading.Event()
    for number in STOPS:
        signal.signal(number, lambda number, _: received.add(number))

    def pester():
        while not done.wait(0.01):
            for number in STOPS:
                os.killpg(os.getpid(), number)

    thread = threading.Thread(target=pester, daemon=True)
    thread.start()
    batches = {}
    for method in methods:
        loader = Loader(Noisy(10), 2, True, num_workers=2, multiprocessing_context=method)
        batches[method] = run(Feed(loader, 5, start=3, steps=40))
    stuck = iter(Loader(Pids(9, stuck_at=2), num_workers=2, multiprocessing_context=methods[-1]))
    next(stuck), next(stuck)
    done.set()
    thread.join()
    workers = [child.pid for child in multiprocessing.active_children()]
    print(json.dumps({"batches": batches, "received": len(received), "workers": workers}), flush=True)
    if ending == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    return stuck


if __name__ == "__main__":
    still_open_at_exit = main(*sys.argv[1:])
