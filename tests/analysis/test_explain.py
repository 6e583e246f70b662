import contextlib
import json
import math
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.manual import PYTHON, ROOT, SHELL, blocks_of
from support.processes import SCRIPTS, command, run_to_end, started, torchrun
from support.runs import quiet_run
from torch import nn

import steadyloop as sl
from steadyloop.analysis.replay.causes import cause_of, course_of
from steadyloop.analysis.replay.incidents import curves_of, find_incident, losses_among
from steadyloop.analysis.replay.measured import steps_of
from steadyloop.checks.observers import observing
from steadyloop.checks.probes.watching import observer_for
from steadyloop.cli import main
from steadyloop.errors import NonFiniteError, UsageError

SCRIPT = SCRIPTS / "planted.py"
BAD, STEP = 333, 42

pytestmark = pytest.mark.usefixtures("forked")


def train(folder, plants, ranks=1):
    words = command("planted.py", folder, *plants.split())
    words = words if ranks == 1 else torchrun(ranks, words)
    with started(words) as process:
        output = process.communicate()[0]
    assert process.returncode == 0 or "NonFiniteError" in output or "not finite" in output, output
    return words


def line_of(mark):
    lines = SCRIPT.read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if mark in line.partition("  # ")[2].split()]
    return number


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("plants", "kind", "samples", "operation"),
    [
        ("nan", "nonfinite_sample", [BAD], ("where", "model", False)),
        ("inf cycle", "nonfinite_sample", [BAD], ("sub", None, False)),
        ("outlier", "outlier_sample", [BAD], None),
        ("log micro fp16", "operation", [BAD], ("log", None, False)),
        ("sqrt micro bf16 seldom", "operation", [BAD], ("sqrt", None, True)),
        ("overflow", "overflow", [], ("mul", "model", False)),
        ("masked", "masked_row", [BAD], ("softmax", "model.attention", False)),
        ("rate", "rate_jump", [], None),
    ],
)
def test_a_planted_failure_is_named_with_its_step_samples_and_line(folder, plants, kind, samples, operation):
    train(folder, plants)
    files = files_of(folder)
    found = sl.explain(folder, yes=True)

    rows = sl.read_run(folder).history
    assert found.step == next(x["step"] for x in rows if not math.isfinite(x.get("loss", x.get("objective"))))
    assert (found.kind, found.cause_step, found.bad_samples) == (kind, STEP, samples)
    assert (found.replay, found.repeated, found.notes) == ("same", True, [])
    assert found.indices == list(range(328, 336))
    assert found.learning_rate == {"opt": 6.0 if kind == "rate_jump" else 0.02}
    assert found.layers
    assert found.skip_steps == [STEP] * (kind != "rate_jump")
    assert found.commands["rewind"] == f"steadyloop rewind {folder} --to {STEP - 1}"
    assert "step 42 (run.step == 41)" in str(found)
    if operation:
        named = found.operation
        assert (named.name, named.module, named.backward) == operation
        assert (Path(named.file), named.line) == (SCRIPT, line_of(plants.split()[0]))
    else:
        assert found.step > STEP
    assert files_of(folder) == files


@pytest.mark.parametrize(("plants", "kind"), [("nan", "nonfinite_sample"), ("sqrt shard", "operation")])
def test_a_bad_sample_on_one_rank_is_blamed_there_and_not_on_the_collective(folder, plants, kind):
    words = train(folder, plants, ranks=2)
    found = sl.explain(folder, command=words)
    assert (found.kind, found.cause_step, found.bad_samples, found.replay) == (kind, STEP, [BAD], "same")
    assert [(x.rank, x.row) for x in found.samples] == [(1, 1)]
    assert (found.operation.rank, found.operation.line) == (1, line_of(plants.split()[0]))
    assert (found.indices, found.notes) == (list(range(328, 336)), [])
    assert found.commands["debug"].endswith(f"--pdb --rank 1 -- {shlex.join(words)}")


