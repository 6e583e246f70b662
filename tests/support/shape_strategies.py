"""Descriptions of scripts for `support.shapes`."""

from hypothesis import strategies as st

ACTIONS = [
    "draw",
    "evaluate",
    "predict",
    "mean",
    "schedule",
    "count",
    "log",
    "save",
    "cycle",
    "freeze",
    "mode",
]
actions = st.lists(st.sampled_from(ACTIONS), max_size=3)
batch_loops = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["pass", "limited", "steps", "torch"]),
        "length": st.integers(1, 5),
        "leave": st.none() | st.tuples(st.sampled_from(["break", "continue", "stop"]), st.integers(0, 3)),
        "accumulate": st.integers(1, 3),
        "step_first": st.booleans(),
        "inside": actions,
        "after": actions,
    }
)
epoch_loops = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["epochs", "epochs", "range"]),
        "length": st.integers(1, 4),
        "break": st.none() | st.integers(0, 2),
        "before": actions,
        "loops": st.lists(batch_loops, max_size=2),
        "after": actions,
    }
)
scripts = st.lists(epoch_loops | batch_loops, min_size=1, max_size=3)
