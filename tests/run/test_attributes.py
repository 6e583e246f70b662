"""`sl.attributes` resumes plain objects exactly, and names what it cannot save."""

import argparse
import copy
import dataclasses
import functools
import itertools
import random
import re
import sys
import threading
import time
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.runs import (
    assert_identical,
    die_at,
    killed,
    logged,
    points,
    quiet_run,
    resumes_exactly,
    small_model,
    update,
)
from torch import nn

import steadyloop as sl
from steadyloop.checkpoint.encoding import copy_value, encode
from steadyloop.errors import CheckpointError, NonFiniteError, ResumeError, UnstorableError, UsageError

Transition = namedtuple("Transition", "state action")


@dataclasses.dataclass(frozen=True)
class Record:
    state: torch.Tensor
    reward: float


class Slotted:
    __slots__ = ("count", "last", "unset")

    def __init__(self):
        self.count, self.last = 0, None


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class AttributeDict(dict):
    __getattr__ = dict.get


@pytest.fixture
def is_exact(folder, reference, capsys):
    def check(build, steps=12, deaths=(5, 9), loops=1):
        """`build()` gives the objects to track, and a function that makes a step and returns a number."""

        def script(folder, die):
            with quiet_run(folder, save_every=2) as run:
                objects, step = build()
                run.track(**objects)
                for _ in range(loops):
                    for _ in run.steps(steps // loops):
                        die_at(run, die)
                        run.log(value=step(run.step))

        resumes_exactly(script, folder, reference, deaths)
        assert sl.diff_runs(folder, reference).equal
        assert len(set(logged(folder, "value"))) > 2
        assert not re.search("warning|Not the same|start fresh", capsys.readouterr().err)

    return check


def moved(build, train, **options):
    """A fresh object with the state of a trained one, which has been through the encoder."""
    trained, fresh = build(), build()
    views = [sl.attributes(x, **options) for x in (trained, fresh)]
    train(trained)
    views[1].load_state_dict(copy_value(views[0].state_dict(), "x"))
    assert encode(views[0].state_dict(), "x").document == encode(views[1].state_dict(), "x").document
    return fresh


def wrapped(env):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.wrappers.RecordEpisodeStatistics(env)))


ENVIRONMENTS = {
    "cartpole": lambda: gym.wrappers.FrameStackObservation(wrapped(gym.make("CartPole-v1", max_episode_steps=4)), 2),
    "pendulum": lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=4), -1, 1),
    "vector": lambda: gym.wrappers.vector.RecordEpisodeStatistics(
        gym.make_vec("CartPole-v1", 2, "sync", wrappers=[gym.wrappers.NormalizeObservation], max_episode_steps=4)
    ),
}


@pytest.mark.parametrize(("name", "is_lazy"), [("cartpole", True), ("pendulum", False), ("vector", False)])
def test_a_gymnasium_environment_resumes_exactly(is_exact, name, is_lazy):
    def build():
        env = ENVIRONMENTS[name]()

        def begin():
            env.action_space.seed(1)
            env.reset(seed=2)

        def step(number):
            if is_lazy and not number:
                begin()
            observation, reward, *ends, _ = env.step(env.action_space.sample())
            if name != "vector" and any(ends):
                env.reset()
            assert env.spec.id
            return float(observation.sum() + np.sum(reward))

        if not is_lazy:
            begin()
        return {"env": sl.attributes(env)}, step

    is_exact(build, deaths=(3, 7))


@pytest.mark.parametrize("loops", [1, 3])
def test_replay_buffers_resume_exactly(is_exact, loops):
    def build():
        local = namedtuple("Experience", "number")
        buffer = Box(ring=np.zeros((5, 2)), tuples=deque(maxlen=300), records=[], objects=[], lazy=None, rng=None)
        vars(buffer).update(kind=local, locals=[], tree=np.zeros(4, object), slotted=Slotted())
        ring, tuples = buffer.ring, buffer.tuples

        def step(number):
            if buffer.lazy is None:
                buffer.lazy, buffer.rng = Box(total=torch.zeros(2)), np.random.default_rng(3)
                buffer.others = random.Random(1), np.random.RandomState(2), torch.Generator().manual_seed(3)
            ring[number % 5] = buffer.rng.spawn(1)[0].random(2)
            tuples.extend(Transition(buffer.rng.random(2), n) for n in range(70))
            buffer.records += [Record(torch.rand(2, generator=buffer.others[2]), 0.5) for _ in range(30)]
            buffer.objects += [Box(x=buffer.others[0].random(), y={"z": buffer.others[1].rand()}) for _ in range(30)]
            buffer.locals.append(buffer.kind(number))
            buffer.tree[number % 4] = buffer.slotted.last = random.choice(buffer.objects)
            buffer.slotted.count += 1
            for held in filter(None, buffer.tree):
                held.x += 1
            buffer.lazy.total += random.choice(buffer.records).state
            sums = ring.sum(), tuples[0].state[0], buffer.lazy.total.sum(), random.choice(buffer.locals).number
            return sum(map(float, sums)) + sum(x.x + x.y["z"] for x in buffer.objects) + buffer.slotted.count

        return {"buffer": sl.attributes(buffer)}, step

    is_exact(build, loops=loops)


