"""The kernels' arithmetic in PyTorch: the same values are rounded to the same 8 bits, and multiplied in float32.

It is slower than the exact fallback, so a call only gets here by force. It leaves out two roundings of the sums: the
tensor cores' own, and that of the weight's gradient after each chunk.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common import fallback as chunks
from ..common.loss import Loss
from ..common.objective import live_rows, reduce_rows
from ..common.spec import Forward, GradCoefficients, Gradients, Row
from ..linear import fallback as exact
from ..linear.spec import averages
from .recipe import (
    LEAST_NORMAL,
    LEAST_PEAK,
    ROW_TOP,
    TOP_EXPONENT,
    WIDEST_GAP,
    bf16_classes,
    describe_columns,
    power_of_two,
)
from .spec import Fp8Args

_SPAN = 128  # the classes that share a scale. It decides only which entries are too small to keep
_LOG2_E = 1 / math.log(2)


def _e4m3(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn).float()


def _e5m2(values: Tensor) -> Tensor:
    return values.to(torch.float8_e5m2).float()


def _row_scales(values: Tensor) -> Tensor:
    return power_of_two(values.abs().amax(1, keepdim=True).clamp(min=LEAST_PEAK)) / ROW_TOP


def _lift(peak: Tensor, target_logit: Tensor) -> Tensor:
    gap = ((peak - target_logit) * _LOG2_E).nan_to_num(0).clamp(-WIDEST_GAP, WIDEST_GAP)
    return TOP_EXPONENT + (gap - gap.ceil())


class _Rounded:
    """The operands' centres and scales, and the weight as the matmuls see it."""

    def __init__(self, args: Fp8Args) -> None:
        head, loss = args.linear.head, args.linear.loss
        live = live_rows(loss)
        order = live.byte().sort(descending=True, stable=True).indices
        self.of_input, self.of_weight = describe_columns(head, loss.classes, order, live.sum())
        self.weight, self.fp8_logits = head.linear_weight[: loss.classes].float(), args.fp8_logits
        self.bias = 0.0 if head.linear_bias is None else head.linear_bias[: loss.classes].float()
        centred = self.weight - self.of_weight.centres
        self.class_offsets = centred @ self.of_input.centres.float()
        scales = _row_scales(centred.mul_(self.of_weight.inverse_units))[:, 0]
        self.bf16 = bf16_classes(loss, scales)
        scale = scales.index_fill_(0, self.bf16, 0).amax().clamp(min=LEAST_NORMAL)
        self.weight8 = _e4m3(centred.div_(scale).index_fill_(0, self.bf16, 0)).mul_(scale)
        self.span_scales = scales.new_zeros((-(-loss.classes // _SPAN), 1))

    def raw_logits(self, hidden: Tensor, ids: Tensor) -> Tensor:
        if not self.fp8_logits:
            return (hidden @ self.weight.T).add_(self.bias)
        balanced = (hidden - self.of_input.centres) * self.of_weight.units
        scales = _row_scales(balanced)
        raw = (_e4m3(balanced / scales) * scales) @ self.weight8.T
        raw.add_(self.class_offsets).add_(hidden @ self.of_weight.centres.float()[:, None])
        raw.index_copy_(1, self.bf16, hidden @ self.weight[self.bf16].T)
        return raw.scatter_(1, ids, (hidden * self.weight[ids[:, 0]]).sum(1, keepdim=True)).add_(self.bias)

    def exponentials(self, raw: Tensor, loss: Loss, ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Before and after rounding, as (N, spans, _SPAN). Then each span's weight, and each token's rate.

        The product of the last three is the softmax's share of the gradient, at the 8-bit classes but the target.
        """
        z, transform = loss.transform.apply(raw), loss.transform
        inverse = 1.0 if transform.inverse_temperature is None else transform.inverse_temperature[:, None]
        target_logits, padding = z.gather(1, ids)[..., None], (0, -loss.classes % _SPAN)
        others = F.pad(z.index_fill(1, self.bf16, -torch.inf).scatter_(1, ids, -torch.inf), padding, value=-torch.inf)
        others = others.unflatten(1, (-1, _SPAN))
        peaks = others.amax(2, keepdim=True)
        lifts, tops = _lift(peaks, target_logits), peaks.amax(1, keepdim=True)
        values = others.sub_(peaks.nan_to_num(neginf=0)).mul_(_LOG2_E).add_(lifts).exp2_()
        if transform.has_slope:
            values = transform.times_slope(values.flatten(1), F.pad(z, padding), inverse).view_as(values)
        top_lifts = _lift(tops, target_logits)
        weights = ((peaks - tops.nan_to_num(neginf=0)) * _LOG2_E + top_lifts - lifts).exp2()
        rates = rows[Row.RATE, :, None] * ((tops[:, 0] - rows[Row.SHIFT, :, None]) * _LOG2_E - top_lifts[:, 0]).exp2()
        return values, _e5m2(values), weights, rates * inverse

    def input_term(self, stored: Tensor, factors: Tensor) -> Tensor:
        return _e5m2(stored).flatten(1)[:, : len(self.weight)] @ self.weight8 * factors * self.of_weight.units

    def weight_term(self, stored: Tensor, weights: Tensor, factors: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """A token's size goes into the exponentials, which have the range for it, and leaves its mantissa behind."""
        centred = (hidden - self.of_input.centres) * self.of_input.inverse_units
        magnitudes = (_row_scales(centred) * 2 * power_of_two(factors.abs())).clamp(min=LEAST_NORMAL)
        hidden8 = _e4m3(centred * (factors / magnitudes))
        # The kernels' chunks are far longer than these, so the scales take in the earlier ones.
        largest = power_of_two((1.5 * weights * magnitudes[..., None]).amax(0).clamp(min=LEAST_NORMAL))
        scales = self.span_scales = self.span_scales.maximum(largest)
        by_class = _e5m2(stored * (magnitudes[..., None] / scales)).mul_(scales).flatten(1)[:, : len(self.weight)]
        return by_class.T, hidden8 * self.of_input.units


def forward_with_gradients(args: Fp8Args, argmax: Tensor | None, out: Gradients) -> Forward:
    head, loss = args.linear.head, args.linear.loss
    if not len(head.input):  # a graph whose token count depends on data gets here, also on a GPU
        request = args.linear.entropy, argmax, args.linear.workspace_bytes, out
        return exact.forward_with_gradients(head, loss, *request, weight_factors=None, averages=averages(loss))
    chunks.check_ids(loss)
    rows = head.input.new_zeros((len(Row), len(head.input)), dtype=torch.float32)
    for result in (argmax, out.input):
        if result is not None:
            result.zero_()
    one, scale = rows.new_ones(()), loss.transform.logit_scale
    divisor = live_rows(loss).sum().clamp(min=1).float() if averages(loss) else one
    with torch.autocast(head.input.device.type, enabled=False):
        rounded = _Rounded(args)
        grad_weight, grad_bias = torch.zeros_like(rounded.weight), rows.new_zeros(loss.classes)
        for index, part in chunks.chunks(loss, rows, args.linear.workspace_bytes):
            hidden = head.input[index].where(live_rows(part)[:, None], 0).float()
            ids = part.target.long().clamp(0, loss.classes - 1)[:, None]
            raw = rounded.raw_logits(hidden, ids)
            rows[:, index] = described = chunks.describe(raw, part, args.linear.entropy)
            if argmax is not None:
                argmax[index] = chunks.argmax(raw, part)
            values, stored, weights, rates = rounded.exponentials(raw, part, ids, described)
            factors = (rates * (one if scale is None else scale) / divisor).where(live_rows(part)[:, None], 0)
            share = values.mul_(weights).flatten(1)[:, : loss.classes].mul_(factors)
            rest = chunks.gradient(raw, part, GradCoefficients(described, one, divisor), index, Gradients()).sub_(share)
            rest[:, rounded.bf16] = rest[:, rounded.bf16].bfloat16().float()
            class_sums = factors[:, 0] @ stored.mul_(weights).flatten(1)[:, : loss.classes]
            grad_bias += class_sums + rest.sum(0)
            if out.input is not None:
                unrounded = rest @ rounded.weight + share.sum(1, keepdim=True) * rounded.of_weight.centres
                out.input[index] = (unrounded + rounded.input_term(stored, factors)).to(out.input.dtype)
            if out.linear_weight is not None:
                grad_weight.addmm_(rest.T, hidden).addmm_(*rounded.weight_term(stored, weights, factors, hidden))
                grad_weight.addr_(class_sums, rounded.of_input.centres.float())
    for result, total in ((out.linear_weight, grad_weight), (out.linear_bias, grad_bias)):
        if result is not None:
            result[: loss.classes] = total
    return reduce_rows(rows, loss.reduction)