def test_a_failure_that_does_not_repeat_blames_no_sample(folder):
    train(folder, "glitch")
    found = sl.explain(folder, yes=True)
    assert (found.kind, found.step, found.cause_step, found.repeated) == ("not_repeated", STEP, STEP, False)
    assert (found.bad_samples, found.operation, found.skip_steps) == ([], None, [])
    assert "hardware" in found.cause


def test_the_findings_of_a_changed_script_are_not_passed_off_as_the_originals(folder, monkeypatch, capsys):
    train(folder, "inf")
    monkeypatch.setenv("PLANTED_EDIT", "1")
    assert main(["explain", str(folder), "--yes", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["kind"], found["step"], found["replay"]) == ("script_differs", STEP, "differs")
    assert (found["bad_samples"], found["operation"], found["commands"]) == ([], None, {})


def test_a_healthy_run_and_a_healthy_step_get_no_blame(folder):
    train(folder, "fp16")
    found = sl.explain(folder)  # It runs nothing, so it need not ask.
    assert (found.step, found.kind, found.bad_samples) == (None, "none", [])
    assert "no spike" in str(found)
    found = sl.explain(folder, STEP, yes=True)
    assert (found.step, found.kind, found.bad_samples, found.replay) == (STEP, "none", [], "same")
    assert (found.operation, found.layers, found.commands) == (None, [], {})
    with pytest.raises(UsageError, match="has no step 900"):
        sl.explain(folder, 900, yes=True)
    with pytest.raises(UsageError, match=r"Choose from \['loss'\]"):
        sl.explain(folder, metric="los")


@pytest.mark.parametrize("plants", ["sqrt silent", "log checked"], ids=["refused weights", "the script's own check"])
def test_an_error_leads_to_the_step_where_no_nan_was_logged(folder, plants):
    train(folder, plants)
    found = sl.explain(folder, yes=True)
    assert (found.step, found.kind, found.bad_samples, found.repeated) == (STEP, "operation", [BAD], True)


def test_a_compiled_model_is_traced_uncompiled_and_a_batch_drawn_by_hand_has_rows(folder):
    train(folder, "masked compile hand")
    found = sl.explain(folder, yes=True)
    assert (found.kind, found.bad_samples, found.replay) == ("masked_row", [], "same")
    assert ([x.row for x in found.samples], found.indices) == ([5], [])
    assert found.operation.line == line_of("masked")
    assert "without torch.compile" in found.notes[0]


def test_a_run_of_an_earlier_release_is_explained_by_its_rows(folder):
    released = ROOT / "tests/released"
    shutil.copytree(released / "b201abd/one-rank", folder)
    found = sl.explain(folder, 7, command=[sys.executable, released / "exact.py", folder])
    assert (found.step, found.kind, found.replay, found.notes) == (7, "none", "same", [])
    assert found.indices


@pytest.mark.cuda
def test_a_backward_pass_on_the_gpu_is_traced(folder):
    train(folder, "sqrt micro")
    assert sl.read_run(folder).starts[0]["device"].startswith("cuda")
    found = sl.explain(folder, yes=True)
    assert (found.kind, found.bad_samples, found.repeated) == ("operation", [BAD], True)
    assert (found.operation.backward, found.operation.line) == (True, line_of("sqrt"))


def test_the_page_does_what_it_says(tmp_path, monkeypatch, capsys):
    page, script = ROOT / "docs/loss-spike.md", tmp_path / "train.py"
    monkeypatch.chdir(tmp_path)
    script.write_text(blocks_of(page, PYTHON)[0].text)
    said, shown = [], []
    for block in blocks_of(page):
        if block.language == "text":
            shown.append(block.text)
        for line in block.commands() if block.language in SHELL else ():
            program, *words = shlex.split(line)
            if program == "python":
                if said:
                    (edited,) = re.findall(r"`(sl\.Run\(.*\))`", page.read_text())
                    script.write_text(re.sub(r"sl\.Run\(.*\)", edited, script.read_text()))
                run_to_end([sys.executable, *words])
            elif "--pdb" in words:
                launch = [sys.executable, "-m", "steadyloop", *words, "--yes"]
                typed = "p 1234 in run.indices\nq\n"
                assert "(Pdb) True" in subprocess.run(launch, input=typed, capture_output=True, text=True).stdout
            else:
                capsys.readouterr()
                assert main([*words, "--yes"]) == 0
                said += [capsys.readouterr().out] if words[0] == "explain" else []
    assert said == shown
    assert 1234 in torch.load("batch.pt")["indices"]
    suggested = re.findall(r"steadyloop .*|skip_steps=\[\d+\]", said[0])
    assert [page.read_text().count(text) for text in suggested] == [2] * 4


# The probes and the reasoning, within this process


def probed(folder, script, **orders):
    """The steps as the probes report them while `script(run)` trains."""
    events = []
    observer = observer_for(orders, lambda event, **details: events.append({"event": event, "rank": 0, **details}))
    with contextlib.suppress(NonFiniteError), observing(folder, observer), quiet_run(folder, allow_nonfinite=99) as run:
        script(run)
    steps = steps_of(json.loads(json.dumps(events)))
    assert [fault for step in steps for fault in step.ranks[0]["faults"]] == []
    return steps


def diagnose(tmp_path, script, step=None):
    steps = probed(tmp_path / "light", script, first=1)
    run = sl.read_run(tmp_path / "light")
    curves = curves_of(run.history)
    incident = find_incident(curves, losses_among(curves), {"starts": run.starts}, step)
    steps = [x for x in steps if x.number <= incident.until]
    if (course := course_of(incident, steps)) is None:
        return None
    traced = probed(tmp_path / "traced", script, first=course.failure.number - 1, trace=True)
    cause = cause_of(course, steps, traced[1])
    return cause.kind, cause.step.number, [x.index for x in cause.samples]


def regression(x, *, read=lambda batch: batch, extra=lambda out, x: 0.0, rate=lambda step: 0.02, **options):
    """16 steps of 4 samples. Sample 53 is in step 14."""

    def script(run):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))
        opt = torch.optim.SGD(model.parameters(), lr=0.0)
        run.track(model=model, opt=opt)
        for batch in run.batches(sl.Loader(x, batch_size=4, **options)):
            opt.param_groups[0]["lr"] = rate(run.step + 1)
            out = model(inputs := read(batch))
            loss = (out - 1).square().mean() + extra(out, inputs)
            opt.zero_grad()
            loss.backward()
            opt.step()
            run.log(loss=loss)

    return script