def agent():
    model = nn.Sequential(small_model(), nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    return Box(model=model, opt=optimizer, schedulers=[scheduler], best=None, best_loss=9.0, waited=0)


def learn(holder, number):
    if number == 4:  # Neither is in a state dict.
        holder.model[0][1].eval()
        holder.model[0][0].requires_grad_(False)
    loss = update(holder.model, holder.opt, points()[:8]).item()
    holder.schedulers[0].step()
    holder.waited += 1
    if number in (0, 7):
        holder.best, holder.best_loss, holder.waited = copy.deepcopy(holder.model).eval(), loss, 0
    return loss + holder.waited + holder.best(points()[:2][0]).sum().item()


@pytest.mark.parametrize("order", ["agent", "agent model opt", "opt model agent", "agent twin"])
def test_inner_modules_and_optimizers_resume_as_if_tracked_whether_or_not_they_are(is_exact, order):
    def build():
        holder = agent()
        objects = {"agent": sl.attributes(holder), "twin": sl.attributes(Box(agent=holder)), **vars(holder)}
        return {name: objects[name] for name in order.split()}, functools.partial(learn, holder)

    is_exact(build)


@pytest.mark.parametrize("order", ["agent", "agent opt", "opt agent"])
def test_an_allowed_change_reaches_an_inner_optimizer_and_a_deep_setting(folder, order):
    def script(lr, patience, die):
        with quiet_run(folder, {"lr": lr, "patience": patience}, save_every=2, allow_change=["*"]) as run:
            model, deep = small_model(), Box(patience=patience)
            holder = Box(model=model, opt=torch.optim.Adam(model.parameters(), lr), a=Box(b=Box(c=Box(d=Box(e=deep)))))
            run.track(**{name: holder.opt if name == "opt" else sl.attributes(holder) for name in order.split()})
            for _ in run.steps(4):
                die_at(run, die)
                update(model, holder.opt, points()[:4])
        return holder.opt.param_groups[0]["lr"], deep.patience, int(holder.opt.state[model[0].weight]["step"])

    killed(script, 0.1, 5, 3)
    assert script(0.25, 7, None) == (0.25, 7, 4)


def test_a_tracked_object_that_training_hands_to_the_holder_is_not_copied(is_exact):
    def build():
        model, rng, holder = small_model(), np.random.default_rng(0), Box()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(number):
            if not number:
                vars(holder).update(model=model, opt=optimizer, rng=rng, weights=model.state_dict())
            update(model, holder.opt, points()[:4])
            output = holder.model(torch.ones(4)).sum() + holder.weights["0.bias"].sum()
            return output.item() + holder.rng.random() + rng.random()

        return {"holder": sl.attributes(holder), "model": model, "opt": optimizer, "rng": rng}, step

    is_exact(build)


def test_a_view_that_each_epoch_tracks_anew_resumes_within_the_epoch(folder, reference):
    def script(folder, die):
        with quiet_run(folder, save_every=2) as run:
            for epoch in run.epochs(3):
                rollout = Box(rng=np.random.default_rng(epoch), rewards=[])
                run.track(rollout=sl.attributes(rollout))
                for _ in run.batches(sl.Loader(points(), 4)):
                    die_at(run, die)
                    rollout.rewards.append(rollout.rng.random())
                    run.log(total=sum(rollout.rewards))

    resumes_exactly(script, folder, reference, (3, 5, 13))


def test_load_fills_a_fresh_holder_and_its_inner_objects(folder):
    with quiet_run(folder) as run:
        trained = agent()
        run.track(agent=sl.attributes(trained), model=trained.model)
        for number in run.steps(3):
            learn(trained, number)
    fresh = agent()
    model = fresh.model
    sl.load(folder, agent=sl.attributes(fresh))
    assert fresh.model is model
    assert (fresh.waited, fresh.best_loss) == (2, trained.best_loss)
    for name in ("model", "opt", "best"):
        assert_identical(getattr(fresh, name).state_dict(), getattr(trained, name).state_dict())
    with pytest.raises(CheckpointError, match=r"not saved through sl\.attributes"):
        sl.load(folder, model=sl.attributes(fresh))


def test_a_checkpoint_with_nan_in_an_inner_module_is_not_saved(folder):
    with pytest.raises(NonFiniteError, match=r"nets.*weight holds NaN"), quiet_run(folder) as run:
        holder = Box(nets=[nn.Linear(2, 2)])
        run.track(holder=sl.attributes(holder))
        for _ in run.steps(1):
            holder.nets[0].weight.data[0] = torch.nan


def test_shared_references_cycles_and_views_keep_their_identity():
    def train(x):
        x.episodes = [[n] for n in range(300)]
        x.current, x.child, x.array = x.episodes[-1], Box(parent=x), np.ones(2)
        x.child.me, x.child.array, x.row, x.tail = x.child, x.array, x.table[1, ::-1], x.tensor[1:]

    x = moved(lambda: Box(table=np.zeros((2, 3)), tensor=torch.zeros(3)), train)
    assert x.current is x.episodes[-1]
    assert (x.child.parent, x.child.me) == (x, x.child)
    assert x.child.array is x.array
    x.row[0] = x.tail[0] = 7
    assert (x.table.tolist(), x.tensor.tolist()) == ([[0, 0, 0], [0, 0, 7]], [0, 7, 0])


def test_a_long_buffer_of_tuples_keeps_the_set_ups_arrays_and_their_views():
    def train(x):
        x.own = [Transition(np.full(2, n), n) for n in range(300)]
        x.views = [Transition(x.table[n % 2], n) for n in range(300)]
        x.same = [(x.table, n) for n in range(300)]

    x = moved(lambda: Box(table=np.zeros((2, 2))), train)
    x.table[1] = 5
    assert (x.own[7].state.tolist(), x.own[7].action, x.views[7].state.tolist()) == ([7, 7], 7, [5, 5])
    assert x.same[7][0] is x.table


def test_what_training_has_replaced_or_swapped_is_not_overwritten():
    made = []

    def build():
        made.append((start := np.zeros(2), a := [1], b := [2]))
        return Box(state=start, a=a, b=b, gone=1)

    def train(x):
        x.state, x.a, x.b = x.state + 1, x.b, x.a
        x.a.append(3)
        del x.gone

    x = moved(build, train)
    start, a, b = made[1]
    assert (start.tolist(), x.state.tolist(), a, b) == ([0, 0], [1, 1], [1], [2, 3])
    assert x.a is b
    assert not hasattr(x, "gone")


def test_containers_come_back_as_their_own_classes():
    def train(x):
        x.table[1, 2][0] += 1
        x.new = [Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list), AttributeDict(a=1), {3, 1}, bytearray(b"x")]
        x.new[1].move_to_end("b")
        x.space = SimpleNamespace(slotted=Slotted())

    x = moved(lambda: Box(table=defaultdict(lambda: np.zeros(2))), train)
    assert (x.table[1, 2].tolist(), x.table["other"].tolist()) == ([1, 0], [0, 0])
    assert repr(x.new) == repr(
        [Counter("aab"), OrderedDict(a=2, b=1), defaultdict(list), {"a": 1}, {1, 3}, bytearray(b"x")]
    )
    assert x.new[3].a == 1
    assert not hasattr(x.space.slotted, "unset")


