"""The per-token statistics' passes over each token's ids, before the loss's forward and before its backward."""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.launch import launch
from ..common.kernels.constants import ENTROPY, LOG_PROB, LOG_SUM, RATE, SAMPLE_WEIGHT, SHIFT, TARGET_GRADIENT
from ..common.kernels.plans import cdiv, id_tiling
from ..common.kernels.tiles import exp, finite, first_column
from ..common.kernels.transform import apply_transform, grad_scaled, times_scale
from ..common.loss import Loss
from .spec import CoefficientArgs, CoefficientResults, PickedTargets


@triton.jit
def locate_ids(row, present, first, ids_per_token, IDS: tl.constexpr):
    """Takes no pointer: torch.compile would count it as written, once a store's address comes from here."""
    slot = first + tl.arange(0, IDS)[None, :]
    return slot, row[:, None] * ids_per_token + slot, present[:, None] & (slot < ids_per_token)


@triton.jit(do_not_specialize=["tokens"])
def pick_likeliest(
    raw_logits,
    index,
    logit_scale,
    inverse_temperature,
    softcap,
    targets,
    gathered_ids,
    gathered_logits,
    gaps,
    tokens,
    ids_per_token,
    classes,
    ignore_index,
    ROWS: tl.constexpr,
    IDS: tl.constexpr,
):
    transform = (logit_scale, softcap)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = row < tokens
    inverse = None if inverse_temperature is None else tl.load(inverse_temperature + row, present, other=1.0)[:, None]
    row_max, place = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, ids_per_token, IDS):
        slot, at, inside = locate_ids(row, present, first, ids_per_token, IDS)
        ids, raw = tl.load(index + at, inside), tl.load(raw_logits + at, inside).to(tl.float32)
        live, z = inside & (ids != ignore_index), apply_transform(raw, transform, inverse, True)
        rank = tl.where(z == z, tl.minimum(tl.maximum(z, -3.4e38), 3.4e38), 0.0)
        rank = tl.where(live, tl.where((ids < 0) | (ids >= classes), float("inf"), rank), -float("inf"))
        tile_max = tl.max(rank, 1)
        place = tl.where(tile_max > row_max, first_column(rank, tile_max, slot), place)
        row_max = tl.maximum(row_max, tile_max)

    target = tl.load(index + row * ids_per_token + place, present)
    tl.store(targets + row, target, present)
    top_raw = tl.load(raw_logits + row * ids_per_token + place, present).to(tl.float32)[:, None]
    top = apply_transform(top_raw, transform, inverse, True)
    for first in range(0, ids_per_token, IDS):
        slot, at, inside = locate_ids(row, present, first, ids_per_token, IDS)
        ids, raw = tl.load(index + at, inside), tl.load(raw_logits + at, inside).to(tl.float32)
        live, z = inside & (ids != ignore_index), apply_transform(raw, transform, inverse, True)
        tl.store(gathered_ids + at, tl.where(live, ids, target[:, None]), inside)
        tl.store(gathered_logits + at, tl.where(live, raw, top_raw), inside)
        tl.store(gaps + at, tl.where(live & (z != top), z - top, 0.0), inside)


def pick_targets(raw: Tensor, loss: Loss, out: PickedTargets) -> None:
    tokens, ids_per_token = raw.shape
    rows, ids = id_tiling(ids_per_token)
    launch(
        pick_likeliest,
        (cdiv(tokens, rows),),
        raw_logits=raw,
        index=loss.target,
        targets=out.target,
        gathered_ids=out.gathered.ids,
        gathered_logits=out.gathered.raw_logits,
        gaps=out.gathered.gaps,
        tokens=tokens,
        ids_per_token=ids_per_token,
        classes=loss.classes,
        ignore_index=loss.ignore_index,
        **loss.transform._asdict(),
        ROWS=rows,
        IDS=ids,
    )


# These may be slices of one gradient, whose alignment changes with the number of tokens.
_GRAD_OUTPUTS = ["grad_log_prob", "grad_lse", "grad_entropy"]


@triton.jit
def at_ids(rows, grad_lse, grad_entropy, row, present, field, gaps, own, rest):
    """The gradient of z at ids whose log-probs get the upstream gradient `own`, while the row's others get `rest`."""
    log_prob = tl.load(rows + LOG_PROB * field + row, present) + gaps
    factor, p = -rest, exp(log_prob)
    if grad_lse is not None:
        factor += tl.load(grad_lse + row, present)
    if grad_entropy is not None:
        entropy = tl.load(rows + ENTROPY * field + row, present)
        factor -= tl.load(grad_entropy + row, present) * (finite(log_prob) + entropy)
    # The loss has the target's `p - 1` as a sum. No other id has more than half of the probability.
    return factor * p - own * tl.where(gaps == 0.0, tl.load(rows + TARGET_GRADIENT * field + row, present), p - 1.0)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=_GRAD_OUTPUTS)