def points(value=None, shape=(4,)):
    x = torch.randn(64, *shape, generator=torch.Generator().manual_seed(0))
    if value is not None:
        x[53] = value
    return x


def test_the_probes_change_no_bit_and_cost_nothing_before_their_first_step(tmp_path):
    script = regression(points())
    assert probed(tmp_path / "none", script, first=99) == []
    for name, trace in (("light", False), ("traced", True)):
        assert [x.number for x in probed(tmp_path / name, script, first=3, trace=trace)] == list(range(3, 17))
        ours, theirs = (sl.read_run(tmp_path / x).load()["model"] for x in (name, "none"))
        assert all(torch.equal(ours[key], theirs[key]) for key in theirs)


def time_first(samples):
    return torch.stack(samples, 1)


def without_first(samples):
    return torch.stack(samples[1:]).flatten(1)


@pytest.mark.parametrize(
    ("collate", "read", "blamed"),
    [
        (time_first, lambda batch: batch.mean(0), 53),
        (list, lambda batch: torch.stack(batch).mean(1), 53),
        (lambda x: nn.utils.rnn.pack_sequence(x), lambda batch: batch.data[:4], 53),
        (lambda x: {"a": [torch.stack(x)], "b": "text"}, lambda batch: batch["a"][0].flip(0).mean(1), 53),
        (without_first, lambda batch: batch[:, :4], None),
    ],
    ids=["time first", "a list", "packed", "nested and reordered", "one dropped"],
)
def test_a_sample_is_found_in_any_batch_or_else_gets_no_index(tmp_path, collate, read, blamed):
    script = regression(list(points(math.nan, (4, 4))), read=read, collate_fn=collate)
    assert diagnose(tmp_path, script) == ("nonfinite_sample", 14, [blamed])