def test_what_a_function_of_the_set_up_carries_along_is_saved():
    def build():
        calls, rng = 0, np.random.default_rng(0)

        def count():
            nonlocal calls
            return (calls := calls + 1)

        draws = [lambda: rng.random(), random.Random(0).random, functools.partial(np.random.default_rng(1).random)]
        return Box(functions=[count, *draws])

    def call(x):
        return [function() for function in x.functions]

    call(expected := build())
    assert call(moved(build, call)) == call(expected)


def test_a_config_that_it_holds_and_a_new_attribute_stay_as_the_script_sets_them():
    saved, fresh = Box(args=argparse.Namespace(folder="a"), n=1), Box(args=argparse.Namespace(folder="b"), n=0, new=2)
    sl.attributes(fresh).load_state_dict(sl.attributes(saved).state_dict())
    assert (fresh.args.folder, fresh.n, fresh.new) == ("b", 1, 2)


def local_instance():
    return type("Local", (), {})()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: sys.__stdout__, "not in attributes"),
        (threading.Lock, "not in attributes"),
        (itertools.count, "not in attributes"),
        (lambda: (x for x in ()), "not in attributes"),
        (torch._C.FileCheck, "not in attributes"),
        (lambda: np.ma.array([1]), "not in attributes"),
        (lambda: lambda: 1, "hold no code"),
        (lambda: torch.optim.SGD([torch.zeros(1)]), "before the loop"),
        (local_instance, "top level"),
        (lambda: {Box(): 1}, "no plain value"),
    ],
)
def test_what_cannot_be_saved_is_named_with_an_exclude_that_works(folder, reference, make, reason):
    def script(folder, **options):
        with quiet_run(folder) as run:
            holder = Box(parts=[Box(odd=None, count=0)])
            run.track(env=sl.attributes(holder, **options))
            for _ in run.steps(1):
                holder.parts[0].odd, holder.parts[0].count = make(), 1
        return holder.parts[0]

    with pytest.raises(UnstorableError, match=rf"env\.parts\[0\]\.odd, .*{reason}") as error:
        script(reference)
    advised = re.search(r"exclude=\['(.*)'\]", str(error.value))[1]
    script(folder, exclude=[advised])
    assert vars(script(folder, exclude=[advised])) == {"count": 1, "odd": None}