def grad_coefficient_rows(
    rows,
    grad_log_prob,
    grad_lse,
    grad_entropy,
    ids,
    gathered_logits,
    targets,
    logit_scale,
    inverse_temperature,
    softcap,
    out,
    entropy_rates,
    grad_scale,
    tokens,
    ids_per_token,
    ROWS: tl.constexpr,
    IDS: tl.constexpr,
):
    transform = (logit_scale, softcap)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present, field = row < tokens, tl.cast(tokens, tl.int64)
    zeros = tl.zeros((ROWS,), tl.float32)
    own, rest, scale_part = zeros, zeros, zeros
    if ids is not None:
        target = tl.load(targets + row, present)
        inverse = (
            None if inverse_temperature is None else tl.load(inverse_temperature + row, present, other=1.0)[:, None]
        )
        for first in range(0, ids_per_token, IDS):
            _, at, mask = locate_ids(row, present, first, ids_per_token, IDS)
            gradient, is_target = (
                tl.load(grad_log_prob + at, mask, other=0.0),
                tl.load(ids + at, mask) == target[:, None],
            )
            own += tl.sum(tl.where(is_target, gradient, 0.0), 1)
            rest += tl.sum(tl.where(is_target, 0.0, gradient), 1)
            if grad_scale is not None:
                raw = tl.load(gathered_logits + at, mask)
                terms = grad_scaled(gradient, apply_transform(raw, transform, inverse, True), transform, inverse) * raw
                scale_part += tl.sum(tl.where(is_target | (gradient == 0.0), 0.0, terms), 1)
        if grad_scale is not None:
            tl.store(grad_scale + row, scale_part, present)
    elif grad_log_prob is not None:
        own = tl.load(grad_log_prob + row, present)

    rate, log_sum = tl.load(rows + RATE * field + row, present), tl.load(rows + LOG_SUM * field + row, present)
    factor = -(own + rest)
    if grad_lse is not None:
        factor += tl.load(grad_lse + row, present)
    if grad_entropy is not None:
        row_grad_entropy = tl.load(grad_entropy + row, present)
        factor -= row_grad_entropy * (tl.load(rows + ENTROPY * field + row, present) - log_sum)
        tl.store(entropy_rates + row, -row_grad_entropy * rate, present)
    at_target = at_ids(rows, grad_lse, grad_entropy, row, present, field, zeros, own, rest)
    tl.store(out + SHIFT * field + row, tl.load(rows + SHIFT * field + row, present), present)
    tl.store(out + RATE * field + row, factor * rate, present)
    tl.store(out + TARGET_GRADIENT * field + row, at_target, present)
    tl.store(out + SAMPLE_WEIGHT * field + row, tl.load(rows + SAMPLE_WEIGHT * field + row, present), present)
    tl.store(out + LOG_SUM * field + row, log_sum, present)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=_GRAD_OUTPUTS)
def grad_coefficient_entries(
    rows,
    grad_log_prob,
    grad_lse,
    grad_entropy,
    ids,
    gathered_logits,
    gaps,
    logit_scale,
    inverse_temperature,
    softcap,
    entries,
    tokens,
    ids_per_token,
    ignore_index,
    IDS: tl.constexpr,
):
    """Grid: (tokens, blocks of ids). Each id is compared with all of its token's, so repeats get the same sums."""
    transform = (logit_scale, softcap)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.program_id(1) * IDS + tl.arange(0, IDS)
    at, present = row * ids_per_token + slot, slot < ids_per_token
    mine = tl.load(ids + at, present)
    own = tl.zeros((IDS,), tl.float32)
    rest = own
    for first in range(0, ids_per_token, IDS):
        slots = first + tl.arange(0, IDS)
        others, exist = row * ids_per_token + slots, slots < ids_per_token
        gradient = tl.load(grad_log_prob + others, exist, other=0.0)[:, None]
        same = tl.load(ids + others, exist).to(tl.int32)[:, None] == mine.to(tl.int32)[None, :]
        own += tl.sum(tl.where(same, gradient, 0.0), 0)
        rest += tl.sum(tl.where(same, 0.0, gradient), 0)
    field = tl.cast(tokens, tl.int64)
    entry = at_ids(rows, grad_lse, grad_entropy, row, True, field, tl.load(gaps + at, present), own, rest)
    inverse = None if inverse_temperature is None else tl.load(inverse_temperature + row)
    z = apply_transform(tl.load(gathered_logits + at, present), transform, inverse, True)
    entry = times_scale(grad_scaled(entry, z, transform, inverse), transform)
    tl.store(entries + at, tl.where(mine == ignore_index, 0.0, entry), present)


def grad_coefficients(args: CoefficientArgs, out: CoefficientResults) -> None:
    rows, grad_output, gathered, loss = args.rows, args.grad_output, args.gathered, args.loss
    tokens, ids_per_token = (rows.shape[1], 1) if gathered is None else gathered.ids.shape
    ids, logits, gaps = gathered or (None, None, None)
    block_rows, block_ids = id_tiling(ids_per_token)
    launch(
        grad_coefficient_rows,
        (cdiv(tokens, block_rows),),
        rows=rows,
        grad_log_prob=grad_output.log_prob,
        grad_lse=grad_output.lse,
        grad_entropy=grad_output.entropy,
        ids=ids,
        gathered_logits=logits,
        targets=loss.target,
        out=out.rows,
        entropy_rates=out.entropy_rate,
        grad_scale=out.grad_scale,
        tokens=tokens,
        ids_per_token=ids_per_token,
        **loss.transform._asdict(),
        ROWS=block_rows,
        IDS=block_ids,
    )
    if gathered is not None:
        launch(
            grad_coefficient_entries,
            (tokens, cdiv(ids_per_token, block_ids)),
            rows=rows,
            grad_log_prob=grad_output.log_prob,
            grad_lse=grad_output.lse,
            grad_entropy=grad_output.entropy,
            ids=ids,
            gathered_logits=logits,
            gaps=gaps,
            entries=out.entries,
            tokens=tokens,
            ids_per_token=ids_per_token,
            ignore_index=loss.ignore_index,
            **loss.transform._asdict(),
            IDS=block_ids,
            num_warps=1,
        )
