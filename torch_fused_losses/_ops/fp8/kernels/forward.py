"""The 8-bit forward pass, which also computes the gradients. For each chunk of live tokens::

bfloat16 classes --matmul--> partials --+                 +--> their gradient --two bfloat16 matmuls--+
                                        +--> objective ---+                                           +--> gradients
8-bit classes ----matmul---> partials --+                 +--> rescale --------two 8-bit matmuls------+
                     +-----> exponentials in 8 bits -------------^

The weight's gradient is summed in its own 16 bits, and gets the targets' terms and the bfloat16 rows at the end.
"""

from typing import Any

import torch
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.objective import Objective
from ...common.kernels.plans import cdiv, objective_tiling
from ...common.kernels.transform import as_argument
from ...common.spec import TILE_ROWS, Forward, GradCoefficients, Gradients, Partial
from ...linear.kernels.gradient_matmuls import input_gradient
from ...linear.kernels.head import CompactHead, padded_matrix
from ...linear.kernels.memory_plans import ChunkPlan
from ...linear.kernels.plans import MatmulTiling
from ...linear.kernels.targets_apart import add_target_terms, runs_of_targets
from ...linear.spec import REST_BYTES, averages
from ..recipe import describe_columns
from ..spec import Fp8Args
from . import plans
from .classes import Bf16Classes, Fp8Classes
from .gradients import finish_input_gradient, fp8_weight_gradient
from .logits import fp8_exponentials
from .operands import Operand
from .rescaling import Token, rescale_exponentials, weigh_tiles, weigh_tokens


