"""The console in a real Jupyter kernel."""

import nbclient
import nbformat

SETUP = """
from steadyloop.trackers.console import Console, Progress
def train():
    console = Console()
    for step in range(1, 6):
        console.update(Progress(step, fraction=step / 10, rows=[{"<b>loss": 0.5}]))
    return console
"""


def test_a_notebook_gets_one_display_that_updates_in_place_and_ends_as_a_summary():
    cells = [
        SETUP + "running = train()",
        "console = train(); print('mine'); console.evaluation(5, 0, {'val/acc': 1}); console.end_loop()",
        "train().close(); import sys; assert 'ipywidgets' not in sys.modules",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=120, kernel_name="python3").execute()
    (live,), (summary, *printed), (interrupted,) = (cell.outputs for cell in notebook.cells)

    assert '<progress value="0.5000"' in live.data["text/html"]
    assert "&lt;b&gt;loss 0.5" in live.data["text/html"]
    assert list(summary.data) == ["text/plain"]
    assert summary.data["text/plain"].startswith("reached step 5")
    assert "".join(output.text for output in printed) == "mine\nepoch 1  step 5 | val/acc 1\n"
    assert interrupted.data["text/plain"].startswith("step 5 | 50%")
