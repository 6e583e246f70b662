import pytest

import steadyloop as sl


@pytest.mark.parametrize("name", sl.__all__)
def test_every_public_name_can_be_imported(name):
    value = getattr(sl, name)
    assert name == "__version__" or value.__name__.rpartition(".")[2] == name


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="'Runn'"):
        _ = sl.Runn
