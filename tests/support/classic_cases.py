"""The contract's cases for steadyloop.classic, which are kept beside the checkout."""

import json
import math
from pathlib import Path

import pytest
import torch

FILE = Path(__file__).parents[3] / "shared" / "classic-values.json"


def cases(*names):
    """Parametrizes a test's `case` over the cases of these names, or skips it when the file is absent."""
    if not FILE.exists():
        return pytest.mark.parametrize("case", [pytest.param(None, marks=pytest.mark.skip(reason=f"no {FILE.name}"))])
    found = [case for case in json.loads(FILE.read_text(encoding="utf-8"))["cases"] if case["name"] in names]
    assert found, names
    return pytest.mark.parametrize("case", found, ids=[case["id"] for case in found])


def assert_matches(found, expected):
    """Floats to a relative 1e-6 and an absolute 1e-9, and everything else exactly."""
    if isinstance(found, torch.Tensor):
        found = found.tolist()
    if isinstance(expected, dict):
        assert set(found) == set(expected)
        for key, value in expected.items():
            assert_matches(found[key], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_matches(*pair)
    elif expected == "nan" and isinstance(found, float):
        assert math.isnan(found)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-6, abs=1e-9)
    else:
        assert found == expected
