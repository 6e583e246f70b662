"""Kill a real training job thousands of times, and count different results, lost checkpoints and false alarms.

Each case is a run that is killed until it finishes, and is then compared with the unbroken run. The seed fixes which
kills are planned; where a timed one lands also depends on the machine. Exits with 1 if anything went wrong.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # With more ranks than cores, gloo's thread would otherwise interrupt the holder of a lock and spin on it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

from support import forking, killing  # noqa: E402

KILLS_PER_CASE = 40  # at most


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--kills", type=int, default=500, help="begin no further case once this many have hit")
    add("--jobs", type=int, default=(os.cpu_count() or 1) + 1, help="cases at a time, which also wait for the disk")
    add("--seed", type=int, default=0, help="of the kills")
    add("--mix", type=int, nargs="+", default=[17, 2, 1], help="the shares of the cases with 1 rank, with 2, and so on")
    add("--first", type=int, default=0, help="the first case's number, to repeat a bad one")
    add("--folder", type=Path, default=ROOT / "build" / "kills", help="where bad cases stay, with their logs")
    return parser.parse_args()


def run_case(place: Path, script: Path, number: int, seed: int, ranks: int) -> killing.Tally:
    forking.extra_modules = ("rehearsal",)
    job, folder = killing.Job(ranks, script=script), place / f"case-{number}"
    plan = killing.random_plan(job, f"{seed}/{number}", KILLS_PER_CASE, spread=True)
    tally = killing.Case(job, folder, place / f"unbroken-{ranks}").run(plan)
    if not tally.faults:
        shutil.rmtree(folder)
        folder.with_suffix(".log").unlink()
    return tally


def totals(tally: killing.Tally, seconds: float) -> str:
    found = Counter(kind for kind, *_ in tally.faults)
    faults = ", ".join(f"{found[kind]} {kind}" for kind in killing.FAULTS)
    return f"{seconds:.0f} s: {tally.kills} kills ({tally.kills / seconds:.1f} a second), {faults}"


def report(tally: killing.Tally, seconds: float) -> None:
    print()
    for title, heading in [
        ("Kills by rank count", "ranks"),
        ("Kills by kind", "kind"),
        ("Kills by phase", "phase"),
        ("The resume check's verdicts", "verdict"),
        ("In all", "totals"),
    ]:
        print(f"{title}:", ", ".join(f"{name}: {count}" for name, count in tally.under(heading).items()))
    print("Distinct resume points (rank count and step):", len(tally.resume_points))
    print(totals(tally, seconds))


def kill_all(arguments: argparse.Namespace, place: Path, script: Path, tally: killing.Tally, began: float) -> None:
    turns = [ranks for ranks, share in enumerate(arguments.mix, 1) for _ in range(share)][::-1]
    for ranks in set(turns):
        # In new interpreters, so that whatever a warm process does otherwise counts as a different result.
        killing.run_unbroken(killing.Job(ranks), place / f"unbroken-{ranks}", forked=False)
    numbers, running = itertools.count(arguments.first), set[Future[killing.Tally]]()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        while running or tally.kills < arguments.kills:
            while len(running) < arguments.jobs and tally.kills < arguments.kills:
                number = next(numbers)
                running.add(pool.submit(run_case, place, script, number, arguments.seed, turns[number % len(turns)]))
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for case in (future.result() for future in done):
                tally.add(case)
                for kind, folder, seen in case.faults:
                    print(f"{kind.upper()} in {folder}, {seen}")
            print(totals(tally, time.monotonic() - began), flush=True)


def main() -> int:
    arguments, tally, began = parse(), killing.Tally(), time.monotonic()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    place = Path(tempfile.mkdtemp(prefix=f"seed-{arguments.seed}-", dir=arguments.folder.resolve()))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["TMPDIR"] = scratch  # for what killed loader workers leave
            # A copy outside the repository, or every start would run git to record the state of its code.
            script = Path(shutil.copy(killing.Job().script, scratch))
            kill_all(arguments, place, script, tally, began)
    finally:
        report(tally, time.monotonic() - began)
    if not tally.faults:
        shutil.rmtree(place)
    return bool(tally.faults)


if __name__ == "__main__":
    sys.exit(main())
