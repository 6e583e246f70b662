import io
import json
import math

import numpy as np
import PIL.Image
import pytest
import torch
from support.runs import assert_same_run, die_at, killed, quiet_run

import steadyloop as sl
from steadyloop.errors import FolderError, UsageError
from steadyloop.folder.media import media_path


def decoded(image):
    return np.asarray(PIL.Image.open(io.BytesIO(sl.Image(image).data)))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_every_layout_of_an_image_reads_back_with_pillow(channels, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, channels), dtype=np.uint8)
    first = torch.from_numpy(pixels).permute(2, 0, 1)
    PIL.Image.fromarray(pixels.squeeze()).save(tmp_path / "a.png")
    for form in (pixels, pixels.squeeze(), first, first / 255, tmp_path / "a.png", PIL.Image.open(tmp_path / "a.png")):
        assert np.array_equal(decoded(form), pixels.squeeze())


def test_values_outside_the_range_are_scaled_to_it_and_a_batch_becomes_a_grid():
    assert decoded(torch.tensor([[-1.0, 1.0], [math.nan, 0.6]], dtype=torch.float16)).tolist() == [[0, 255], [0, 204]]
    grid = decoded(torch.arange(3, dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 1, 2, 2))
    assert (grid.shape, grid[::4, ::4].tolist()) == ((6, 6), [[0, 1], [2, 255]])


@pytest.mark.parametrize(("values", "total"), [([1.0, math.nan, math.inf, 2.0], 2), ([1e20] * 3, 3), ([], 0)])
def test_a_histogram_counts_the_finite_values(values, total):
    content = json.loads(sl.Histogram(torch.tensor(values), bins=4).data)
    assert (sum(content["counts"]), len(content["edges"])) == (total, 5)


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: sl.Image(torch.zeros(5, 5, 5)), r"shape \(5, 5, 5\)"),
        (lambda: sl.Image(__file__), "not a PNG"),
        (lambda: sl.Text(b"bytes"), "takes a str"),
        (lambda: sl.Histogram(["a"]), "real numbers"),
        (lambda: sl.File("absent.txt"), "not a file"),
    ],
)
def test_what_cannot_be_media_is_refused_with_the_remedy(make, match):
    with pytest.raises(UsageError, match=match):
        make()


def media_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in (folder / "media").rglob("*.*")}


def test_media_is_kept_by_step_and_cut_back_with_the_history(folder, reference):
    def script(folder, die, lost=False):
        with quiet_run(folder, save_every=2) as run:
            for step in run.steps(4):
                die_at(run, die)
                run.log({"../loss": sl.Image(torch.rand(2, 2), caption="<b>"), "x": math.nan, "said": sl.Text("é")})
                if lost and step == 2:
                    run.log(lost=sl.File(__file__))

    script(reference, None)
    killed(script, folder, 3, lost=True)
    assert any("lost" in name for name in media_of(folder))
    script(folder, None)
    assert_same_run(folder, reference)
    assert media_of(folder) == media_of(reference)
    row = sl.read_run(folder).history[0]
    assert row["../loss"] == {"media": "image", "path": "media/1/0-3-_loss.png", "caption": "<b>"}
    assert media_path(folder, row["said"]).read_text(encoding="utf-8") == "é"


def test_a_history_cannot_point_outside_its_folder(folder, tmp_path):
    with quiet_run(folder) as run:
        run.log(said=sl.Text("a"))
    value = sl.read_run(folder).history[0]["said"]
    (folder / value["path"]).unlink()
    (folder / value["path"]).symlink_to(tmp_path)
    with pytest.raises(FolderError, match="is a link"):
        media_path(folder, value)
    (folder / "metrics.jsonl").write_text('{"step": 0, "said": {"media": "text", "path": "media/../../private"}}\n')
    with pytest.raises(FolderError, match="'said' is not a number"):
        _ = sl.read_run(folder).history


def test_media_logged_twice_under_one_name_is_refused(folder):
    with quiet_run(folder) as run, pytest.raises(UsageError, match="cannot be averaged"):
        for _ in range(2):
            run.log(said=sl.Text("a"))
