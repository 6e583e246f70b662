"""Stepper(pieces=) in one process: its gradients, what the script sees of a batch, and what it refuses."""

import copy
import dataclasses
import functools
import itertools
import math
import types

import pytest
import torch
from support.runs import assert_identical, die_at, points, quiet_run, resumes_exactly, small_model
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import steadyloop as sl
from steadyloop.distributed.tree import Node, owned
from steadyloop.errors import UsageError


def brackets(node, known=lambda node: None):
    return node.total(lambda x: known(x) or (f"{x.span[0]}" if len(x.span) == 1 else None), "({}+{})".format)


def test_the_tree_has_the_shape_that_saved_runs_depend_on():
    assert brackets(Node(8)) == "(((0+1)+(2+3))+((4+5)+(6+7)))"
    assert brackets(Node(6)) == "(((0+1)+2)+((3+4)+5))"


@pytest.mark.parametrize("pieces", [1, 2, 3, 7, 8, 12, 31, 64])
def test_the_ranks_subtrees_cover_every_piece_once_and_are_few(pieces):
    for processes in range(1, pieces + 1):
        own = [Node(pieces).within(owned(pieces, rank, processes)) for rank in range(processes)]
        assert [number for nodes in own for node in nodes for number in node.span] == list(range(pieces))
        assert all(1 <= len(nodes) <= (1 if processes.bit_count() == 1 else math.log2(pieces) + 1) for nodes in own)
        sums = {node: brackets(node) for node in itertools.chain(*own)}
        assert Node(pieces).total(sums.get, "({}+{})".format) == brackets(Node(pieces))


def tracked(run, model, pieces=4, **options):
    stepper = sl.Stepper(model, torch.optim.SGD(model.parameters(), lr=0.1), pieces=pieces, **options)
    run.track(model=model, opt=stepper.optimizer, stepper=stepper)
    return stepper


@pytest.mark.parametrize("micro_batch", [None, 2])
@pytest.mark.parametrize("by_tokens", [False, True])
def test_the_update_is_that_of_the_whole_batch(tmp_path, by_tokens, micro_batch):
    model = nn.Linear(4, 3).double()
    reference = copy.deepcopy(model)

    def loss_fn(model, x, y):
        losses = functional.cross_entropy(model(x.double()), y, reduction="none")
        return sl.Mean((losses * y).sum(), y.sum()) if by_tokens else losses.mean()

    with quiet_run(tmp_path) as run:
        stepper = tracked(run, model, micro_batch=micro_batch)
        for x, y in run.batches(sl.Loader(points(24), 11)):  # 11, 11 and 2
            loss = stepper(lambda piece: loss_fn(model, *piece), (x, y))
            expected = loss_fn(reference, x, y)
            expected = expected.total / expected.count if by_tokens else expected
            gradients = torch.autograd.grad(expected, list(reference.parameters()))
            torch.testing.assert_close([loss, model.weight.grad, model.bias.grad], [expected, *gradients])
            reference.load_state_dict(model.state_dict())


def test_without_a_run_it_accumulates_over_the_pieces():
    model, sizes = nn.Linear(1, 1, bias=False), []
    stepper = sl.Stepper(model, torch.optim.SGD(model.parameters(), lr=0.1), pieces=3)
    stepper(lambda x: (sizes.append(len(x)), model(x).mean())[1], torch.arange(7.0).view(7, 1))
    assert (sizes, model.weight.grad.item()) == ([3, 2, 2], pytest.approx(3))


def test_every_piece_step_and_seed_draws_other_numbers_and_the_loop_draws_on_undisturbed(tmp_path):
    drawn, own = [], torch.Generator()
    for seed in (0, 1):
        with quiet_run(tmp_path / str(seed), seed=seed) as run:
            stepper = tracked(run, model := nn.Linear(4, 1))
            run.track(own=own)

            def loss_fn(_, model=model):
                drawn.extend([torch.rand(()).item(), torch.rand((), generator=own).item()])
                return model.weight.sum()

            for _ in run.steps(2):
                before = torch.get_rng_state(), own.get_state()
                stepper(loss_fn, None), stepper(loss_fn, None)
                assert_identical((torch.get_rng_state(), own.get_state()), before)
    assert len(set(drawn)) == len(drawn) == 2 * 2 * 2 * 4 * 2


def test_batch_norm_keeps_the_statistics_of_the_first_piece_as_ddp_keeps_those_of_rank_0(tmp_path):
    model, reference = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    with quiet_run(tmp_path) as run:
        stepper = tracked(run, model)
        for x, _ in run.batches(sl.Loader(points(24), 12)):
            stepper(lambda x: model(x).square().mean(), x)
            reference(x[:3])
    assert_identical(list(model.buffers()), list(reference.buffers()))


@dataclasses.dataclass
class Named:
    x: torch.Tensor
    names: list
    mask: torch.Tensor | None = None


