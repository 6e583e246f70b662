"""The crash harness: kill crash_me.py again and again until it finishes, and count what went wrong.

A case is one run folder. `benchmarks/kills.py` runs thousands of kills through this, and the crash tests a few.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import random
import re
import select
import signal
import socket
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch.distributed as dist
from support.processes import SCRIPTS, TIMEOUT, command, free_port, outputs_of, started
from support.runs import assert_identical, history

import steadyloop as sl

DIFFERENT, LOST, FALSE_ALARM, FAILED = FAULTS = "different results", "lost checkpoints", "false alarms", "failed starts"
# About how many of each a save takes, with the rotation after it. The ranks above 0 only write their own parts.
OPERATIONS = {"create": 12, "write": 16, "sync": 14, "rename": 4, "delete": 12}
OPERATIONS_OF_OTHERS = {"create": 3, "write": 3, "sync": 3}
_CHECKPOINT = re.compile(r"\d+-step-(\d+)")  # A run does not resume from those that end in "-best".
_ALARM = re.compile(r".*(?:steadyloop: warning|\wWarning: |resume is not exact).*", re.IGNORECASE)


@dataclass(frozen=True)
class Kill:
    """After the `cue`, a kill comes at a file `operation`, or else from outside after `delay`."""

    cue: str | int  # "start-up", "resume", "ending", or the beginning of this start's n-th step
    rank: int = 0
    delay: float = 0.0
    operation: str | None = None
    skip: int = 0
    moment: str = "after"
    others_after: float | None = 0.0  # when the launcher kills the other ranks. None: there is no launcher.


def draw_kill(chance, ranks, save_every, cue=None):
    cue = cue or chance.choices(["start-up", "resume", chance.randint(1, save_every + 2)], [15, 15, 70])[0]
    # Ranks that have not all met would wait minutes for the one that was killed, so those always have a launcher.
    alone = isinstance(cue, int) and chance.random() < 0.05
    others_after = None if alone else chance.choice([0.0, chance.uniform(0, 0.03)])
    if chance.random() < 0.4:
        return Kill(cue, chance.randrange(ranks), chance.uniform(0, 0.03 * ranks), others_after=others_after)
    rank = chance.choice([0, chance.randrange(ranks)])
    operation, count = chance.choice(list((OPERATIONS_OF_OTHERS if rank else OPERATIONS).items()))
    skip = chance.randrange(count if isinstance(cue, int) else count // 2)
    moment = chance.choice(["before", "after", *["within"] * 2 * (operation == "write")])
    return Kill(cue, rank, 0.0, operation, skip, moment, others_after)


@dataclass(frozen=True)
class Job:
    ranks: int = 1
    epochs: int = 3  # of 10 steps
    shard: bool = False
    script: Path = SCRIPTS / "crash_on_cue.py"


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)  # by heading and name
    resume_points: set = field(default_factory=set)  # of rank count and step
    faults: list = field(default_factory=list)  # each one of FAULTS, with the folder and what was seen

    @property
    def kills(self):
        return sum(self.under("ranks").values())

    def under(self, heading):
        return {name: count for (own, name), count in sorted(self.counts.items()) if own == heading}

    def add(self, other):
        self.counts.update(other.counts)
        self.resume_points |= other.resume_points
        self.faults += other.faults


class Start:
    """One start of all ranks, followed until it has been killed or has ended."""

    def __init__(self, job, folder, kill=None, options=(), forked=True):
        order = json.dumps(dataclasses.asdict(kill) if kill else {})
        arguments = command(job.script, order, folder, "--epochs", job.epochs, "--workers", 0, *options)
        self.outputs, self.sent = [""] * job.ranks, False
        self._kill, self._victim = kill, kill.rank if kill else 0
        with contextlib.ExitStack() as stack:
            self._processes = [
                stack.enter_context(
                    started(arguments + ["--shard"] * job.shard, forked=forked, env=env, cwd=folder.parent)
                )
                for env in self._environments(job.ranks)
            ]
            self._follow()
            self.codes = [process.poll() for process in self._processes]  # None for those that the launcher kills
            for process in self._processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            self.outputs = [early + late for early, late in zip(self.outputs, outputs_of(self._processes), strict=True)]
        self._store = None

    def _environments(self, ranks):
        if ranks == 1:
            return [os.environ]
        job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
        if self._kill and self._kill.others_after is None:
            job["MASTER_PORT"] = str(free_port())
        else:  # As torchrun does. Ranks that come before rank 0 serves its own store would sleep before they retry.
            self._store, port = serve_store()
            job |= {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        return [os.environ | job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]

    def _follow(self):
        kill, victim = self._kill, self._processes[self._victim]
        self._open = {process.stdout.fileno(): rank for rank, process in enumerate(self._processes)}

        def ended():
            codes = [process.poll() for process in self._processes]
            return any(codes) or None not in codes

        self._read(lambda: ended() or self.told("tripped" if kill and kill.operation else "cue", self._victim))
        if kill and not kill.operation and not ended():
            self._read(ended, kill.delay)
            self.sent = not ended()
            victim.kill()
        if self.sent or self.told("tripped", self._victim):
            victim.wait()
            patience = TIMEOUT / 3 if kill.others_after is None else kill.others_after
            self._read(lambda: all(process.poll() is not None for process in self._processes), patience)

    def _read(self, enough, seconds=TIMEOUT / 3):
        deadline = time.monotonic() + seconds
        while not enough() and (left := deadline - time.monotonic()) > 0:
            for descriptor in select.select(list(self._open), [], [], min(left, 0.02))[0]:
                if text := os.read(descriptor, 65536):
                    self.outputs[self._open[descriptor]] += text.decode(errors="replace")
                else:
                    del self._open[descriptor]

    def told(self, word, rank=0):
        """The rest of each line in which a rank told the harness this."""
        return re.findall(rf"^@{word} ?(.*)\n", self.outputs[rank], re.MULTILINE)

    @property
    def hit(self):
        """How the victim was killed, if it really died of that."""
        how = self.told("tripped", self._victim) or ["at a random time"] * self.sent
        return how[0] if how and self.codes[self._victim] == -signal.SIGKILL else None

    @property
    def phase(self):
        return self.told("in", self._victim)[-1].split()[0]

    def __str__(self):
        ranks = (f"--- rank {rank}, exit {self.codes[rank]}\n{text}" for rank, text in enumerate(self.outputs))
        return f"=== {self._kill}\n" + re.sub("\n+", "\n", "\n".join(ranks)) + "\n"


def serve_store():
    """A store on loopback, and its port."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    ), port


