"""Every option of both losses against float64."""

import pytest
import torch
from cases import DTYPES, OPTIONS, arguments, loss
from reference import assert_matches


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", OPTIONS)
def test_cross_entropy(device, dtype, options):
    assert_matches(loss, arguments(device, dtype, **OPTIONS[options]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", OPTIONS)
def test_linear_cross_entropy(device, dtype, options):
    assert_matches(loss, arguments(device, dtype, hidden=80, bias=True, **OPTIONS[options]))


@pytest.mark.parametrize("hidden", [None, 24])
@pytest.mark.parametrize("options", OPTIONS)
def test_float64(where, options, hidden):
    assert_matches(loss, arguments(where, torch.float64, hidden=hidden, bias=True, **OPTIONS[options]))
