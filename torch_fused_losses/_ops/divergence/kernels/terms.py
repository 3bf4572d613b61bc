"""The pass over both models' blocks of logits, which sums the divergence or writes its gradient.

`../spec.py` has the formulas.
"""

import triton
import triton.language as tl

from ...common.kernels.objective import log1p
from ...common.kernels.tiles import as_operand, exp
from ...common.kernels.transform import times_scale, times_slope
from ...linear import spec
from ...linear.kernels.matmul import TILE, live_rows
from ..spec import Norm, Sum
from .logits import unpack

RUN = tl.constexpr(spec.RUN)
STUDENT, TEACHER = tl.constexpr(Norm.STUDENT_SHIFT.value), tl.constexpr(Norm.TEACHER_SHIFT.value)
LOSS, PULL, MASS, ENTROPY = (tl.constexpr(field.value) for field in Sum)


@triton.jit
def quick_log(x):
    """One instruction, whose error is far below a 16-bit logit's rounding."""
    return (
        tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) * 0.6931471805599453
    )


@triton.jit
def expm1_near_zero(x):
    """Its series, which has all of float32's digits up to one half."""
    tail = 1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320)))
    return x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * tail)))


@triton.jit
def weighted(probability, value):
    """A class that cannot occur adds nothing, even if its value is infinite."""
    return tl.where(probability == 0.0, 0.0, probability * value)


@triton.jit
def class_terms(log_student, log_teacher, students_share, teachers_share, KIND: tl.constexpr, EXACT: tl.constexpr):
    """Each class's `s`, its term of the loss, and its gradient without the mean pull."""
    student, teacher = exp(log_student), exp(log_teacher)
    log_ratio = tl.where(log_teacher == log_student, 0.0, log_teacher - log_student)
    if KIND == "mixed":
        distance, is_teachers = tl.abs(log_ratio), log_ratio > 0.0
        lessers_share, ratio = tl.where(is_teachers, students_share, teachers_share), exp(-distance)
        mixture = tl.where(is_teachers, teachers_share, students_share) + lessers_share * ratio  # over the greater
        if EXACT:
            shortfall = tl.where(distance < 0.5, expm1_near_zero(-distance), ratio - 1.0)
            log_mixture = tl.where(mixture > 0.5, log1p(lessers_share * shortfall), tl.log(mixture))
        else:
            log_mixture = tl.where(distance == 0.0, 0.0, quick_log(mixture))
        gradient = -students_share * weighted(student, log_mixture + tl.maximum(log_ratio, 0.0))
        terms = gradient + teachers_share * weighted(teacher, tl.minimum(log_ratio, 0.0) - log_mixture)
    else:
        difference = student - teacher
        if EXACT:
            difference = tl.where(tl.abs(log_ratio) < 0.5, teacher * expm1_near_zero(-log_ratio), difference)
        if KIND == "forward":
            gradient, terms = difference, weighted(teacher, log_ratio) + difference
        else:
            gradient = -weighted(student, log_ratio)
            terms = gradient - difference
    return student, terms, gradient


