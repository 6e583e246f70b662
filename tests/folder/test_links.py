import pytest
from support.runs import assert_same_run, contents, killed, train

import steadyloop as sl


def link_elsewhere(path):
    path.symlink_to(path.rename(path.parent.parent / "elsewhere"))


def test_the_checkpoints_may_be_a_link_to_another_disk(folder, reference):
    train(reference)
    killed(train, folder, 9)
    link_elsewhere(folder / "checkpoints")
    train(folder)
    assert_same_run(folder, reference)


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "log.txt"])
def test_a_linked_file_is_refused_by_name_before_anything_changes(folder, name):
    killed(train, folder, 3)
    link_elsewhere(folder / name)
    before = contents(folder)
    with pytest.raises(sl.errors.FolderError, match=f"{name} is a link.*Replace it"):
        train(folder)
    assert contents(folder) == before