@pytest.mark.parametrize(
    ("extra", "blamed"),
    [
        (lambda out, x: x.T.abs().sum(0).log().mean(), [53]),
        (lambda out, x: (x / x.norm(dim=1, keepdim=True)).mean(), [53]),
        (lambda out, x: ((out * x).square().sum(1) ** 0.5).mean(), [53]),
        (lambda out, x: x.flip(0).abs().log().mean(), []),
    ],
    ids=["transposed", "zero by zero", "backward", "reordered"],
)
def test_the_rows_of_an_operation_are_traced_to_their_samples_or_to_none(tmp_path, extra, blamed):
    assert diagnose(tmp_path, regression(points(0.0), extra=extra)) == ("operation", 14, blamed)


def test_an_outlier_that_is_drawn_by_hand_is_found_among_the_models_inputs(tmp_path):
    def script(run):
        model, x = nn.Linear(4, 1), points(1e3)
        run.track(model=model, opt=(opt := torch.optim.Adam(model.parameters())))
        stepper = sl.Stepper(model, opt)
        for step in run.steps(16):
            run.log(loss=stepper(lambda rows: model(rows).square().mean(), x[4 * step : 4 * step + 4]))

    assert diagnose(tmp_path, script) == ("outlier_sample", 14, [None])


def test_a_rate_that_jumps_for_one_step_is_the_cause_and_a_warm_up_is_not(tmp_path):
    script = regression(points(), rate=lambda step: 20.0 if step == 12 else 0.02)
    assert diagnose(tmp_path / "jump", script) == ("rate_jump", 12, [])
    script = regression(points(1e3), rate=lambda step: 0.002 * max(step - 11, 1e-6))
    assert diagnose(tmp_path / "warm-up", script) == ("outlier_sample", 14, [53])


def test_a_large_value_that_does_no_harm_and_a_skipped_overflow_are_not_blamed(tmp_path):
    assert diagnose(tmp_path / "harmless", regression(points(1e6), read=torch.tanh), step=14) is None

    def overflowing(run):
        model = nn.Linear(4, 1)
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        run.track(model=model, opt=opt, stepper=(stepper := sl.Stepper(model, opt, precision="fp16")))
        for batch in run.batches(sl.Loader(points(), batch_size=4)):
            run.log(loss=stepper(lambda x: (model(x).float() - 9).square().mean(), batch))

    assert probed(tmp_path / "skipped", overflowing, first=2)[0].is_dropped
    assert diagnose(tmp_path, overflowing, step=2) is None


CURVES = {
    "noisy": lambda step, draw: 1 + 0.2 * draw.gauss(0, 1),
    "steep": lambda step, draw: (50 * math.exp(-step / 8) + 0.1) * (1 + 0.15 * draw.gauss(0, 1)),
    "negative": lambda step, draw: 5 * math.exp(-step / 50) - 5 + 0.2 * draw.gauss(0, 1),
    "smooth": lambda step, draw: 1 / step,
}


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("name", ["loss", "train/NLL", "J"])
def test_the_spike_is_found_under_any_name_and_none_where_there_is_none(curve, name):
    def incident():
        curves = curves_of(rows)
        return find_incident(curves, losses_among(curves), {})

    draw = random.Random(0)
    rows = [{"step": step, "lr": step / 7, name: CURVES[curve](step, draw)} for step in range(1, 400)]
    rows[200] |= {"val/loss": 1e3, "grad_norm": math.inf}
    rows[201] |= {"grad_norm": 1.0}
    assert incident() is None
    rows[99][name] += 4
    rows[299][name] += 8
    assert (incident().kind, incident().step) == ("spike", 300)
    rows[349][name] = math.nan
    assert (incident().kind, incident().step) == ("nonfinite", 350)
