"""The passes over a support in PyTorch."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_internals import assert_on_device
from ..common.fallback import WORKSPACE_BYTES
from ..embedding_bag.fallback import table_gradient
from ..embedding_bag.spec import NO_ROW, Lookups, RowGradients
from .spec import (
    EMPTY,
    REFUSED,
    DotArgs,
    MemberArgs,
    Members,
    NormaliseArgs,
    NormaliseBackwardArgs,
    Normalised,
    NormaliseGradients,
)

_FEWEST_COLUMNS = 16  # each block of columns sorts the ids again


def _refuse(is_bad: Tensor, name: str, ids: Tensor, fault: str) -> None:
    if not ids.is_cpu:
        assert_on_device(~is_bad.any(), f"torch_fused_losses: an id in {name} {fault}")
    elif is_bad.any():
        token, slot = is_bad.nonzero()[0].tolist()
        raise IndexError(f"{name} holds id {ids[token, slot].item()} for token {token}, which {fault}")


def find_members(args: MemberArgs, out: Members) -> None:
    support, index, classes, ignore_index, allows_outsiders = args
    size, asked = support.shape[1], index != ignore_index
    given = (support != ignore_index) & asked.any(1, keepdim=True)
    bad_members, bad_ids = (used & ((ids < 0) | (ids >= classes)) for used, ids in ((given, support), (asked, index)))
    fault = f"is neither a class id in [0, {classes}) nor ignore_index ({ignore_index})"
    _refuse(bad_members, "support", support, fault)
    _refuse(bad_ids, "index", index, fault)
    is_last = F.pad(support.diff() != 0, (0, 1), value=True)
    out.ids[:, :size] = support.where(given & is_last, EMPTY).masked_fill_(bad_members, REFUSED)

    places = (torch.searchsorted(support, index, right=True) - 1).clamp_(min=0)
    outside = asked & ~bad_ids & (support.gather(1, places) != index)
    if allows_outsiders:
        out.ids[:, size:] = index.where(outside, EMPTY)
        places = places.where(~outside, torch.arange(size, args.slots, device=index.device))
    else:
        _refuse(outside, "index", index, "is not in that token's support: add it there, or ignore it")
        bad_ids |= outside
    out.places.copy_(places.where(asked, EMPTY).masked_fill_(bad_ids, REFUSED))


def _logits(args: NormaliseArgs) -> Tensor:
    ids = args.members.ids
    return args.transform.apply(args.raw_logits).masked_fill(ids == REFUSED, torch.nan).where(ids != EMPTY, -torch.inf)


def normalise(args: NormaliseArgs, out: Normalised) -> None:
    places, size, z = args.members.places, args.support_size, _logits(args)
    top, top_slot = z[:, :size].max(1, keepdim=True)
    others = (z[:, :size] - top).exp_().scatter_(1, top_slot, 0).sum(1, keepdim=True)
    lse = top + others.where(top.isfinite(), 0).log1p()
    others += top - top  # without a finite maximum there is no distribution
    log_prob = z.gather(1, places.long().clamp(min=0)) - top - others.log1p()
    out.log_prob.copy_(log_prob.masked_fill_(places == REFUSED, torch.nan).where(places != EMPTY, 0))
    live = (places != EMPTY).any(1)
    for field, values in zip((out.lse, *out.normaliser), (lse, top_slot, others), strict=True):
        field.copy_(values[:, 0].where(live, 0))


def _sum_by_slot(places: Tensor, gradient: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """For each slot, its row's sums over the ids that are placed there and over the rest."""
    # Atomic additions would not be repeatable. Neither sum is taken as what the other leaves of the total.
    ordered, order = places.sort(dim=1, stable=True)
    terms = gradient.where(places != EMPTY, 0).gather(1, order).double()
    before, after = F.pad(terms.cumsum(1), (1, 0)), F.pad(terms.flip(1).cumsum(1).flip(1), (0, 1))
    every = torch.arange(slots, dtype=places.dtype, device=places.device).repeat(len(places), 1)
    first, last = (torch.searchsorted(ordered, every, right=right) for right in (False, True))
    own, rest = before.gather(1, last) - before.gather(1, first), before.gather(1, first) + after.gather(1, last)
    return own.to(gradient.dtype), rest.to(gradient.dtype)


def normalise_backward(args: NormaliseBackwardArgs, out: NormaliseGradients) -> None:
    raw, (ids, places), size, transform = args.forward
    z, (top_slot, others) = _logits(args.forward), (each[:, None] for each in args.normaliser)
    top = z.gather(1, top_slot.long())
    p = (z - top).exp_() / (1 + others)
    complement = torch.where(z == top, others / (1 + others), 1 - p)
    p[:, size:], complement[:, size:] = 0, 1
    grad_z = torch.zeros_like(p) if args.grad_lse is None else args.grad_lse[:, None] * p
    if args.grad_log_prob is not None:
        own, rest = _sum_by_slot(places, args.grad_log_prob, ids.shape[1])
        grad_z += own * complement - rest * p
    gradient = transform.grad_scaled(grad_z, z).where(ids != EMPTY, 0)
    if out.scale_by_token is not None:
        out.scale_by_token.copy_((gradient * raw).masked_fill_(gradient == 0, 0).sum(1))  # a logit may be -inf
    out.raw_logits.copy_(gradient if transform.logit_scale is None else gradient * transform.logit_scale)


def _parts(count: int, bytes_each: int, workspace_bytes: int, fewest: int = 1) -> Iterator[slice]:
    step = max(fewest, min(workspace_bytes, WORKSPACE_BYTES) // max(1, bytes_each))
    return (slice(first, first + step) for first in range(0, count, step))


def sum_by_token(dots: DotArgs, grad_raw: Tensor, out: Tensor) -> None:
    weight, (tokens, slots) = dots.head.linear_weight, dots.ids.shape
    if dots.classes == 0:  # an empty shard
        out.zero_()
        return
    token_bytes = slots * weight.shape[1] * (weight.itemsize + grad_raw.itemsize)
    for chunk in _parts(tokens, token_bytes, dots.workspace_bytes):
        ids = dots.ids[chunk]
        rows = weight[ids.clamp(min=0)].to(grad_raw.dtype)
        out[chunk] = rows.mul_(grad_raw[chunk, :, None]).masked_fill_(ids[..., None] < 0, 0).sum(1)
        del rows


def sum_by_class(dots: DotArgs, grad_raw: Tensor, grad_weight: Tensor | None, grad_bias: Tensor | None) -> None:
    """In float64, since a frequent class adds up a term of nearly every token, one after the other."""
    hidden, ids, counted = dots.head.input, dots.ids, dots.ids >= 0
    tokens, rows = len(ids), len(dots.head.linear_weight)
    owners = torch.arange(tokens, device=ids.device)[:, None].where(counted, tokens)
    factors = grad_raw.double().where(counted, 0)
    lookups = Lookups(ids.where(counted, NO_ROW).flatten(), owners.flatten(), factors.flatten())

    def sums_of(source: Tensor) -> Tensor:
        return table_gradient(RowGradients(source.double(), lookups, None, False), rows)

    if grad_weight is not None:
        for columns in _parts(hidden.shape[1], 24 * rows + 16 * tokens, dots.workspace_bytes, _FEWEST_COLUMNS):
            grad_weight[:, columns] = sums_of(hidden[:, columns])
    if grad_bias is not None:
        grad_bias.copy_(sums_of(hidden.new_ones((tokens, 1)))[:, 0])
