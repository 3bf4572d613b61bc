"""K ids a token: their logits from the output layer, and the one that becomes the target."""

import triton
import triton.language as tl
from torch import Tensor

from .._launch import launch
from .._loss import Chosen, Head, Loss
from .plans import cdiv, id_tiling
from .tiles import first_column, load_ids, transform


@triton.jit
def chosen_products(
    source, head, bias, index, out,
    source_row_stride, source_stride, head_row_stride, head_stride, width, ids_per_token, classes, ignore_index,
    IDS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, blocks of ids). A masked id reads nothing."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.program_id(1) * IDS + tl.arange(0, IDS)
    at, present = token * ids_per_token + slot, slot < ids_per_token
    column, _ = load_ids(index, at, present, ignore_index, classes)
    head_rows = head + column.to(tl.int64)[:, None] * head_row_stride
    products = tl.zeros((IDS, COLUMNS), tl.float32)
    for first in range(0, tl.where(tl.max(column) >= 0, width, 0), COLUMNS):
        columns = (first + tl.arange(0, COLUMNS)).to(tl.int64)
        x = tl.load(source + token * source_row_stride + columns * source_stride, columns < width, other=0.0)
        w = tl.load(head_rows + columns[None, :] * head_stride, (column >= 0)[:, None] & (columns < width), other=0.0)
        products += x.to(tl.float32)[None, :] * w.to(tl.float32)
    raw = tl.sum(products, 1)
    if bias is not None:
        raw += tl.load(bias + column, column >= 0, other=0.0).to(tl.float32)
    tl.store(out + at, raw, present)


def logits(head: Head, loss: Loss, workspace_bytes: int, out: Tensor) -> None:
    (tokens, ids_per_token), width = out.shape, head.input.shape[1]
    _, ids = id_tiling(ids_per_token)
    launch(chosen_products)[(tokens, cdiv(ids_per_token, ids))](
        *head, loss.target, out, *head.input.stride(), *head.weight.stride(), width, ids_per_token, loss.classes,
        loss.ignore_index, ids, 256, num_warps=cdiv(ids, 4),
    )  # fmt: skip


@triton.jit
def locate_ids(row, present, first, ids_per_token, IDS: tl.constexpr):
    """Takes no pointer: torch.compile would count it as written, once a store's address comes from here."""
    slot = first + tl.arange(0, IDS)[None, :]
    return slot, row[:, None] * ids_per_token + slot, present[:, None] & (slot < ids_per_token)


@triton.jit(do_not_specialize=["tokens"])
def choose_targets(
    raw_logits, index, scale, inverses, targets, chosen_ids, chosen_logits, gaps,
    tokens, ids_per_token, classes, ignore_index, softcap, ROWS: tl.constexpr, IDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = row < tokens
    inverse = None if inverses is None else tl.load(inverses + row, present, other=1.0)[:, None]
    peak, place = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, ids_per_token, IDS):
        slot, at, inside = locate_ids(row, present, first, ids_per_token, IDS)
        ids, raw = tl.load(index + at, inside), tl.load(raw_logits + at, inside).to(tl.float32)
        live, z = inside & (ids != ignore_index), transform(raw, scale, softcap, inverse, True)
        rank = tl.where(z == z, tl.minimum(tl.maximum(z, -3.4e38), 3.4e38), 0.0)
        rank = tl.where(live, tl.where((ids < 0) | (ids >= classes), float("inf"), rank), -float("inf"))
        tile_peak = tl.max(rank, 1)
        place = tl.where(tile_peak > peak, first_column(rank, tile_peak, slot), place)
        peak = tl.maximum(peak, tile_peak)

    target = tl.load(index + row * ids_per_token + place, present)
    tl.store(targets + row, target, present)
    top_raw = tl.load(raw_logits + row * ids_per_token + place, present).to(tl.float32)[:, None]
    top = transform(top_raw, scale, softcap, inverse, True)
    for first in range(0, ids_per_token, IDS):
        slot, at, inside = locate_ids(row, present, first, ids_per_token, IDS)
        ids, raw = tl.load(index + at, inside), tl.load(raw_logits + at, inside).to(tl.float32)
        live, z = inside & (ids != ignore_index), transform(raw, scale, softcap, inverse, True)
        tl.store(chosen_ids + at, tl.where(live, ids, target[:, None]), inside)
        tl.store(chosen_logits + at, tl.where(live, raw, top_raw), inside)
        tl.store(gaps + at, tl.where(live & (z != top), z - top, 0.0), inside)


def choose(raw: Tensor, loss: Loss, target: Tensor, out: Chosen) -> None:
    tokens, ids_per_token = raw.shape
    rows, ids = id_tiling(ids_per_token)
    launch(choose_targets)[(cdiv(tokens, rows),)](
        raw, loss.target, loss.logit_scale, loss.inverse_temperature, target, *out,
        tokens, ids_per_token, loss.classes, loss.ignore_index, loss.softcap, rows, ids,
    )  # fmt: skip
