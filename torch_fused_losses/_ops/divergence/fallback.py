"""The passes of the divergence in PyTorch, a chunk of tokens at a time. `spec.py` has the formulas."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.loss import Loss
from ..common.objective import live_rows, shift_for
from ..common.spec import Gradients
from ..linear.fallback import logit_chunks, row_width
from ..linear.fallback_sums import Sums, Sweep
from .spec import Norm, Pair, Sum, Tables


class _Chunk(NamedTuple):
    rows: Tensor
    loss: Loss
    hidden: Tensor
    student: Tensor  # z
    teacher: Tensor

    def put(self, table: Tensor, values: Tensor) -> None:
        table[:, self.rows] = values.where(live_rows(self.loss), 0)


def _chunks(pair: Pair, workspace_bytes: int, classes: range | None = None) -> Iterator[_Chunk]:
    """Two models and their formulas have three times the temporaries of a cross entropy."""
    width = 3 * row_width(pair.loss.classes if classes is None else len(classes), pair.head, pair.teacher.head)
    both = (logit_chunks(*each, workspace_bytes, classes=classes, width=width) for each in (pair.student, pair.teacher))
    for (rows, loss, hidden, student), (_, teacher_loss, _, teacher) in zip(*both, strict=True):
        yield _Chunk(rows, loss, hidden, loss.transform.apply(student), teacher_loss.transform.apply(teacher))


def _without_autocast(pair: Pair) -> torch.autocast:
    return torch.autocast(pair.head.input.device.type, enabled=False)


def _norms(chunk: _Chunk) -> Tensor:
    fields = []
    for z in (chunk.student, chunk.teacher):
        shift = shift_for(z.amax(1))
        fields += [shift, (z - shift[:, None]).exp_().sum(1).log_()]
    return torch.stack(fields)


def _weighted(probability: Tensor, value: Tensor) -> Tensor:
    """A class that cannot occur adds nothing, even if its value is infinite."""
    return (probability * value).masked_fill_(probability == 0, 0)


def _log_over_mixture(log_ratio: Tensor, shortfall: Tensor, is_teachers: Tensor, beta: float) -> Tensor:
    """The log of the greater probability over the mixture's."""
    teachers_share = shortfall.new_full((), beta)
    lessers_share = teachers_share.where(~is_teachers, 1 - beta)
    mixture = log_ratio.abs().neg_().exp_().mul_(lessers_share).add_(teachers_share.where(is_teachers, 1 - beta))
    return lessers_share.mul_(shortfall).log1p_().where(mixture > 0.5, mixture.log()).neg_()


class _Classes(NamedTuple):
    log_student: Tensor
    student: Tensor
    terms: Tensor
    gradient: Tensor  # unless beta is zero, still without the mean pull

    @staticmethod
    def of(chunk: _Chunk, norms: Tensor, beta: float) -> "_Classes":
        norms = norms[:, chunk.rows, None]
        log_student = (chunk.student - norms[Norm.STUDENT_SHIFT]).sub_(norms[Norm.STUDENT_LOG_SUM])
        log_teacher = (chunk.teacher - norms[Norm.TEACHER_SHIFT]).sub_(norms[Norm.TEACHER_LOG_SUM])
        log_ratio = (log_teacher - log_student).masked_fill_(log_teacher == log_student, 0)
        student, teacher = log_student.exp(), log_teacher.exp_()
        # The lesser probability over the greater, less one. It keeps its digits where the two nearly agree.
        shortfall, is_teachers = log_ratio.abs().neg_().expm1_(), log_ratio > 0
        if 0 < beta < 1:
            to_mixture = _log_over_mixture(log_ratio, shortfall, is_teachers, beta)
            pulled = _weighted(student, to_mixture - log_ratio.clamp(min=0)).mul_(1 - beta)
            terms = _weighted(teacher, to_mixture.add_(log_ratio.clamp_(max=0))).mul_(beta).add_(pulled)
            return _Classes(log_student, student, terms, pulled)
        difference = shortfall.mul_(teacher.where(is_teachers, -student))
        if beta == 0:
            return _Classes(log_student, student, _weighted(teacher, log_ratio).add_(difference), difference)
        pulled = _weighted(student, log_ratio.neg_())
        return _Classes(log_student, student, pulled - difference, pulled)

    def sums(self, entropy: bool) -> Tensor:
        loss = self.terms.sum(1)
        token_entropy = -_weighted(self.student, self.log_student).sum(1) if entropy else torch.zeros_like(loss)
        return torch.stack([loss, self.gradient.sum(1), self.student.sum(1), token_entropy])

    def grad_logits(self, chunk: _Chunk, sums: Tensor, factors: Tensor, beta: float) -> Tensor:
        gradient, transform = self.gradient, chunk.loss.transform
        if beta > 0:
            mean_pull = sums[Sum.PULL, chunk.rows] / sums[Sum.MASS, chunk.rows]
            gradient.addcmul_(self.student, mean_pull[:, None], value=-1)
        gradient = transform.grad_scaled(gradient.mul_(factors[chunk.rows, None]), chunk.student)
        if transform.logit_scale is not None:
            gradient *= transform.logit_scale
        return gradient.masked_fill_(~live_rows(chunk.loss)[:, None], 0)


