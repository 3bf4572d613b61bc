"""The log-softmax over each token's members, and its gradient."""

from typing import Any

import triton
import triton.language as tl

from ...._runtime.launch import launch
from ...common.kernels.objective import log1p
from ...common.kernels.plans import cdiv, id_tiling
from ...common.kernels.tiles import argmax_key, exp, first_column
from ...common.kernels.transform import apply_transform, as_argument, grad_scaled, times_scale
from ...token_stats.kernels import locate_ids
from ..spec import NormaliseArgs, NormaliseBackwardArgs, Normalised, NormaliseGradients
from .members import EMPTY, REFUSED


@triton.jit
def load_logits(raw_logits, ids, at, mask, transform, inverse):
    """The raw logits, their `z`, which is -inf in an empty slot, and which slots are filled."""
    member = tl.load(ids + at, mask, other=EMPTY)
    raw = tl.load(raw_logits + at, mask, other=0.0)
    z = tl.where(member == REFUSED, float("nan"), apply_transform(raw, transform, inverse, True))
    return raw, tl.where(member != EMPTY, z, -float("inf")), member != EMPTY


@triton.jit
def gap(z, top):
    """Zero at the top itself, also where the compiler contracts the transform's last product into the subtraction."""
    return tl.where(z == top, 0.0, z - top)


@triton.jit(do_not_specialize=["tokens"])
def normalise_members(
    raw_logits,
    ids,
    places,
    transform,
    inverse_temperature,
    top_slots,
    other_sums,
    log_probs,
    lse,
    tokens,
    slots,
    support_size,
    index_size,
    ROWS: tl.constexpr,
    IDS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present, start = row < tokens, row[:, None] * slots
    inverse = None if inverse_temperature is None else tl.load(inverse_temperature + row, present, other=1.0)[:, None]
    row_max, top_slot = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, support_size, IDS):
        slot, _, inside = locate_ids(row, present, first, support_size, IDS)
        key = argmax_key(load_logits(raw_logits, ids, start + slot, inside, transform, inverse)[1])
        tile_max = tl.max(key, 1)
        top_slot = tl.where(tile_max > row_max, first_column(key, tile_max, slot), top_slot)
        row_max = tl.maximum(row_max, tile_max)

    top = load_logits(raw_logits, ids, start + top_slot[:, None], present[:, None], transform, inverse)[1]
    others = tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, support_size, IDS):
        slot, _, inside = locate_ids(row, present, first, support_size, IDS)
        z = load_logits(raw_logits, ids, start + slot, inside, transform, inverse)[1]
        others += tl.sum(tl.where(slot == top_slot[:, None], 0.0, exp(gap(z, top))), 1, keep_dims=True)
    row_lse = top + log1p(others)
    others = tl.where(tl.abs(top) < float("inf"), others, float("nan"))  # there is no distribution otherwise
    log_sum = log1p(others)

    live = tl.zeros((ROWS, 1), tl.int32)
    for first in range(0, index_size, IDS):
        _, at, inside = locate_ids(row, present, first, index_size, IDS)
        place = tl.load(places + at, inside, other=EMPTY)
        z = load_logits(raw_logits, ids, start + place, place >= 0, transform, inverse)[1]
        log_prob = tl.where(place == REFUSED, float("nan"), gap(z, top) - log_sum)
        tl.store(log_probs + at, tl.where(place == EMPTY, 0.0, log_prob), inside)
        live |= tl.max((place != EMPTY).to(tl.int32), 1, keep_dims=True)
    tl.store(lse + row[:, None], tl.where(live != 0, row_lse, 0.0), present[:, None])
    tl.store(top_slots + row, top_slot, present)
    tl.store(other_sums + row[:, None], tl.where(live != 0, others, 0.0), present[:, None])


