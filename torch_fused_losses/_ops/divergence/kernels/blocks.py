"""Both models' logits for one block of tokens and classes at a time, and the launches on them."""

import torch
from torch import Tensor

from ...._runtime.launch import launch
from ...common.kernels.plans import cdiv, round_up
from ...common.kernels.transform import as_argument
from ...common.spec import TILE_ROWS
from ...linear.kernels.memory_plans import CLASS_UNIT, ENOUGH_TOKENS, even_chunk
from ...linear.spec import RUN
from ..spec import Norm, Pair, Sum, Tables
from .logits import Logits
from .terms import add_partials, compare_logits

_RUNS, _STEPS = 8, 16  # of one program
# Nearer than this to zero or one, the Jensen-Shannon divergence is so small that the quick logarithm's error shows.
_LEAST_QUICK_SHARE = 2**-6


class Blocks:
    def __init__(self, pair: Pair, tables: Tables) -> None:
        self.pair, self.tables, self.classes = pair, tables, range(pair.loss.classes)
        self.student = Logits(pair.student, Norm.STUDENT_SHIFT, is_denominator=pair.beta == 0)
        self.teacher = Logits(pair.teacher, Norm.TEACHER_SHIFT, is_denominator=pair.beta == 1)
        self.head, both = self.student.head, (self.student, self.teacher)
        self.class_bytes = sum(each.dtype.itemsize for each in both)  # of one token, as are the next
        self.other_bytes = sum(each.table_bytes for each in both) + 4 * len(Sum) * self._splits(len(self.classes))
        self.other_bytes += self.teacher.head.sizes.hidden_bytes * (1 + self.teacher.head.is_tf32)

    @staticmethod
    def _splits(classes: int) -> int:
        return cdiv(classes, _STEPS * _RUNS * RUN)

    @property
    def whole_row_bytes(self) -> int:
        return round_up(len(self.classes), RUN) * self.class_bytes + self.other_bytes

    def fitting(self, budget: int, row_bytes: int = 0) -> tuple[int, int]:
        """The rows and columns of a block that need not have all classes. Its caller adds `row_bytes` to each row."""
        narrowest = min(round_up(len(self.classes), CLASS_UNIT), 8 * CLASS_UNIT)
        row_bytes += self.other_bytes
        rows = even_chunk(self.head.tokens, min(ENOUGH_TOKENS, budget // (narrowest * self.class_bytes + row_bytes)))
        columns = (budget // rows - row_bytes) // self.class_bytes // CLASS_UNIT * CLASS_UNIT
        return rows, min(round_up(len(self.classes), CLASS_UNIT), max(CLASS_UNIT, columns))

    def for_forward(self, workspace_bytes: int) -> tuple[int, int]:
        """Whole rows if one tile of them fits, since the sums need the norms and so else a second multiplication."""
        row_bytes = self.head.sizes.hidden_bytes * (1 + self.head.is_tf32)
        rows = (workspace_bytes + self.head.sizes.spare_bytes) // (self.whole_row_bytes + row_bytes)
        if rows < TILE_ROWS:
            return self.fitting(workspace_bytes, row_bytes)
        return even_chunk(self.head.tokens, min(rows, ENOUGH_TOKENS)), len(self.classes)

    def allocate(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns
        self.student.allocate(rows, columns)
        self.teacher.allocate(rows, columns)
        self.teacher.head.hold_at_a_time(rows)
        self._partials = self.student.maxima.new_empty((rows, self._splits(columns), len(Sum)))

    def pieces(self, classes: range) -> list[range]:
        return [classes[start : start + self.columns] for start in range(0, len(classes), self.columns)]

    def multiply(self, first: int, classes: range, rows: int | None = None) -> None:
        self.teacher.head.hold_from(first)
        self.teacher.multiply(first, 0, classes, rows or self.rows)
        self.student.multiply(first, self.head.hidden_row(first), classes, rows or self.rows)

    def normalise(self, first: int) -> None:
        self.teacher.normalise(self.tables.norms, first)
        self.student.normalise(self.tables.norms, first)

    def add_sums(
        self, first: int, classes: range, entropy: bool, factors: Tensor | None = None, out: Tensor | None = None
    ) -> None:
        """With `out`, it writes the gradient in the same pass. Only forward KL can, since it has no mean pull."""
        self._compare(first, classes, self.rows, self._partials, entropy, factors, out)
        launch(
            add_partials,
            (self.rows // 32,),
            partials=self._partials,
            order=self.head.order,
            count=self.head.count,
            sums=self.tables.sums,
            first=first,
            capacity=self.rows,
            tokens=self.head.tokens,
            splits=self._splits(len(classes)),
            ROWS=32,
        )

    def write_gradient(self, first: int, classes: range, factors: Tensor, out: Tensor) -> None:
        self._compare(first, classes, len(out), None, False, factors, out)

    def _compare(
        self,
        first: int,
        classes: range,
        rows: int,
        partials: Tensor | None,
        entropy: bool,
        factors: Tensor | None,
        out: Tensor | None,
    ) -> None:
        head, beta, transform, splits = self.head, self.pair.beta, self.pair.loss.transform, self._splits(len(classes))
        is_faint = 0 < min(beta, 1 - beta) < _LEAST_QUICK_SHARE
        launch(
            compare_logits,
            (rows * splits,),
            student_logits=self.student.block,
            student_maxima=self.student.maxima,
            teacher_logits=self.teacher.block,
            teacher_maxima=self.teacher.maxima,
            transform=as_argument(transform),
            inverse_temperature=transform.inverse_temperature,
            order=head.order,
            count=head.count,
            norms=self.tables.norms,
            sums=self.tables.sums,
            factors=factors,
            partials=partials,
            out=out,
            first=first,
            capacity=rows,
            tokens=head.tokens,
            first_class=classes.start,
            block_runs=cdiv(len(classes), RUN),
            splits=splits,
            stride=self.student.block.stride(0),
            out_stride=0 if out is None else out.stride(0),
            students_share=1 - beta,
            teachers_share=beta,
            KIND="forward" if beta == 0 else "reverse" if beta == 1 else "mixed",
            WITH_ENTROPY=entropy,
            EXACT=is_faint or torch.float32 in (self.student.dtype, self.teacher.dtype),
            PRECISION=head.precision,
            STUDENT_TILE=self.student.tiling.columns,
            TEACHER_TILE=self.teacher.tiling.columns,
            STUDENT_PACKED=self.student.is_packed,
            TEACHER_PACKED=self.teacher.is_packed,
            RUNS=_RUNS,
            STEPS=_STEPS,
            num_warps=1,
        )