@triton.jit(do_not_specialize=["first", "tokens", "block_runs", "splits"])
def compare_logits(
    student_logits,
    student_maxima,
    teacher_logits,
    teacher_maxima,
    transform,
    inverse_temperature,
    order,
    count,
    norms,
    sums,
    factors,
    partials,
    out,
    first,
    capacity,
    tokens,
    first_class,
    block_runs,
    splits,
    stride,
    out_stride,
    students_share,
    teachers_share,
    KIND: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    EXACT: tl.constexpr,
    PRECISION: tl.constexpr,
    STUDENT_TILE: tl.constexpr,
    TEACHER_TILE: tl.constexpr,
    STUDENT_PACKED: tl.constexpr,
    TEACHER_PACKED: tl.constexpr,
    RUNS: tl.constexpr,
    STEPS: tl.constexpr,
):
    """Grid: (rows x splits,). One warp takes `STEPS` steps of `RUNS` runs along a row, so that it needs no barrier.

    It writes its share of each `Sum` to any `partials`, and the logits' gradient to any `out`, which may have the
    memory of `student_logits`.
    """
    local, split = (tl.program_id(0) // splits).to(tl.int64), tl.program_id(0) % splits
    rows, lanes = live_rows(count, first, capacity), tl.arange(0, RUN)[None, :]
    start, stop = split * (STEPS * RUNS), tl.minimum((split + 1) * (STEPS * RUNS), block_runs)
    if local < rows:
        token, field = tl.load(order + first + local), tl.cast(tokens, tl.int64)
        student_shift, student_log_sum = tl.load(norms + STUDENT * field + token), tl.load(norms + field + token)
        teacher_shift = tl.load(norms + TEACHER * field + token)
        teacher_log_sum = tl.load(norms + (TEACHER + 1) * field + token)
        inverse = None if inverse_temperature is None else tl.load(inverse_temperature + token)
        if out is not None:
            factor = times_scale(tl.load(factors + token), transform)
            if inverse_temperature is not None:
                factor *= inverse
            if KIND != "forward":
                mean_pull = tl.div_rn(tl.load(sums + PULL * field + token), tl.load(sums + MASS * field + token))
        loss, pull, mass, entropy = 0.0, 0.0, 0.0, 0.0
        for step in range(start, stop, RUNS):
            run = (step + tl.arange(0, RUNS))[:, None]
            inside, column = run < stop, first_class + run * RUN
            students = tl.load(student_logits + local * stride + run * RUN + lanes, inside, other=-float("inf"))
            teachers = tl.load(teacher_logits + local * stride + run * RUN + lanes, inside, other=-float("inf"))
            at = (column // STUDENT_TILE).to(tl.int64) * capacity + local
            student_max = tl.load(student_maxima + at, inside, other=-float("inf"))
            at = (column // TEACHER_TILE).to(tl.int64) * capacity + local
            teacher_max = tl.load(teacher_maxima + at, inside, other=-float("inf"))
            centred = unpack(students, STUDENT_PACKED)
            log_student = centred + (student_max - student_shift - student_log_sum)
            log_teacher = unpack(teachers, TEACHER_PACKED) + (teacher_max - teacher_shift - teacher_log_sum)
            student, terms, gradient = class_terms(
                log_student, log_teacher, students_share, teachers_share, KIND, EXACT
            )
            if partials is not None:
                loss += tl.sum(terms)
                if KIND != "forward":
                    pull += tl.sum(gradient)
                    mass += tl.sum(student)
                if WITH_ENTROPY:
                    entropy -= tl.sum(weighted(student, log_student))
            if out is not None:
                if KIND != "forward":
                    gradient -= student * mean_pull
                gradient = times_slope(gradient * factor, centred + student_max, transform, inverse, True, EXACT)
                tl.store(out + local * out_stride + run * RUN + lanes, as_operand(gradient, PRECISION), inside)
        if partials is not None:
            mine = partials + tl.program_id(0).to(tl.int64) * 4
            tl.store(mine + LOSS, loss)
            tl.store(mine + PULL, pull)
            tl.store(mine + MASS, mass)
            tl.store(mine + ENTROPY, entropy)
    elif out is not None:
        # The matmuls read whole tiles of rows, so the rest of the last one becomes zero.
        for step in range(start, tl.where(local < tl.cdiv(rows, TILE) * TILE, stop, start), RUNS):
            spare = (step + tl.arange(0, RUNS))[:, None]
            tl.store(out + local * out_stride + spare * RUN + lanes, 0.0, spare < stop)


@triton.jit(do_not_specialize=["first", "tokens", "splits"])
def add_partials(partials, order, count, sums, first, capacity, tokens, splits, ROWS: tl.constexpr):
    """Add the splits of a block of classes to each token's `sums`, in a fixed order."""
    local = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, fields = local < live_rows(count, first, capacity), tl.arange(0, 4)[None, :]
    at = sums + fields.to(tl.int64) * tokens + tl.load(order + first + local, live, other=0)
    total = tl.zeros((ROWS, 4), tl.float32)
    for split in range(splits):
        total += tl.load(partials + (local * splits + split) * 4 + fields, live, other=0.0)
    tl.atomic_add(at, total, live, sem="relaxed")  # repeatable, because a launch adds to each element once