class _Pass:
    """One call. Each step allocates what only it needs."""

    def __init__(self, args: Fp8Args, argmax: Tensor | None, out: Gradients) -> None:
        self.args, self.loss, self.out = args.linear, args.linear.loss, out
        self.head = head = CompactHead(args.linear.head, self.loss, None, with_target_logits=True)
        self.tilings = plans.fp8_tilings(head.chip, head.width, args.fp8_logits)
        self.span = self.tilings.logits.columns
        self.of_input, self.of_weight = describe_columns(args.linear.head, self.loss.classes, head.order, head.count)
        self.fp8 = Fp8Classes(args, self.of_input, self.of_weight, self.span)
        self.bf16 = Bf16Classes(args.linear, self.fp8.bf16)
        self.spans = self.fp8.padded // self.span
        self.splits = self.spans + self.bf16.run.splits
        self.objective = Objective(
            self.loss,
            head.linear_weight,
            head.tokens,
            most_splits=self.splits,
            entropy=self.args.entropy,
            argmax=argmax,
        )
        self.keys, self.terms = head.order.new_empty(head.tokens), self._floats(head.tokens)
        self.bias_sums = None if out.linear_bias is None else self._floats(self.loss.classes).zero_()
        self.plan = self._plan()
        self.chunk = self.plan.tokens

    def _floats(self, *shape: int) -> Tensor:
        return self.head.one.new_empty(shape)

    def _plan(self) -> ChunkPlan:
        head, fields, bf16_classes = self.head, self.bf16.run.fields, len(self.bf16.ids)
        sizes, layouts = head.sizes, 1 + (self.out.linear_weight is not None)
        tables = 4 * ((fields + self.loss.transform.has_slope) * self.splits + fields * self.bf16.run.splits + 16)
        class_sums = cdiv(4 * self.fp8.padded, plans.RESCALED_TOKENS)
        # The hidden states have two 8-bit copies, and the bfloat16 classes' split sums are no larger than they are.
        token_bytes = layouts * self.fp8.padded + tables + class_sums + 3 * sizes.hidden_bytes + 2 * bf16_classes
        # The bfloat16 classes have their rows, their gradient, and half of its float32 sum.
        fixed_bytes = 3 * bf16_classes * sizes.hidden_bytes + 32 * self.fp8.padded
        room = self.args.workspace_bytes + min(0, REST_BYTES * 3 // 4 - fixed_bytes)
        return plans.chunk_plan(sizes._replace(tilings=self.tilings), token_bytes, room, self.out.input is not None)

    def _tiled(self, tiling: MatmulTiling) -> dict[str, Any]:
        return self.head.tiled(tiling) | dict(PRECISION="fp8")

    def _exponentials(self, first: int, hidden: Operand, partials: Tensor, slope_sums: Tensor | None) -> Tensor:
        head, fp8, tiling = self.head, self.fp8, self.tilings.logits
        left, right, token_scales, token_offsets = head.hidden, head.linear_weight, None, None
        if fp8.for_logits is not None:
            token_scales, token_offsets = hidden.measure(self.of_weight.units, self.of_weight.centres)
            left, right = hidden.rounded(self.of_weight.units, token_scales, self.chunk), fp8.for_logits
        stored = left.new_empty((self.chunk, fp8.padded), dtype=torch.float8_e5m2)
        launch(
            fp8_exponentials,
            head.one_wave(tiling),
            hidden=head.operand(left, TILE_ROWS, tiling.depth),
            linear_weight=head.operand(right, tiling.columns, tiling.depth),
            token_scales=token_scales,
            weight_scale=fp8.scale,
            token_offsets=token_offsets,
            class_offsets=fp8.offsets,
            masks=fp8.masks,
            targets=head.targets,
            target_logits=head.target_logits,
            class_weight=fp8.class_weight,
            transform=as_argument(self.loss.transform),
            inverse_temperature=head.inverse_temperature,
            count=head.count,
            partials=partials,
            slope_sums=slope_sums,
            out=head.output(stored, tiling),
            first=first,
            capacity=self.chunk,
            splits=self.splits,
            width=head.width,
            classes=self.loss.classes,
            smoothing=self.loss.label_smoothing,
            SOFT_LABEL=self.loss.has_soft_label,
            WITH_ENTROPY=self.args.entropy,
            WITH_ARGMAX=self.args.argmax,
            **self._tiled(tiling),
        )
        return stored

    def _weigh_tokens(self, first: int, hidden: Operand, maxima: Tensor, sums: Tensor) -> Tensor:
        head, table, tiling = self.head, self._floats(len(Token), self.chunk), objective_tiling(self.spans)
        launch(
            weigh_tokens,
            (self.chunk // tiling.rows,),
            maxima=maxima,
            sums=sums,
            rows=self.objective.forward.rows,
            order=head.order,
            count=head.count,
            targets=head.targets,
            bf16_targets=self.bf16.compact.targets,
            target_logits=head.target_logits,
            class_weight=self.fp8.class_weight,
            transform=as_argument(self.loss.transform),
            inverse_temperature=head.inverse_temperature,
            hidden_scales=None if self.out.linear_weight is None else hidden.measure(self.of_input.inverse_units)[0],
            table=table,
            keys=self.keys,
            terms=self.terms,
            first=first,
            capacity=self.chunk,
            tokens=head.tokens,
            averages=int(averages(self.loss)),
            splits=self.spans,
            classes=self.loss.classes,
            smoothing=self.loss.label_smoothing,
            ROWS=tiling.rows,
            SPLITS=tiling.columns,
            num_warps=tiling.warps,
        )
        return table

    def _rescale(
        self, first: int, stored: Tensor, maxima: Tensor, table: Tensor
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Returns the exponentials by class, their scales, and each class's sum of the gradient."""
        head, out, parts = self.head, self.out, cdiv(self.chunk, plans.RESCALED_TOKENS)
        by_class = None if out.linear_weight is None else stored.new_empty(stored.shape[::-1])
        scales = None if by_class is None else self._floats(self.spans)
        class_sums = None if by_class is None and out.linear_bias is None else self._floats(parts, self.fp8.padded)
        chunk = dict(table=table, scales=scales, count=head.count, first=first, capacity=self.chunk)
        launch(weigh_tiles, (self.spans,), maxima=maxima, target_logits=head.target_logits, **chunk, BLOCK=1024)
        launch(
            rescale_exponentials,
            (self.fp8.padded // TILE_ROWS, parts),
            stored=stored,
            transposed=None if by_class is None else by_class.view(torch.int32),
            weights=maxima,
            class_sums=class_sums,
            **chunk,
            stride=self.fp8.padded,
            IN_PLACE=out.input is not None,
            SPAN=self.span,
            TOKENS=plans.RESCALED_TOKENS,
            **plans.RESCALING,
        )
        return by_class, scales, None if class_sums is None else class_sums.sum(0)

    def _input_gradient(self, first: int, by_token: Tensor, weight: Tensor, table: Tensor) -> None:
        head, tiling, plan = self.head, self.tilings.input, self.plan
        sums, split_count = padded_matrix(table, plan.sum_rows, head.width), head.count.new_empty(())
        blocks = plans.class_blocks(self.fp8.padded, head.width, self.span, plan)
        for classes in blocks:
            block = by_token[:, classes.start : classes.stop]
            launch(
                input_gradient,
                head.one_wave(tiling),
                gradient=head.operand(block, TILE_ROWS, tiling.depth),
                linear_weight=head.operand(weight, tiling.columns, tiling.depth),
                sums=head.output(sums, tiling),
                count=head.count,
                split_count=split_count,
                first=first,
                capacity=self.chunk,
                sum_row=0,
                sum_capacity=plan.sum_rows,
                first_class=classes.start,
                block_classes=block.shape[1],
                widest_block=max(map(len, blocks)),
                width=head.width,
                **self._tiled(tiling),
            )
        tiling = plans.FINISHING
        launch(
            finish_input_gradient,
            (self.chunk // TILE_ROWS * cdiv(head.width, tiling.columns),),
            bf16_gradient=head.operand(self.bf16.block, TILE_ROWS, tiling.depth),
            bf16_weight=head.operand(self.bf16.head.linear_weight, tiling.depth, tiling.columns),
            sums=sums,
            split_count=split_count,
            table=table,
            weight_scale=self.fp8.scale,
            units=self.of_weight.units,
            centres=self.of_weight.centres,
            smoothed_weight=self.fp8.smoothed_weight,
            linear_weight=head.linear_weight,
            keys=self.keys,
            terms=self.terms,
            order=head.order,
            count=head.count,
            out=self.out.input,
            first=first,
            capacity=self.chunk,
            tokens=head.tokens,
            sum_stride=sums.stride(0),
            weight_row_stride=head.linear_weight.stride(0),
            weight_stride=head.linear_weight.stride(1),
            bf16_classes=len(self.bf16.ids),
            width=head.width,
            COLUMNS=tiling.columns,
            DEPTH=tiling.depth,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def _weight_gradient(
        self, first: int, hidden: Operand, table: Tensor, by_class: Tensor, scales: Any, class_sums: Any, out: Tensor
    ) -> None:
        head, tiling, soft_label = self.head, self.tilings.weight, self.fp8.soft_label
        transposed = hidden.rounded(self.of_input.inverse_units, table[Token.DIVISOR], self.chunk, transposed=True)
        launch(
            fp8_weight_gradient,
            head.one_wave(tiling),
            gradient=head.operand(by_class, TILE_ROWS, tiling.depth),
            hidden=head.operand(transposed, tiling.columns, tiling.depth),
            scales=scales,
            units=self.of_input.units,
            centres=self.of_input.centres,
            class_sums=class_sums,
            soft_label=soft_label,
            shared_hidden=None if soft_label is None else hidden.weighted_sum(table[Token.SHARE]),
            out=head.output(out[: self.loss.classes], tiling),
            count=head.count,
            first=first,
            capacity=self.chunk,
            classes=self.loss.classes,
            width=head.width,
            SPAN=self.span,
            **self._tiled(tiling),
        )

    def add_chunk(self, first: int) -> None:
        head, out, classes = self.head, self.out, self.loss.classes
        head.hold_from(first)
        hidden = Operand(head.hidden, self.of_input.centres, head.count, first)
        partials = self._floats(self.bf16.run.fields, self.splits, self.chunk)
        slope_sums = self._floats(self.spans, self.chunk) if self.loss.transform.has_slope else None
        stored = self._exponentials(first, hidden, partials, slope_sums)
        self.bf16.statistics(first, partials[:, self.spans :])
        self.objective.add(partials, head.target_logits, first, head.order)

        divisor = head.count if averages(self.loss) else head.one
        self.bf16.add_gradients(first, GradCoefficients(self.objective.forward.rows, head.one, divisor))
        maxima, sums = partials[Partial.MAX], partials[Partial.SUM_EXP] if slope_sums is None else slope_sums
        table = self._weigh_tokens(first, hidden, maxima, sums)
        by_class, scales, class_sums = self._rescale(first, stored, maxima, table)
        if self.fp8.for_input is not None:
            self._input_gradient(first, stored, self.fp8.for_input, table)
        if by_class is not None and out.linear_weight is not None:
            self._weight_gradient(first, hidden, table, by_class, scales, class_sums, out.linear_weight)
        if self.bias_sums is not None and class_sums is not None:
            self.bias_sums += class_sums[:classes]
            if self.fp8.soft_label is not None:
                self.bias_sums -= self.fp8.soft_label[:classes] * table[Token.SHARE].sum()

    def add_targets(self) -> None:
        """Each class sums its terms in sorted order. A bias is a weight whose hidden state is one."""
        head, out = self.head, self.out
        runs = runs_of_targets(head, self.keys)
        for sums, source in ((out.linear_weight, head.source), (self.bias_sums, head.one.expand(head.tokens, 1))):
            if sums is not None:
                add_target_terms(head, runs, self.terms, source, recomputed=sums, out=sums)  # no rank names a row
        if out.linear_bias is not None and self.bias_sums is not None:
            out.linear_bias[: self.loss.classes] = self.bias_sums


def forward_with_gradients(args: Fp8Args, argmax: Tensor | None, out: Gradients) -> Forward:
    run = _Pass(args, argmax, out)
    run.head.hold_at_a_time(run.chunk)
    run.bf16.allocate(run.head.hidden, args.linear.in_forward)
    for first in range(0, run.head.tokens, run.chunk):
        run.add_chunk(first)
    if out.linear_weight is not None or out.linear_bias is not None:
        run.add_targets()
        run.bf16.write(out)
    return run.objective.finish()