COLLATORS = {
    "padded": lambda rows: (pad_sequence(rows, batch_first=True), torch.tensor([len(x) for x in rows])),
    "time first": pad_sequence,
    "square": lambda rows: torch.stack([x[: len(rows)] for x in rows], 1),
    "end to end": lambda rows: {"x": torch.cat(rows), "scale": rows[0].sum().item(), "kind": "text"},
    "listed": lambda rows: (list(rows), [{"size": torch.tensor(len(x))} for x in rows]),
    "time first, of one length": lambda rows: torch.stack([x[:1].repeat(5) for x in rows], 1),
    "zipped": lambda rows: tuple(zip(*[(x, x, x) for x in rows], strict=True)),
    "packed": lambda rows: pack_sequence(rows, enforce_sorted=False),
    "dataclass": lambda rows: Named(torch.stack([x[:3] for x in rows]), [str(len(x)) for x in rows], torch.eye(5)),
}


@pytest.mark.parametrize("size", [2, 11, 12])
@pytest.mark.parametrize("collate", COLLATORS.values(), ids=COLLATORS)
def test_the_loss_function_gets_each_piece_as_it_was_collated(tmp_path, collate, size):
    rows, seen = [torch.arange(3.0 + index % 5) + index for index in range(size)], []
    with quiet_run(tmp_path) as run:
        stepper = tracked(run, model := nn.Linear(1, 1))
        for batch in run.batches(sl.Loader(rows, size, collate_fn=collate)):
            stepper(lambda piece: (seen.append(piece), model.weight.sum())[1], batch)
    pieces = [[rows[i] for i in part] for part in torch.arange(size).tensor_split(4) if len(part)]
    assert repr(seen) == repr([collate(piece) for piece in pieces])


def test_a_batch_may_be_changed_in_the_loop_but_what_could_not_be_joined_says_so(tmp_path):
    rows, seen = [torch.ones(2 + index) for index in range(4)], []
    with quiet_run(tmp_path) as run:
        stepper = tracked(run, model := nn.Linear(1, 1), pieces=2)
        for x, lengths in run.batches(sl.Loader(rows, 4, collate_fn=COLLATORS["padded"])):
            assert (len(x), lengths.tolist()) == (4, [2, 3, 4, 5])
            for use in (
                lambda x: x * 2,
                lambda x: x[:, 1:],
                lambda x: x.shape,
                torch.relu,
                lambda x: x != 0,
                lambda x: x.to(torch.half),
            ):
                with pytest.raises(UsageError, match="into the loss function"):
                    use(x)
            with pytest.raises(UsageError, match="has 3 entries"):
                stepper(lambda _: model.weight.sum(), (x, lengths[1:]))
            lengths += 10
            stepper(lambda piece: (seen.append(piece), model.weight.sum())[1], (x.to(run.device), lengths, -lengths, 5))
    assert [(x.shape, a.tolist(), b.tolist(), c) for x, a, b, c in seen] == [
        ((2, 3), [12, 13], [-12, -13], 5),
        ((2, 5), [14, 15], [-14, -15], 5),
    ]


def test_a_list_of_images_that_the_loop_has_mapped_is_not_cut_along_their_channels(tmp_path):
    images, seen = [torch.full((3, 2, 2 + index), index) for index in range(3)], []
    with quiet_run(tmp_path) as run:
        stepper = tracked(run, model := nn.Linear(1, 1), pieces=3)
        for batch in run.batches(sl.Loader(images, 3, collate_fn=list)):
            stepper(lambda piece: (seen.append(piece), model.weight.sum())[1], [x + 1 for x in batch])
    assert_identical(seen, [[x + 1] for x in images])


def test_samples_that_a_short_batch_of_another_loader_leaves_without_a_piece_get_a_warning(tmp_path):
    with quiet_run(tmp_path) as run:
        stepper, cycle = tracked(run, model := nn.Linear(4, 1)), sl.Loader(points(), 8).cycle()
        run.track(cycle=cycle)
        for batch in run.batches(sl.Loader(points(2), 4)):
            with pytest.warns(UserWarning, match="drop_last=True"):
                stepper(lambda piece: model(piece[1][0]).sum(), (batch, next(cycle)))


def test_a_piece_that_counts_no_tokens_and_a_weight_that_is_listed_twice_have_their_gradients():
    model = nn.Linear(1, 1, bias=False)
    with pytest.warns(UserWarning, match="duplicate"):
        stepper = sl.Stepper(model, torch.optim.SGD([model.weight] * 2, lr=0), pieces=2)
    stepper(lambda x: sl.Mean(model(x).sum(), (x > 1).sum()), torch.tensor([[1.0], [1], [3], [5]]))
    assert model.weight.grad.item() == (1 + 1 + 3 + 5) / 2