def normalise(pair: Pair, workspace_bytes: int, norms: Tensor) -> None:
    if pair.loss.classes == 0:  # an empty shard
        norms[Norm.STUDENT_LOG_SUM].fill_(-torch.inf)
        norms[Norm.TEACHER_LOG_SUM].fill_(-torch.inf)
    with _without_autocast(pair):
        for chunk in _chunks(pair, workspace_bytes):
            chunk.put(norms, _norms(chunk))


def _describe(chunk: _Chunk, tables: Tables, beta: float, entropy: bool, has_norms: bool) -> _Classes:
    """Also fills the chunk's rows of the tables."""
    if not has_norms:
        chunk.put(tables.norms, _norms(chunk))
    classes = _Classes.of(chunk, tables.norms, beta)
    chunk.put(tables.sums, classes.sums(entropy))
    return classes


def forward(pair: Pair, workspace_bytes: int, tables: Tables, entropy: bool, has_norms: bool) -> None:
    if pair.loss.classes == 0 and not has_norms:
        normalise(pair, workspace_bytes, tables.norms)
    with _without_autocast(pair):
        for chunk in _chunks(pair, workspace_bytes):
            _describe(chunk, tables, pair.beta, entropy, has_norms)


def _grad_logits(chunk: _Chunk, tables: Tables, factors: Tensor, beta: float) -> Tensor:
    return _Classes.of(chunk, tables.norms, beta).grad_logits(chunk, tables.sums, factors, beta)


def _sweep(pair: Pair, tables: Tables, factors: Tensor) -> Sweep:
    return lambda classes, workspace_bytes: (
        (chunk.hidden, _grad_logits(chunk, tables, factors, pair.beta))
        for chunk in _chunks(pair, workspace_bytes, classes)
    )


def forward_with_gradients(
    pair: Pair, workspace_bytes: int, tables: Tables, entropy: bool, factors: Tensor, out: Gradients
) -> None:
    totals = Sums(pair.head, pair.loss.classes, out, workspace_bytes)
    with _without_autocast(pair):
        for chunk in _chunks(pair, totals.chunk_bytes):
            classes = _describe(chunk, tables, pair.beta, entropy, False)
            totals.add(chunk.rows, chunk.hidden, classes.grad_logits(chunk, tables.sums, factors, pair.beta))
            del classes  # before the next chunk makes its own
        totals.finish(_sweep(pair, tables, factors))


def backward(
    pair: Pair, workspace_bytes: int, tables: Tables, factors: Tensor, out: Gradients, needs_grad_input: bool
) -> Tensor | None:
    if needs_grad_input and out.input is None:
        out = out._replace(input=pair.head.input.new_empty(pair.head.input.shape))
    totals = Sums(pair.head, pair.loss.classes, out, workspace_bytes)
    with _without_autocast(pair):
        for chunk in _chunks(pair, totals.chunk_bytes):
            totals.add(chunk.rows, chunk.hidden, _grad_logits(chunk, tables, factors, pair.beta))
        totals.finish(_sweep(pair, tables, factors))
    return out.input