# These may be slices of one gradient, whose alignment changes with the number of tokens.
@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["grad_log_prob", "grad_lse"])
def member_gradients(
    raw_logits,
    ids,
    places,
    transform,
    inverse_temperature,
    top_slots,
    other_sums,
    grad_log_prob,
    grad_lse,
    grad_raw,
    grad_scale,
    tokens,
    slots,
    support_size,
    index_size,
    ROWS: tl.constexpr,
    IDS: tl.constexpr,
):
    """A member whose log-probs get the gradient `own`, and the row's others `rest`, gets `own * (1 - p) - rest * p`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = row < tokens
    inverse = None if inverse_temperature is None else tl.load(inverse_temperature + row, present, other=1.0)[:, None]
    top_at = row * slots + tl.load(top_slots + row, present, other=0)
    top = load_logits(raw_logits, ids, top_at[:, None], present[:, None], transform, inverse)[1]
    others = tl.load(other_sums + row, present, other=0.0)[:, None]
    top_p = tl.div_rn(1.0, 1.0 + others)
    scale_part = tl.zeros((ROWS,), tl.float32)
    for first in range(0, slots, IDS):
        slot, at, inside = locate_ids(row, present, first, slots, IDS)
        # The terms come one after the other, and a long index would show that in float32.
        own, rest = tl.zeros((ROWS, IDS), tl.float64), tl.zeros((ROWS, IDS), tl.float64)
        if grad_log_prob is not None:
            for asked in range(index_size):
                place = tl.load(places + row * index_size + asked, present, other=EMPTY)[:, None]
                term = tl.load(grad_log_prob + row * index_size + asked, present, other=0.0).to(tl.float64)[:, None]
                own += tl.where(place == slot, term, 0.0)
                rest += tl.where((place == slot) | (place == EMPTY), 0.0, term)
        if grad_lse is not None:
            rest -= tl.load(grad_lse + row, present, other=0.0).to(tl.float64)[:, None]
        raw, z, filled = load_logits(raw_logits, ids, at, inside, transform, inverse)
        p = tl.where(slot < support_size, exp(gap(z, top)) * top_p, 0.0)
        complement = tl.where((slot < support_size) & (z == top), others * top_p, 1.0 - p)
        grad_z = own.to(tl.float32) * complement - rest.to(tl.float32) * p
        gradient = tl.where(filled, grad_scaled(grad_z, z, transform, inverse), 0.0)
        tl.store(grad_raw + at, times_scale(gradient, transform), inside)
        if grad_scale is not None:
            scale_part += tl.sum(tl.where(gradient == 0.0, 0.0, gradient * raw), 1)  # a logit may be -inf
    if grad_scale is not None:
        tl.store(grad_scale + row, scale_part, present)


def _launch(kernel: Any, args: NormaliseArgs, **arguments: Any) -> None:
    (tokens, slots), (rows, ids) = args.raw_logits.shape, id_tiling(args.support_size)
    launch(
        kernel,
        (cdiv(tokens, rows),),
        raw_logits=args.raw_logits,
        ids=args.members.ids,
        places=args.members.places,
        tokens=tokens,
        slots=slots,
        support_size=args.support_size,
        index_size=args.members.places.shape[1],
        transform=as_argument(args.transform),
        inverse_temperature=args.transform.inverse_temperature,
        **arguments,
        ROWS=rows,
        IDS=ids,
    )


def normalise(args: NormaliseArgs, out: Normalised) -> None:
    top_slot, others = out.normaliser
    _launch(normalise_members, args, top_slots=top_slot, other_sums=others, log_probs=out.log_prob, lse=out.lse)


def normalise_backward(args: NormaliseBackwardArgs, out: NormaliseGradients) -> None:
    _launch(
        member_gradients,
        args.forward,
        top_slots=args.normaliser.top_slot,
        other_sums=args.normaliser.others,
        grad_log_prob=args.grad_log_prob,
        grad_lse=args.grad_lse,
        grad_raw=out.raw_logits,
        grad_scale=out.scale_by_token,
    )