def run_unbroken(job, folder, forked=True):
    start = Start(job, folder, forked=forked)
    assert start.codes == [0] * job.ranks, start


class Case:
    """Kills the job in `folder` as planned, lets it finish, and compares it with the unbroken run in `reference`."""

    def __init__(self, job, folder, reference):
        self._job, self._folder, self._reference = job, folder, reference
        self._committed = None  # the step of the newest checkpoint that was ever seen
        self._alarms = []
        self.tally = Tally()

    def run(self, plan):
        """`plan` yields a `Kill` and the script's options for each start. The log goes beside the folder."""
        with self._folder.with_suffix(".log").open("w") as log:
            for kill, options in itertools.chain(plan, [(None, ())]):
                start = Start(self._job, self._folder, kill, options)
                print(*options, start, file=log, flush=True)
                self._judge(start, kill)
                if not start.hit:
                    break
        if not any(start.codes) and None not in start.codes:
            self._compare()
        return self.tally

    def _fault(self, kind, seen):
        self.tally.faults.append((kind, self._folder, f"after {self.tally.kills} kills: {seen}"))

    def _judge(self, start, kill):
        ranks = self._job.ranks
        self.tally.counts["totals", "starts"] += 1
        self._alarms += _ALARM.findall("\n".join(start.outputs))
        if steps := start.told("in training"):
            first = int(steps[0])
            self.tally.resume_points |= {(ranks, first)} if first else set()
            if first < (self._committed or 0):
                self._fault(LOST, f"step {self._committed} was committed, and the next start began at {first}")
                self._committed = None
        if not start.hit:
            if start.codes != [0] * ranks:
                self._fault(FAILED, f"the ranks' exit codes are {start.codes}, where None is one that had not ended")
            return
        self.tally.counts.update([("ranks", ranks), ("kind", start.hit), ("phase", start.phase)])
        if kill.others_after is None and (None in start.codes or (0 in start.codes and start.phase == "training")):
            self._fault(FAILED, f"the other ranks did not all end with an error: {start.codes}")
        self._look_at_the_folder(start.told("renamed"))

    def _look_at_the_folder(self, renamed):
        names = [*renamed, *(path.name for path in self._folder.glob("checkpoints/*"))]
        steps = [int(match[1]) for match in map(_CHECKPOINT.fullmatch, names) if match]
        self._committed = max([*steps, self._committed or 0]) or None
        if not self._committed and not (self._folder / "run.json").exists():
            return
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                view = sl.read_run(self._folder)
                whole = view.read("last", _step_if_whole) if self._committed else 0
        except (sl.SteadyloopError, Warning) as error:
            self._fault(LOST, f"step {self._committed} was committed, and the folder cannot be read: {error}")
            return
        if whole < (self._committed or 0):
            self._fault(LOST, f"step {self._committed} was committed, and the newest whole checkpoint is at {whole}")
        if view.status not in ("crashed", "finished", *["failed"] * (self._job.ranks > 1)):
            self._fault(FAILED, f"the killed run is shown as {view.status}")

    def _compare(self):
        verdicts = [start.get("check") or "unchecked" for start in sl.read_run(self._folder).starts[1:]]
        self.tally.counts.update([("totals", "runs compared"), *(("verdict", verdict) for verdict in verdicts)])
        try:
            assert_identical(*(_results(folder, self._job.ranks) for folder in (self._folder, self._reference)), "run")
        except (AssertionError, sl.SteadyloopError) as error:
            self._fault(DIFFERENT, str(error).splitlines()[0])
            return  # Any alarm was a true one.
        for alarm in self._alarms or [verdict for verdict in verdicts if verdict in ("differs", "close")]:
            self._fault(FALSE_ALARM, alarm)