def test_a_clock_is_saved_like_any_number_unless_it_is_excluded(tmp_path):
    def runs(**options):
        folders = [tmp_path / f"{name}{len(options)}" for name in "ab"]
        for folder in folders:
            with quiet_run(folder) as run:
                run.track(env=sl.attributes(Box(inner=Box(began=time.perf_counter())), **options))
                list(run.steps(1))
        return sl.diff_runs(*folders)

    assert [x.path for x in runs().state] == ["env.inner.began"]
    assert runs(exclude="*.began").equal


def test_a_chain_that_is_too_deep_is_refused_by_its_path():
    chain = functools.reduce(lambda inner, _: Box(next=inner), range(2000), None)
    with pytest.raises(UnstorableError, match=r"Box\.next\.next.* levels deep"):
        sl.attributes(chain).state_dict()


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        (np.zeros(4), r"shape \[3\], and now has \[4\]"),
        (np.zeros(3, "f4"), "dtype"),
        (np.broadcast_to(1.0, 3), "read-only"),
        ([], "is now a list"),
    ],
)
def test_a_resume_refuses_a_part_that_is_built_otherwise(folder, now, problem):
    def script(part, die):
        with quiet_run(folder, save_every=1) as run:
            run.track(buffer=sl.attributes(Box(part=part)))
            for _ in run.steps(3):
                die_at(run, die)

    killed(script, np.zeros(3), 2)
    with pytest.raises(ResumeError, match=rf"buffer\.part .*{problem}"):
        script(now, None)


@pytest.mark.parametrize("kind", ["this:Poem", "subprocess:Popen", "functools:partial", "os:system", "fixed"])
def test_loading_imports_nothing_and_makes_no_function(kind):
    view = sl.attributes(saved := Box())
    saved.part = Slotted()
    state = view.state_dict()
    state["@kinds"][state["part"]["@"]] = kind
    with pytest.raises(CheckpointError, match=r"Box\.part"):
        sl.attributes(Box()).load_state_dict(state)
    assert "this" not in sys.modules


def test_the_resume_check_notices_what_was_excluded_wrongly(folder):
    def script(die):
        with quiet_run(folder, save_every=4) as run:
            holder = Box(rng=np.random.default_rng(0), total=np.zeros(2))
            run.track(holder=sl.attributes(holder, exclude="rng"))
            for _ in run.steps(8):
                die_at(run, die)
                holder.total += holder.rng.random(2)

    killed(script, 7)
    script(None)
    assert sl.read_run(folder).starts[-1]["check"] == "differs"


def test_the_error_for_an_untrackable_object_points_to_attributes_and_to_the_module_inside(folder):
    with quiet_run(folder) as run:
        with pytest.raises(UsageError, match=r"sl\.attributes\(ema\).*ema\.module"):
            run.track(ema=Box(decay=0.9, module=nn.Linear(1, 1)))
        with pytest.raises(UsageError, match="as it is"):
            sl.attributes(np.zeros(2))
