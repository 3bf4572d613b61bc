"""`linear_divergence` against float64."""

import pytest
import torch
from distilling import BETAS, OPTIONS, arguments, assert_matches

each_beta = pytest.mark.parametrize("beta", BETAS.values(), ids=BETAS)


@each_beta
@pytest.mark.parametrize("options", OPTIONS)
def test_each_option_matches_float64(device, options, beta):
    assert_matches(arguments(device, rows=(3, 7), beta=beta, **OPTIONS[options]))


@each_beta
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(device, dtype, beta):
    assert_matches(arguments(device, dtype, beta=beta, bias=True))
