"""`_support_members` and `_support_normalise`: the steps on either side of a support's raw logits."""

from typing import Any, NamedTuple

import torch

from ..._runtime.autograd import GradientsByName, Needs, load_saved, save_for_backward
from ..._runtime.op import op
from .passes import PASSES, Passes
from .spec import (
    MemberArgs,
    Members,
    NormaliseArgs,
    NormaliseBackwardArgs,
    Normalised,
    NormaliseGradients,
    Normaliser,
)


def _empty_members(args: MemberArgs) -> Members:
    ids = args.support.new_empty((args.support.shape[0], args.slots), dtype=torch.int32)
    return Members(ids, ids.new_empty(args.target.shape))


@op("_support_members", PASSES, inline=True)
def find_members(passes: Passes, args: MemberArgs) -> Members:
    out = _empty_members(args)
    passes.find_members(args._replace(support=args.support.long().sort(dim=1).values, target=args.target.long()), out)
    return out


find_members.register_fake(_empty_members)


def _empty_results(args: NormaliseArgs) -> Normalised:
    raw, places, tokens = args.raw_logits, args.members.places, args.raw_logits.shape[0]
    normaliser = Normaliser(places.new_empty(tokens), raw.new_empty(tokens))
    return Normalised(raw.new_empty(places.shape), raw.new_empty(tokens), normaliser)


@op("_support_normalise", PASSES)
def normalise(passes: Passes, args: NormaliseArgs) -> Normalised:
    out = _empty_results(args)
    passes.normalise(args, out)
    return out


normalise.register_fake(_empty_results)


def _empty_gradients(args: NormaliseBackwardArgs) -> NormaliseGradients:
    raw = args.forward.raw_logits
    return NormaliseGradients(raw.new_empty(raw.shape), raw.new_empty(raw.shape[0]) if args.needs_grad_scale else None)


@op("_support_normalise_backward", PASSES)
def _backward(passes: Passes, args: NormaliseBackwardArgs) -> NormaliseGradients:
    out = _empty_gradients(args)
    passes.normalise_backward(args, out)
    return out


_backward.register_fake(_empty_gradients)


class _Saved(NamedTuple):
    forward: NormaliseArgs
    normaliser: Normaliser


def _differentiate(ctx: Any, grads: Normalised, needs: Needs) -> GradientsByName:
    forward, normaliser = load_saved(ctx)
    needs_grad_scale = needs["logit_scale"]
    grad_raw, by_token = _backward(
        NormaliseBackwardArgs(forward, normaliser, grads.log_prob, grads.lse, needs_grad_scale)
    )
    grad_scale = by_token.sum() if needs_grad_scale and by_token is not None else None
    return {"raw_logits": grad_raw, "logit_scale": grad_scale}


normalise.register_autograd(
    lambda ctx, args, out: save_for_backward(ctx, _Saved(args, out.normaliser)),
    _differentiate,
    differentiable=lambda args, out: [out.log_prob, out.lse],
)