def _step_if_whole(saved):
    saved.files.verify()
    return saved.step


def _results(folder, ranks):
    view = sl.read_run(folder)
    states = {which: [view.load(which, rank=rank) for rank in range(ranks)] for which in ("last", "best")}
    return {"status": view.status, **states, "history": history(folder)}


def random_plan(job, seed, kills, spread=False):
    """Each start has its own number of loader workers, which must make no difference.

    Kills come so soon that a run creeps forward. With `spread` the first is anywhere in it, and the last three are in
    its ending, so it may finish before all have hit.
    """
    chance = random.Random(seed)
    save_every = chance.choice([1, 2, 2, 3])
    cues = [chance.randint(1, job.epochs * 8), *[None] * (kills - 4), *["ending"] * 3] if spread else [None] * kills
    for cue in cues:
        workers = chance.choices([0, 1, 2], [92, 6, 2])[0]
        yield draw_kill(chance, job.ranks, save_every, cue), ("--save-every", save_every, "--workers", workers)


def assert_survives(job, folder, reference, plan, forked=True):
    """For tests: every planned kill hits, the job resumes from a checkpoint, and nothing goes wrong."""
    plan = list(plan)
    run_unbroken(job, reference, forked)
    tally = Case(job, folder, reference).run(plan)
    assert not tally.faults, f"{tally.faults}\n{folder.with_suffix('.log').read_text()}"
    assert tally.kills == len(plan) and tally.resume_points and tally.counts["totals", "runs compared"] == 1
    return tally
