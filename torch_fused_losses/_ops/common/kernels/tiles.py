"""The loss's arithmetic on one (rows, classes) tile, shared by the row kernels and the matmul epilogues."""

import triton
import triton.language as tl

from .constants import LEAST_EXPONENT, LOG_SUM, RATE, SAMPLE_WEIGHT, SHIFT, TARGET_GRADIENT
from .transform import apply_transform, grad_scaled, times_scale


@triton.jit
def exp(x):
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def finite(exponent):
    return tl.maximum(exponent, LEAST_EXPONENT)


@triton.jit
def by_class(values, class_weight, columns, classes):
    if class_weight is not None:
        values *= tl.load(class_weight + columns, (columns >= 0) & (columns < classes), other=0.0).to(tl.float32)
    return values


@triton.jit
def soft_label(probabilities, at, class_weight, columns, mask, classes, smoothing):
    """The class-weighted share of the label that smoothing and probability targets put on each class."""
    amount = tl.cast(smoothing, tl.float32)
    q = tl.zeros(columns.shape, tl.float32) + amount / classes
    if probabilities is not None:
        q += (1.0 - amount) * tl.load(probabilities + at + columns, mask, other=0.0).to(tl.float32)
    return tl.where(mask, by_class(q, class_weight, columns, classes), 0.0)


@triton.jit
def shift_for(row_max):
    """What to subtract before exponentiating: the maximum, unless there is none."""
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def argmax_key(z):
    """Ranks NaN first, as `torch.argmax` does. An infinite logit makes the other statistics NaN all the same."""
    return tl.where(z != z, float("inf"), z)


@triton.jit
def first_column(key, row_max, columns):
    """The lowest column at which each row has its `row_max`."""
    return tl.min(tl.where(key == row_max[:, None], columns, 2**31 - 1), 1)


@triton.jit
def load_ids(ids, row, present, ignore_index, classes):
    """Each row's target column (-1 if it has none), and whether the row counts."""
    column = tl.full(row.shape, -1, tl.int32)
    live = present
    if ids is not None:
        wide = tl.load(ids + row, present, other=0).to(tl.int64)
        live = present & (wide != ignore_index)
        column = tl.where(live & (wide >= 0) & (wide < classes), wide, -1).to(tl.int32)
    return column, live


@triton.jit
def scaled_logit_gradient(
    coefficients,
    z,
    columns,
    mask,
    probabilities,
    at,
    class_weight,
    probability_gradient,
    classes,
    transform,
    inverse,
    smoothing,
    SOFT_LABEL: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
):
    """The gradient of the scaled logits that the cap turned into the tile `z`, zero outside any `mask`."""
    target, shift, rate, entropy_rate, target_gradient, share, log_sum = coefficients
    centred = z - shift[:, None]
    if WITH_ENTROPY:
        gradient = (rate[:, None] + entropy_rate[:, None] * finite(centred)) * exp(centred)
    else:
        gradient = rate[:, None] * exp(centred)
    if SOFT_LABEL:
        gradient -= share[:, None] * soft_label(probabilities, at, class_weight, columns, mask, classes, smoothing)
    if probability_gradient is not None:
        surprise = (share * (1.0 - tl.cast(smoothing, tl.float32)))[:, None] * (log_sum[:, None] - centred)
        tl.store(probability_gradient + at + columns, by_class(surprise, class_weight, columns, classes), mask)
    gradient = tl.where(columns == target[:, None], target_gradient[:, None], gradient)
    gradient = grad_scaled(gradient, z, transform, inverse)
    if mask is not None:
        gradient = tl.where(mask, gradient, 0.0)
    return gradient


@triton.jit
def logit_gradient(
    coefficients,
    raw,
    columns,
    mask,
    probabilities,
    at,
    class_weight,
    transform,
    probability_gradient,
    classes,
    inverse,
    smoothing,
    SOFT_LABEL: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    EXACT: tl.constexpr,
):
    """The gradient of a tile of fp32 logits, zero outside any `mask`, and each row's share of the scale's."""
    gradient = scaled_logit_gradient(
        coefficients,
        apply_transform(raw, transform, inverse, EXACT),
        columns,
        mask,
        probabilities,
        at,
        class_weight,
        probability_gradient,
        classes,
        transform,
        inverse,
        smoothing,
        SOFT_LABEL,
        WITH_ENTROPY,
    )
    grad_scale = tl.sum(tl.where(gradient == 0.0, 0.0, gradient * raw), 1)  # a masked logit would give 0 * -inf
    return times_scale(gradient, transform), grad_scale


@triton.jit
def load_coefficients(rows, entropy_rates, tokens, row, live, target, factor):
    """What `logit_gradient` needs of each row, given its upstream gradient `factor`. Other rows come out zero."""
    field = tl.cast(tokens, tl.int64)
    return (
        target,
        tl.load(rows + SHIFT * field + row, live, other=float("inf")),
        tl.load(rows + RATE * field + row, live, other=0.0) * factor,
        0.0 if entropy_rates is None else tl.load(entropy_rates + row, live, other=0.0),
        tl.load(rows + TARGET_GRADIENT * field + row, live, other=0.0) * factor,
        tl.load(rows + SAMPLE_WEIGHT * field + row, live, other=0.0) * factor,
        tl.load(rows + LOG_SUM * field + row, live, other=0.0),
    )


@triton.jit
def as_operand(x, PRECISION: tl.constexpr):
    """Rounded to TF32, if the matmuls run in it. Tensor cores would truncate, which biases every sum."""
    if PRECISION == "tf32":
        x = tl.where(x != x, x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True))
    return x
