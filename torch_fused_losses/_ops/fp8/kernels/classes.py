"""A call's classes in their two parts: a small bfloat16 head, which the exact kernels serve, and the 8-bit rest."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.plans import cdiv, round_up
from ...common.kernels.tiles import load_ids
from ...common.spec import GradCoefficients, Gradients, Partial, Wanted
from ...linear.kernels.backward_passes import Recomputed
from ...linear.kernels.forward_passes import ChunkedForward
from ...linear.kernels.gradient_sums import ParameterGradients
from ...linear.kernels.head import CompactHead, padded_matrix
from ...linear.kernels.targets_apart import IGNORED, OTHER, loss_of_picked
from ...linear.spec import Head, LinearArgs
from ..recipe import LEAST_NORMAL, Columns, bf16_classes
from ..spec import Fp8Args
from .operands import Operand


@triton.jit(do_not_specialize=["tokens", "halvings"])
def rank_targets(ids, picked, ranks, tokens, classes, ignore_index, picked_count, halvings, BLOCK: tl.constexpr):
    """Each target's place among the sorted `picked` classes."""
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    target, live = load_ids(ids, token, token < tokens, ignore_index, classes)
    rank = tl.zeros((BLOCK,), tl.int32)
    for step in range(halvings):
        further = rank + (1 << (halvings - 1 - step))
        rank = tl.where(tl.load(picked + further, further < picked_count, other=classes) <= target, further, rank)
    rank = tl.where(tl.load(picked + rank) == target, rank, OTHER)
    tl.store(ranks + token, tl.where(live, rank, IGNORED), token < tokens)


class Fp8Classes:
    """The rounded weight, and what the epilogues add for each class. All are padded to whole `span`s."""

    def __init__(self, args: Fp8Args, of_input: Columns, of_weight: Columns, span: int) -> None:
        head, loss = args.linear.head, args.linear.loss
        weight = Operand(head.linear_weight[: loss.classes], of_weight.centres)
        self.padded, self._padding = round_up(loss.classes, span), (0, -loss.classes % span)
        scales, offsets = weight.measure(of_weight.inverse_units, of_input.centres if args.fp8_logits else None)
        self.bf16 = bf16_classes(loss, scales)
        self.scale = scales.index_fill_(0, self.bf16, LEAST_NORMAL).amax()

        rounding = of_weight.inverse_units, scales.copy_(self.scale).index_fill_(0, self.bf16, torch.inf), self.padded
        self.for_logits = weight.rounded(*rounding) if args.fp8_logits else None
        self.for_input = weight.rounded(*rounding, transposed=True) if args.linear.in_forward.grad_input else None

        if offsets is None:
            offsets = torch.zeros_like(scales)
        else:
            offsets += (of_input.centres.float() * of_weight.centres).sum()
        if head.linear_bias is not None:
            offsets += head.linear_bias[: loss.classes]
        needs_raw_logits = loss.has_soft_label or any(option is not None for option in loss.transform)
        self.offsets = self._without_bf16(offsets, 0) if needs_raw_logits else None
        self.masks = self._without_bf16(torch.zeros_like(scales) if needs_raw_logits else offsets, -torch.inf)

        self.class_weight = self.soft_label = self.smoothed_weight = None
        if loss.has_soft_label:
            class_weight = torch.ones_like(scales) if loss.class_weight is None else loss.class_weight[: loss.classes]
            self.class_weight = self._without_bf16(class_weight.float(), 0)
            self.soft_label = self.class_weight * (loss.label_smoothing / loss.classes)
            self.smoothed_weight = None if self.for_input is None else weight.weighted_sum(self.soft_label)

    def _without_bf16(self, values: Tensor, fill: float) -> Tensor:
        return F.pad(values, self._padding, value=fill).index_fill_(0, self.bf16, fill)


class Bf16Classes:
    """A head of the classes with these `ids`, on the same tokens. Another class's token has no target in it."""

    def __init__(self, args: LinearArgs, ids: Tensor) -> None:
        head, loss, tokens = args.head, args.loss, len(args.head.input)
        self.ids, ranks = ids, ids.new_empty(tokens, dtype=torch.int32)
        launch(
            rank_targets,
            (cdiv(tokens, 256),),
            ids=loss.ids,
            picked=ids,
            ranks=ranks,
            tokens=tokens,
            classes=loss.classes,
            ignore_index=loss.ignore_index,
            picked_count=len(ids),
            halvings=(len(ids) - 1).bit_length(),
            BLOCK=256,
        )
        bias, class_weight = (
            None if each is None else each.index_select(0, ids) for each in (head.linear_bias, loss.class_weight)
        )
        self.head = Head(head.input, head.linear_weight.index_select(0, ids), bias)
        picked = loss_of_picked(loss, ranks, len(ids), class_weight)
        self.run = ChunkedForward(self.head, picked, args.entropy, args.argmax)
        self.compact: CompactHead = self.run.compact

    def allocate(self, hidden: Tensor, wanted: Wanted) -> None:
        """For chunks like `hidden`, into which both heads copy the same values."""
        chunk, (_, weight, bias) = len(hidden), self.head
        self.run.allocate(chunk, hidden)
        self.block = padded_matrix(hidden, chunk, len(self.ids))
        self.out = Gradients(
            linear_weight=torch.empty_like(weight) if wanted.grad_weight else None,
            linear_bias=torch.empty_like(bias) if wanted.grad_bias and bias is not None else None,
        )
        self.parameters = ParameterGradients(self.compact, self.out, slice(len(self.ids)), chunk)

    def statistics(self, first: int, out: Tensor) -> None:
        """Into some splits of the whole head's partial statistics."""
        self.run.statistics(first, self.compact.count)
        out.copy_(self.run.partials)
        if self.run.with_argmax:
            ranks = self.run.partials[Partial.ARGMAX].view(torch.int32).clamp(0, len(self.ids) - 1)
            out[Partial.ARGMAX].view(torch.int32).copy_(self.ids[ranks])

    def add_gradients(self, first: int, coefficients: GradCoefficients) -> None:
        """It leaves the logits' gradient in `block`."""
        Recomputed(self.compact, coefficients, Gradients()).write(self.block, first, 0, is_repeat=False)
        self.parameters.add_to_weight(self.block, first)
        self.parameters.add_to_bias(self.block, first, None)

    def write(self, out: Gradients) -> None:
        self.parameters.finish()
        for whole, rows in zip(out, self.out, strict=True):
            if whole is not None and rows is not None:
                whole.index_copy_(0, self.ids, rows)
