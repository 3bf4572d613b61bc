"""The loss and its gradient on a chunk of rows of logits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._runtime.torch_internals import assert_on_device
from .dtypes import as_integers, statistics_dtype
from .loss import Loss
from .objective import Statistics, describe_rows, has_target, live_rows, shift_for
from .spec import LEAST_EXPONENT, GradCoefficients, Gradients, Partial, Row, ShardStats

WORKSPACE_BYTES = 2**26  # for logits that are in memory already
_TEMPORARIES = 6  # the most copies of a chunk that are alive at once


def check_ids(loss: Loss) -> None:
    if loss.ids is None:
        return
    ids = loss.ids.long()
    invalid = ~has_target(loss) & live_rows(loss)
    if not ids.is_cpu:
        assert_on_device(~invalid.any(), "torch_fused_losses: a target or index is neither a class id nor ignore_index")
    elif invalid.any():
        raise IndexError(
            f"class id {ids[invalid][0].item()} is out of bounds: a target or index must be in [0, {loss.classes}) "
            f"or equal ignore_index ({loss.ignore_index})"
        )


def chunks(loss: Loss, like: Tensor, workspace_bytes: int, width: int | None = None) -> Iterator[tuple[Tensor, Loss]]:
    """Flat row numbers and the loss on those rows. Ignored rows are skipped where that needs no wait for a device.

    A row's temporaries are as long as its classes, unless a `width` is given.
    """
    if loss.classes == 0:  # an empty shard
        return
    live = live_rows(loss).flatten()
    tokens = live.nonzero()[:, 0] if live.is_cpu else torch.arange(len(live), device=live.device)
    target = loss.target.flatten(0, -1 if loss.probabilities is None else -2)
    size = max(1, workspace_bytes // (_TEMPORARIES * (width or loss.classes) * statistics_dtype(like).itemsize))
    for first in range(0, len(tokens), size):
        index = tokens[first : first + size]
        sample_weight = None if loss.sample_weight is None else loss.sample_weight.flatten()[index]
        yield (
            index,
            loss._replace(target=target[index], sample_weight=sample_weight, transform=loss.transform.for_rows(index)),
        )


def soft_label(loss: Loss, like: Tensor, first_class: int = 0) -> Tensor:
    """The class-weighted share of the label that smoothing and probability targets put on each class."""
    q = torch.full_like(like, loss.label_smoothing / loss.classes)
    classes = slice(first_class, first_class + like.shape[-1])
    if loss.probabilities is not None:
        q.add_(loss.probabilities[..., classes], alpha=1 - loss.label_smoothing)
    return q if loss.class_weight is None else q.mul_(loss.class_weight[classes])


def _put(matrix: Tensor, columns: Tensor, values: Tensor) -> None:
    """Scatter along the rows, but for the columns that another shard has. Repeated columns must bring equal values."""
    inside = (columns >= 0) & (columns < matrix.shape[1])
    # A place outside repeats its row's first place inside, or else rewrites what is there.
    place = torch.arange(columns.shape[1], device=columns.device).where(inside, inside.byte().argmax(1, keepdim=True))
    columns = columns.gather(1, place).clamp(0, matrix.shape[1] - 1)
    matrix.scatter_(1, columns, values.gather(1, place).where(inside.gather(1, place), matrix.gather(1, columns)))


def _statistics(raw: Tensor, loss: Loss, entropy: bool) -> Statistics:
    z = loss.transform.apply(raw)
    row_max = z.amax(1)
    centred = z - shift_for(row_max)[:, None]
    target_logit = nothing = torch.full_like(row_max, -torch.inf)
    if loss.ids is not None:
        target_logit = z.gather(1, loss.ids.long().clamp(0, loss.classes - 1)[:, None])[:, 0].where(
            has_target(loss), nothing
        )
    del z
    mass = dot = torch.zeros_like(row_max)
    if loss.has_soft_label:
        q = soft_label(loss, centred)
        mass = q.sum(1)
        dot = q.mul_(centred).sum(1)
        del q
    if loss.ids is not None:
        _put(centred, loss.ids.long()[:, None], nothing[:, None])
    e = centred.exp() if entropy else centred.exp_()
    moment = centred.clamp_(min=LEAST_EXPONENT).mul_(e).sum(1) if entropy else None
    return Statistics(row_max, target_logit, e.sum(1), moment, mass, dot)


def describe(raw: Tensor, loss: Loss, entropy: bool = False) -> Tensor:
    """The `Row` table of logits without padding."""
    return describe_rows(_statistics(raw, loss, entropy), loss)


def clear(out: ShardStats) -> None:
    """The statistics of no classes."""
    out.target_logits.zero_()
    out.partials.zero_()[Partial.MAX].fill_(-torch.inf)


def shard_stats(raw: Tensor, loss: Loss, entropy: bool, with_argmax: bool, index: Tensor, out: ShardStats) -> None:
    """Fill these rows of a cleared `ShardStats`. Unlike the kernels', its max and argmax take in the target."""
    row_max, target_logit, others, moment, mass, dot = _statistics(raw, loss, entropy)
    fields = {
        Partial.SUM_EXP: others,
        Partial.MAX: row_max,
        Partial.MOMENT: moment,
        Partial.MASS: mass,
        Partial.DOT: dot,
    }
    for field, values in fields.items():
        if field < len(out.partials) and values is not None:
            out.partials[field, index] = values
    if with_argmax:
        as_integers(out.partials)[Partial.ARGMAX, index] = argmax(raw, loss).to(as_integers(row_max).dtype)
    out.target_logits[index] = target_logit.where(has_target(loss), 0)


