import copy
import json
import math
import pickle

import numpy as np
import pytest
import torch
from support.classic_cases import assert_matches, cases

from steadyloop.classic import dicts
from steadyloop.classic.dicts import ObjectDict, agg_dict, agg_logs, hparams_power, round_values
from steadyloop.errors import UsageError


def with_tensors(row):
    return {key: with_tensors(value) if isinstance(value, dict) else torch.tensor(value) for key, value in row.items()}


@cases("agg_dict", "agg_logs")
def test_means_follow_the_contract(case):
    outputs = case["inputs"]["outputs"]
    if case["inputs"]["as_tensors"]:
        outputs = with_tensors(outputs) if isinstance(outputs, dict) else list(map(with_tensors, outputs))
    assert_matches(getattr(dicts, case["name"])(outputs), case["expected"])


@cases("round_values", "hparams_power")
def test_rounding_and_powers_follow_the_contract(case):
    given = json.loads(json.dumps(case["inputs"]).replace('"nan"', "NaN"))
    assert_matches(getattr(dicts, case["name"])(**given), case["expected"])


def edited(found):
    found.b = 2
    found["c"] = 3
    del found.a
    return {"items": dict(found), "c": found.c, "vars": vars(found)}


@cases("ObjectDict")
def test_object_dict_follows_the_contract(case):
    action = {
        "set attribute b=2, set item c=3, delete attribute a": edited,
        "hasattr zz": lambda found: hasattr(found, "zz"),
        "deepcopy": copy.deepcopy,
        "copy(b=2)": lambda found: found.copy(b=2),
        "copy(a=2)": lambda found: found.copy(a=2),
    }[case["inputs"]["do"]]
    assert_matches(action(ObjectDict(case["inputs"]["init"])), case["expected"])


def test_every_element_counts_once_whatever_holds_it():
    values = [torch.ones(2, 2, requires_grad=True), np.array([2, 3]), np.float32(4), 5, torch.tensor([True, False])]
    assert agg_dict([*({"x": value} for value in values), {"late": 1}]) == {"x": 19 / 10}
    assert agg_dict([{"x": torch.ones(1001, dtype=torch.bfloat16)}]) == {"x": 1.0}


def test_nothing_to_average_is_no_error():
    assert agg_dict([]) == agg_logs([]) == {}
    assert math.isnan(agg_dict([{"x": torch.empty(0)}])["x"])


def test_nested_logs_keep_their_keys_at_any_depth():
    first = {"loss": 1.0, "log": {"kl": 2.0, "deep": {"p": 1.0}}}
    assert agg_logs(first) == {"agg_loss": 1.0, "log": {"agg_kl": 2.0, "deep": {"agg_p": 1.0}}}
    assert agg_logs([first, {"loss": 2.0}, {"log": {"kl": 4.0}}]) == {
        "agg_loss": 1.5,
        "log": {"agg_kl": 3.0, "deep": {"agg_p": 1.0}},
    }


@pytest.mark.parametrize("value", ["text", None, {"nested": 1.0}])
def test_what_cannot_be_averaged_is_named(value):
    with pytest.raises(UsageError, match="'x'"):
        agg_logs([{"x": 1.0}, {"x": value}])


def test_only_floats_are_rounded_and_in_a_copy():
    given = {"a": 0.987, "n": 987, "log": {"b": np.float32(-1234.5), "far": math.inf}}
    assert round_values(given) == {"a": 0.99, "n": 987, "log": {"b": -1200.0, "far": math.inf}}
    assert given["a"] == 0.987


def test_items_are_attributes():
    found = ObjectDict(a=1)
    assert edited(found) == {"items": {"b": 2, "c": 3}, "c": 3, "vars": {"b": 2, "c": 3}}
    assert not hasattr(found, "a")
    with pytest.raises(AttributeError, match="'a'"):
        del found.a
    assert (found.copy(b=5).b, found.b) == (5, 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda found: pickle.loads(pickle.dumps(found))])
def test_an_object_dict_survives_copying(clone):
    given = ObjectDict(inner=ObjectDict(sizes=[1]))
    found = clone(given)
    found.inner.sizes.append(2)
    assert type(found) is ObjectDict
    assert (found, given) == ({"inner": {"sizes": [1, 2]}}, {"inner": {"sizes": [1]}})


def test_powers_are_set_in_place_and_only_the_suffix_goes():
    given = ObjectDict(max_power_draw_power=3.5, power=1)
    assert hparams_power(given) is given
    assert given == {"max_power_draw_power": 3.5, "power": 1, "max_power_draw": 11}