def test_stages_with_a_cycle_and_a_stepper_each_resume_exactly_and_in_silence(tmp_path, capsys):
    def script(folder, die):
        with quiet_run(folder, save_every=2) as run:
            cycles, model = [sl.Loader(points(), size).cycle() for size in (7, 12)], small_model()
            run.track(first=cycles[0], second=cycles[1], model=model)
            for epoch in run.epochs(2):
                stepper = tracked(run, model)
                for _ in run.steps(4):
                    die_at(run, die)
                    loss = stepper(
                        lambda piece: functional.cross_entropy(model(piece[0]), piece[1]), next(cycles[epoch])
                    )
                    run.log(loss=loss)
        return model.state_dict()

    resumes_exactly(script, tmp_path / "a", tmp_path / "b", [5, 7])
    assert "warning" not in capsys.readouterr().err


def test_it_resumes_exactly_around_skipped_steps(tmp_path):
    def script(folder, die):
        with quiet_run(folder, save_every=2, skip_steps=[4]) as run:
            stepper = tracked(run, model := small_model())
            for batch in run.batches(sl.Loader(points(), 8, shuffle=True), steps=8):
                die_at(run, die)
                run.log(loss=stepper(lambda piece: functional.cross_entropy(model(piece[0]), piece[1]), batch))
        return model.state_dict()

    resumes_exactly(script, tmp_path / "a", tmp_path / "b", [1, 5])


def test_the_thread_count_follows_the_environment_alone_and_is_put_back(tmp_path, monkeypatch, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(2)
    with quiet_run(tmp_path) as run:
        tracked(run, nn.Linear(1, 1))
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == 2


def test_what_still_depends_on_the_process_count_is_said(tmp_path, capsys):
    with quiet_run(tmp_path) as run:
        stepper, other = tracked(run, model := nn.Linear(4, 1)), nn.Linear(1, 1)
        run.track(other=other, second=torch.optim.SGD(other.parameters()))
        for x, _ in run.batches(sl.Loader(points(8), 8)):
            stepper(lambda x: model(x).mean(), x + torch.randn_like(x))
        for _ in run.steps(2):
            stepper.optimizer.step()
    said = capsys.readouterr().err
    assert "`second` has no such stepper" in said
    assert "stepped without the stepper" in said
    assert "Move the draws into the loss function" in said


def test_other_pieces_at_a_resume_are_a_known_reason_for_other_bits(tmp_path, capsys):
    for pieces, steps in [(4, 2), (2, 3)]:
        with quiet_run(tmp_path) as run:
            stepper = tracked(run, model := nn.Linear(4, 1), pieces)
            for x, _ in run.batches(sl.Loader(points(8), 8), steps=steps):
                stepper(lambda x, model=model: model(x).mean(), x)
    assert "no longer exact bit for bit:\n  pieces: 4 -> 2" in capsys.readouterr().err


def untracked(run):
    model = nn.Linear(1, 1)
    stepper = sl.Stepper(model, torch.optim.SGD(model.parameters()), pieces=2)
    for _ in run.steps(1):
        stepper(lambda _: model.weight.sum(), None)


def sparse(run):
    stepper = tracked(run, model := nn.Embedding(3, 2, sparse=True))
    stepper(lambda x: model(x).sum(), torch.tensor([0, 1]))


def wrapped(run):
    stepper = tracked(run, model := nn.Linear(4, 1))
    for x, _ in run.batches(sl.Loader(points(), 4)):
        stepper(lambda piece: model(piece.x).sum(), types.SimpleNamespace(x=x))


def drawing_inside(run):
    stepper, cycle = tracked(run, model := nn.Linear(4, 1)), sl.Loader(points(), 4).cycle()
    run.track(cycle=cycle)
    stepper(lambda _: model(next(cycle)[0]).sum(), None)


def by_rank(run):
    tracked(run, nn.Linear(4, 1))
    list(run.batches(sl.Loader(points(), 4, sampler=[0, 1], sharded=True)))


def two_counts(run):
    run.track(other=sl.Stepper(nn.Linear(1, 1), tracked(run, nn.Linear(1, 1)).optimizer, pieces=3))


@pytest.mark.parametrize(
    ("script", "options", "words"),
    [
        (untracked, {}, r"Add run.track\(stepper=stepper\)"),
        (wrapped, {}, "build that object in the loss function"),
        (drawing_inside, {}, "Take it in the loop"),
        (lambda run: tracked(run, nn.Embedding(2, 2, max_norm=1)), {}, "max_norm"),
        (sparse, {}, "sparse=False"),
        (by_rank, {}, "does not split by rank"),
        (two_counts, {}, "Make them equal"),
        (lambda run: tracked(run, nn.SyncBatchNorm(2)), {}, "SyncBatchNorm"),
        (lambda run: tracked(run, nn.Linear(1, 1), micro_batch="auto"), {}, "Pass a number as micro_batch"),
        (lambda run: tracked(run, nn.Linear(1, 1), pieces=0), {}, "pieces"),
        (lambda run: tracked(run, nn.Linear(1, 1)), {"reseed": False}, "reseed=False"),
    ],
)
def test_what_cannot_be_made_equal_is_refused_with_a_remedy(tmp_path, script, options, words):
    with pytest.raises(UsageError, match=words), quiet_run(tmp_path, **options) as run:
        script(run)