def argmax(raw: Tensor, loss: Loss) -> Tensor:
    return loss.transform.apply(raw).argmax(1).where(live_rows(loss), 0)


def select_rows(coefficients: GradCoefficients, index: Tensor) -> GradCoefficients:
    rows, grad_output, divisor, *per_token = coefficients
    grad_output = grad_output.expand(rows.shape[1])[index]
    return GradCoefficients(rows[:, index], grad_output, divisor, *(None if t is None else t[index] for t in per_token))


def gradient(
    raw: Tensor, loss: Loss, coefficients: GradCoefficients, index: Tensor, out: Gradients, first_class: int = 0
) -> Tensor:
    """The gradient of logits without padding. Whole rows are also added to the target's and the scale's in `out`."""
    rows, factors = coefficients.rows, coefficients.grad_output / coefficients.divisor
    rate, at_target, share = ((rows[f] * factors)[:, None] for f in (Row.RATE, Row.TARGET_GRADIENT, Row.SAMPLE_WEIGHT))
    z = loss.transform.apply(raw)
    result = z - rows[Row.SHIFT, :, None]
    if out.target is not None:
        surprise = (rows[Row.LOG_SUM, :, None] - result).mul_(share * (1 - loss.label_smoothing))
        if loss.class_weight is not None:
            surprise *= loss.class_weight[: loss.classes]
        out.target.flatten(0, -2)[index, : loss.classes] = surprise.to(out.target.dtype)
        del surprise
    if coefficients.entropy_rate is not None:
        rate = result.clamp(min=LEAST_EXPONENT).mul_(coefficients.entropy_rate[:, None]).add_(rate)
    result.exp_().mul_(rate)
    del rate
    if loss.has_soft_label:
        result.addcmul_(soft_label(loss, result, first_class), share, value=-1)
    if loss.ids is not None:
        _put(result, loss.ids.long()[:, None] - first_class, at_target)
    result = loss.transform.grad_scaled(result, z)
    del z
    if not raw.is_cpu:
        result.masked_fill_(~live_rows(loss)[:, None], 0)
    if out.logit_scale is not None:
        # A masked logit would give 0 * -inf.
        out.logit_scale.add_((result * raw).masked_fill_(result == 0, 0).sum())
    if loss.transform.logit_scale is not None:
        result *= loss.transform.logit_scale
    if coefficients.ids is not None and coefficients.entries is not None:
        _put(result, coefficients.ids - first_class, coefficients.entries)
    return result
