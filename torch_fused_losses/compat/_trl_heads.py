"""What stands in for TRL's two fused heads: their arguments, dtypes and results, in our ops' terms."""

from typing import Any

import torch
from torch import Tensor

from .._ops.linear.spec import NO_DIAGNOSTICS, Head
from ..functional._diagnostics import stats_with_diagnostics
from ..functional._divergence import divergence_with_entropy
from ..functional._head import dequantized
from ._trl_sft import expects_sum, summed_stats

_PADDING = -1  # of TRL's lists of ids


def _operand(parameter: Any, dtype: torch.dtype) -> Tensor:
    if hasattr(parameter, "full_tensor"):  # FSDP2's shard
        parameter = parameter.full_tensor()
    if hasattr(parameter, "ds_id"):
        # ZeRO-3 replaces a parameter's data before backward. A view keeps the gathered memory.
        parameter = parameter.view_as(parameter)
    return dequantized(parameter).to(dtype)


def _head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Head:
    """TRL multiplies in autocast's dtype, or else in that of the hidden states, whatever the weight's."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    return Head(hidden.to(dtype), _operand(weight, dtype), None if bias is None else _operand(bias, dtype))


def _beside(number: Tensor | int, other: Tensor) -> Tensor | int:
    return number.to(other.device) if isinstance(number, Tensor) else number


class Heads:
    """`compat.trl` compares each method's parameters and defaults with those of the function that it replaces."""

    RESULTS = 6  # of `apply`

    def __init__(self, workspace_bytes: int) -> None:
        self.workspace_bytes = workspace_bytes

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1"),
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        """The targets' log-probs, the four `outputs` in their default order, and the log-probs of the `score_ids`.

        The first two and the last have gradients. What is not asked for is None. `chunk_size` yields to the workspace.
        """
        head = _head(hidden, weight, bias)
        options: dict[str, Any] = dict(
            logit_scale=logit_scale,
            softcap=final_logit_softcapping,
            temperature=temperature,
            ignore_index=_PADDING,
            workspace_bytes=self.workspace_bytes,
        )
        options |= dict(entropy="entropy" in outputs, argmax="is_top1" in outputs)
        further = dict(mean_logit="mean_logits" in outputs, log_sum_squares="log_sum_sq_probs" in outputs)
        if support_ids is None and score_ids is None and not any(further.values()) and expects_sum(head):
            stats, (means, squares) = summed_stats(head, targets, **options), NO_DIAGNOSTICS
        else:
            ids = targets if score_ids is None else torch.cat([targets[:, None], score_ids], 1)
            # TRL counts the target also where the support lacks it, as that of a token that was not sampled does.
            support = None if support_ids is None else torch.cat([targets[:, None], support_ids], 1)
            options |= further | dict(linear_bias=head.linear_bias, support=support)
            stats, (means, squares) = stats_with_diagnostics(head.input, head.linear_weight, ids, **options)
        log_prob, scores = (
            (stats.log_prob, None) if score_ids is None else (stats.log_prob[:, 0], stats.log_prob[:, 1:])
        )
        is_top1 = None if stats.argmax is None else stats.argmax == targets
        return log_prob, stats.entropy, squares, means, is_top1, scores

    def divergence_loss(
        self,
        student_hidden_states: Tensor,
        teacher_hidden_states: Tensor,
        student_lm_head_weight: Tensor,
        teacher_lm_head_weight: Tensor,
        completion_mask: Tensor,
        beta: float,
        num_items_in_batch: Tensor | int | None = None,
        student_lm_head_bias: Tensor | None = None,
        teacher_lm_head_bias: Tensor | None = None,
        student_logit_scale: float = 1.0,
        teacher_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_final_logit_softcapping: float | None = None,
        temperature: float = 1.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the sum of the student's entropy over the tokens that count, and their number."""
        from trl.trainer.utils import maybe_gather_lm_head_ctx as gathered  # from ZeRO-3's partitions

        mask = completion_mask != 0
        with (
            gathered(student_lm_head_weight, student_lm_head_bias),
            gathered(teacher_lm_head_weight, teacher_lm_head_bias),
        ):
            student = _head(student_hidden_states, student_lm_head_weight, student_lm_head_bias)
            with torch.no_grad():
                teacher = _head(teacher_hidden_states, teacher_lm_head_weight, teacher_lm_head_bias)
            count = mask.sum()
            loss, entropy = divergence_with_entropy(
                student.input,
                student.linear_weight,
                teacher.input,
                teacher.linear_weight,
                beta=beta,
                mask=mask,
                temperature=temperature,
                linear_bias=student.linear_bias,
                logit_scale=student_logit_scale,
                softcap=student_final_logit_softcapping,
                teacher_bias=teacher.linear_bias,
                teacher_logit_scale=teacher_logit_scale,
                teacher_softcap=teacher_final_logit_softcapping,
                normalizer=count.clamp(min=1) if num_items_in_batch is None else _beside(num_items_in_batch, count),
                workspace_bytes=self.workspace_bytes,
            )
        return loss, entropy.sum(), count
