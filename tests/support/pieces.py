"""Run scripts/in_pieces.py on changing numbers of processes."""

import signal

from support.processes import command, outputs_of, started_ranks

import steadyloop as sl


def ended(count, *arguments, **variables):
    with started_ranks(count, command("in_pieces.py", *arguments), **variables) as processes:
        return "\n".join(outputs_of(processes)), [process.returncode for process in processes]


def move(root, scenario, stops, **variables):
    """Kill the job at each step, and start it again on another number of processes."""
    for count, step in stops:
        output, codes = ended(count, root, f"{scenario}:{step}", **variables)
        assert (-signal.SIGKILL in codes) if step else codes == [0] * count, output
        assert "warning" not in output.lower(), output
    starts = sl.read_run(root / scenario).starts
    assert [start["world_size"] for start in starts] == [count for count, _ in stops]
    assert [start["check"] for start in starts[1:]] == ["confirmed"] * (len(stops) - 1)
