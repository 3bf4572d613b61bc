"""The attention softmax of DeepSpeed 0.20's inference kernels."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import check_integer, check_tensor
from ..functional._softmax import overwrite_with_softmax
from ._attributes import derived

__all__ = ["SoftmaxOp", "softmax_bf16", "softmax_fp16", "softmax_fp32"]


def _mask(attn_mask: Tensor | None, scores: Tensor) -> Tensor | None:
    if attn_mask is None or (isinstance(attn_mask, Tensor) and attn_mask.dim() <= 1):
        return None
    check_tensor("attn_mask", attn_mask, scores)
    batch, _, queries, keys = scores.shape
    shapes = (batch, keys), (batch, 1, 1, keys), (batch, 1, queries, keys)
    if not any(attn_mask.dim() == len(shape) and attn_mask.shape == shape for shape in shapes):
        raise ValueError(
            f"attn_mask must have shape {shapes[0]}, {shapes[1]} or {shapes[2]}, got {tuple(attn_mask.shape)}"
        )
    return attn_mask[:, None, None] if attn_mask.dim() == 2 else attn_mask


def _local_alibi(alibi: Tensor | None, scores: Tensor, head_offset: int, mp_size: int) -> Tensor | None:
    if alibi is None or (isinstance(alibi, Tensor) and alibi.dim() <= 1):
        return None
    check_tensor("alibi", alibi, scores)
    batch, heads, _, keys = scores.shape
    all_heads, first = heads * check_integer("mp_size", mp_size), check_integer("head_offset", head_offset)
    if alibi.shape != (batch * all_heads, 1, keys):
        raise ValueError(f"alibi must have shape {(batch * all_heads, 1, keys)}, got {tuple(alibi.shape)}")
    if not 0 <= first <= all_heads - heads:
        raise ValueError(f"head_offset must be between 0 and {all_heads - heads}, got {first}")
    return alibi.view(batch, all_heads, 1, keys)[:, first : first + heads]


def _softmax(
    attn_scores: Tensor,
    attn_mask: Tensor | None,
    alibi: Tensor | None,
    triangular: bool,
    local_attention: bool,
    window_size: int,
    layer_scale: float,
    head_offset: int,
    mp_size: int,
    copy: bool = False,
) -> Tensor:
    if attn_scores.dim() != 4:
        raise ValueError(f"attn_scores must have shape (batch, heads, queries, keys), got {tuple(attn_scores.shape)}")
    added = dict(mask=_mask(attn_mask, attn_scores), bias=_local_alibi(alibi, attn_scores, head_offset, mp_size))
    window = None
    if local_attention:
        if check_integer("window_size", window_size) < 1:
            raise ValueError(f"window_size must be at least 1 with local_attention, got {window_size}")
        window = window_size - (attn_scores.shape[3] - attn_scores.shape[2])
    scores = attn_scores.clone(memory_format=torch.contiguous_format) if copy else attn_scores.contiguous()
    band: dict[str, Any] = dict(causal=bool(triangular), window=window)
    if window is not None and not triangular:
        band |= dict(window=window_size, query_offset=window_size - window)
    elif window is not None and window < 1:  # the window starts after the triangle ends
        return scores.zero_()
    overwrite_with_softmax(scores, scale=layer_scale, **added, **band)
    return scores


def _for_dtype(name: str, dtype: torch.dtype) -> Callable[..., Tensor]:
    def softmax(
        attn_scores: Tensor,
        attn_mask: Tensor | None,
        alibi: Tensor | None,
        triangular: bool,
        recompute: bool,
        local_attention: bool,
        window_size: int,
        async_op: bool,
        layer_scale: float,
        head_offset: int,
        mp_size: int,
    ) -> Tensor:
        """The softmax of `(B, H, Q, K)` scores. Contiguous scores are overwritten and returned; others are copied.

        Args:
            attn_mask: Additive, `(B, K)`, `(B, 1, 1, K)` or `(B, 1, Q, K)`. Absent if None or of rank 0 or 1.
            alibi: Additive, `(B * H * mp_size, 1, K)`, and absent likewise. This rank's heads start at `head_offset`.
            triangular: Keep the keys `k <= q`.
            local_attention: Keep the keys `k > q + K - Q - window_size`.
            recompute: Unused, as upstream.
            async_op: Unused: the kernel runs on the current stream.
        """
        check_tensor("attn_scores", attn_scores, dtypes=(dtype,))
        return _softmax(
            attn_scores, attn_mask, alibi, triangular, local_attention, window_size, layer_scale, head_offset, mp_size
        )

    softmax.__name__ = softmax.__qualname__ = name
    return softmax


softmax_fp16 = _for_dtype("softmax_fp16", torch.float16)
softmax_bf16 = _for_dtype("softmax_bf16", torch.bfloat16)
softmax_fp32 = _for_dtype("softmax_fp32", torch.float32)


class SoftmaxOp(torch.nn.Module):
    """Reads `dtype` and `mp_size` of a `DeepSpeedInferenceConfig`, or of any object that has them."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        narrow = {torch.float16: softmax_fp16, torch.int8: softmax_fp16, torch.bfloat16: softmax_bf16}
        self.softmax_func = narrow.get(config.dtype, softmax_fp32)

    @derived
    def num_attention_heads_per_partition(self) -> int:
        """It needs the config's `heads` too."""
        return self.config.heads // self.config.mp_size

    @derived
    def inference_module(self) -> ModuleType:
        """Where `softmax_fp16` and its siblings are. Upstream, that is the extension with all its kernels."""
        return sys.modules[__name__]

    def softmax_fallback(
        self,
        attn_scores: Tensor,
        attn_mask: Tensor | None,
        alibi: Tensor | None,
        triangular: bool,
        recompute: bool,
        local_attention: bool,
        window_size: int,
        async_op: bool,
        layer_scale: float,
        head_offset: int,
        mp_size: int,
    ) -> Tensor:
        """What `softmax_func` gives, for scores of any floating dtype, and in a new tensor."""
        check_tensor("attn_scores", attn_scores)
        return _softmax(
            attn_scores,
            attn_mask,
            alibi,
            triangular,
            local_attention,
            window_size,
            layer_scale,
            head_offset,
            mp_size,
            copy=True,
        )

    def forward(
        self,
        attn_scores: Tensor,
        attn_mask: Tensor | None,
        alibi: Tensor | None,
        triangular: bool,
        recompute: bool,
        local_attention: bool,
        window_size: int,
        async_op: bool,
        layer_scale: float,
        head_offset: int,
    ) -> Tensor:
        return self.softmax_func(
            attn_scores,
            attn_mask,
            alibi,
            triangular,
            recompute,
            local_attention,
            window_size,
            async_op,
            layer_scale,
            head_offset,
            self.config.mp_size,
        )
