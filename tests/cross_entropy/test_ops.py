"""`torch.ops.fused_losses`: the public schemas, opcheck, and export."""

import io

import pytest
import torch
from cases import EVERY_SCHEDULE, OPTIONS, SCHEDULES, STATS_SCHEDULES, arguments, loss
from expecttest import assert_expected_inline
from helpers import Recorder
from reference import assert_matches, assert_stats_match, results
from torch.fx.experimental.proxy_tensor import make_fx

import torch_fused_losses as tfl

ops = torch.ops.fused_losses
NAMES = "cross_entropy", "linear_cross_entropy", "linear_cross_entropy_with_stats", "token_stats", "linear_token_stats"


def test_public_schemas():
    assert_expected_inline(
        "\n".join(
            str(getattr(ops, name).default._schema) for name in (*NAMES, "embedding_bag", "embedding_bag_collection")
        ),
        """\
fused_losses::cross_entropy(Tensor input, Tensor target, Tensor? weight=None, *, int dim=1, bool overwrite_input=False, str reduction="mean", float label_smoothing=0., Tensor? sample_weight=None, float z_loss=0., Scalar? normalizer=None, int ignore_index=-100, float logit_scale=1., float? softcap=None, SymInt? vocab_size=None, Tensor? normalizer_tensor=None, Tensor? logit_scale_tensor=None, SymInt? vocab_start=None, str? group_name=None, int group_rank=0, int group_size=1, float temperature=1., Tensor? temperature_tensor=None) -> Tensor
fused_losses::linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor target, *, Tensor? linear_bias=None, Tensor? weight=None, int workspace_bytes=1073741824, str reduction="mean", float label_smoothing=0., Tensor? sample_weight=None, float z_loss=0., Scalar? normalizer=None, int ignore_index=-100, float logit_scale=1., float? softcap=None, SymInt? vocab_size=None, Tensor? normalizer_tensor=None, Tensor? logit_scale_tensor=None, SymInt? vocab_start=None, str? group_name=None, int group_rank=0, int group_size=1, int? sequence_dim=None, SymInt? sequence_length=None, float temperature=1., Tensor? temperature_tensor=None, str precision="exact") -> Tensor
fused_losses::linear_cross_entropy_with_stats(Tensor input, Tensor linear_weight, Tensor target, *, Tensor? linear_bias=None, Tensor? weight=None, bool entropy=False, bool argmax=False, int workspace_bytes=1073741824, str reduction="mean", float label_smoothing=0., Tensor? sample_weight=None, float z_loss=0., Scalar? normalizer=None, int ignore_index=-100, float logit_scale=1., float? softcap=None, SymInt? vocab_size=None, Tensor? normalizer_tensor=None, Tensor? logit_scale_tensor=None, SymInt? vocab_start=None, str? group_name=None, int group_rank=0, int group_size=1, int? sequence_dim=None, SymInt? sequence_length=None, float temperature=1., Tensor? temperature_tensor=None, str precision="exact") -> (Tensor loss, Tensor log_prob, Tensor lse, Tensor entropy, Tensor argmax)
fused_losses::token_stats(Tensor logits, Tensor index, *, bool entropy=False, bool argmax=False, int ignore_index=-100, float logit_scale=1., float? softcap=None, SymInt? vocab_size=None, Tensor? logit_scale_tensor=None, SymInt? vocab_start=None, str? group_name=None, int group_rank=0, int group_size=1, float temperature=1., Tensor? temperature_tensor=None, Tensor? support=None) -> (Tensor log_prob, Tensor lse, Tensor entropy, Tensor argmax)
fused_losses::linear_token_stats(Tensor input, Tensor linear_weight, Tensor index, *, Tensor? linear_bias=None, bool entropy=False, bool argmax=False, int workspace_bytes=1073741824, int ignore_index=-100, float logit_scale=1., float? softcap=None, SymInt? vocab_size=None, Tensor? logit_scale_tensor=None, SymInt? vocab_start=None, str? group_name=None, int group_rank=0, int group_size=1, int? sequence_dim=None, SymInt? sequence_length=None, float temperature=1., Tensor? temperature_tensor=None, Tensor? support=None) -> (Tensor log_prob, Tensor lse, Tensor entropy, Tensor argmax)
fused_losses::embedding_bag(Tensor input, Tensor weight, Tensor? offsets=None, float? max_norm=None, float norm_type=2., bool scale_grad_by_freq=False, str mode="mean", bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False, int? padding_idx=None) -> Tensor
fused_losses::embedding_bag_collection(Tensor[] tables, int[] features, Tensor values, Tensor lengths, Tensor? per_sample_weights=None, str mode="sum") -> Tensor""",
    )


def test_direct_calls(device):
    made = arguments(device, hidden=32)
    assert_matches(lambda **made: ops.linear_cross_entropy(*made.values()), made)
    assert_matches(ops.cross_entropy, arguments(device, **OPTIONS["smoothing"]))
    assert_matches(
        lambda logit_scale, normalizer, **rest: ops.cross_entropy(
            **rest, logit_scale_tensor=logit_scale, normalizer_tensor=normalizer
        ),
        arguments(device, logit_scale="learned", normalizer="learned"),
    )


@pytest.mark.parametrize("hidden", [None, 32])
def test_direct_calls_for_statistics(device, hidden):
    op = ops.token_stats if hidden is None else ops.linear_token_stats
    made = arguments(device, hidden=hidden, ids=(2,))
    assert [field.numel() for field in op(*made.values())] == [74, 37, 0, 0]

    def direct(logit_scale, entropy, argmax, **operands):
        return tfl.TokenStats(*op(*operands.values(), entropy=entropy, argmax=argmax, logit_scale_tensor=logit_scale))

    assert_stats_match(
        direct, arguments(device, hidden=hidden, ids=(), logit_scale="learned", entropy=True, argmax=True)
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["_cross_entropy", "_cross_entropy_backward"]),
        ({"overwrite_input": True}, ["_cross_entropy", "_cross_entropy_backward_"]),
        ({"hidden": 32}, ["_linear_cross_entropy", "_rescale", "_rescale"]),
        ({"hidden": 32, **OPTIONS["everything"]}, ["_linear_cross_entropy", "_linear_cross_entropy_backward"]),
        (
            STATS_SCHEDULES["statistics of logits"],
            ["_pick_targets", "_token_stats", "_grad_coefficients", "_cross_entropy_backward"],
        ),
        (
            # The scale keeps it from saving logits, whose padding may hold anything. `opcheck` would compare that.
            STATS_SCHEDULES["linear statistics"] | {"logit_scale": "learned"},
            [
                "_gathered_logits",
                "_pick_targets",
                "_linear_token_stats",
                "_grad_coefficients",
                "_linear_cross_entropy_backward",
            ],
        ),
        *[
            (
                STATS_SCHEDULES[schedule] | {"logit_scale": "learned"},
                ["_support_members", raw, "_support_normalise", "_support_normalise_backward", f"{raw}_backward"],
            )
            for schedule, raw in [("support of logits", "_support_columns"), ("linear support", "_support_dots")]
        ],
    ],
)
def test_a_dispatch_mode_sees_the_ops_and_they_pass_opcheck(where, options, expected):
    made = arguments(where, torch.bfloat16, **options)
    with Recorder() as recorder:
        loss(**made).sum().backward()
    assert [op.__name__.removesuffix(".default") for op, _ in recorder.calls] == expected
    for op, args in dict(recorder.calls).items():
        if any(word in op.__name__ for word in ("back", "rescale", "coefficients")):
            torch.library.opcheck(op, [a.detach() if isinstance(a, torch.Tensor) else a for a in args])
        elif not options.get("overwrite_input"):
            torch.library.opcheck(op, args)


@pytest.mark.parametrize("name", NAMES)
def test_the_public_ops_pass_opcheck(where, name):
    options = {"ids": (3,)} if "token" in name else {}
    made = arguments(where, torch.bfloat16, hidden=32 if "linear" in name else None, **options)
    operands = [made.pop(key) for key in ("input", "linear_weight", "target", "index") if key in made]
    torch.library.opcheck(getattr(ops, name).default, operands, made)


@pytest.mark.parametrize("schedule", EVERY_SCHEDULE)
def test_meta_tensors(schedule):
    options, shape = ({"reduction": "none"}, (37,)) if schedule in SCHEDULES else ({}, ())
    found = results(loss, arguments("meta", torch.bfloat16, **options, **EVERY_SCHEDULE[schedule]))
    assert (found["output"].shape, found["output"].dtype) == (shape, torch.float32)
    assert found["input"].dtype == torch.bfloat16


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = tfl.nn.LinearHead(32, 301)

    def forward(self, hidden, target):
        _, stats = tfl.linear_cross_entropy_with_stats(hidden, self.head.weight, target, argmax=True)
        total = self.head(hidden, target=target, z_loss=0.01) + tfl.cross_entropy(self.head(hidden), target)
        pairs = tfl.linear_token_stats(hidden, self.head.weight, torch.stack([target, stats.argmax], 1))
        entropy = tfl.token_stats(self.head(hidden), target, entropy=True).entropy
        return total - pairs.log_prob.mean() + entropy.mean(), stats.argmax


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_public_names(where, strict):
    def inputs(tokens):
        return torch.randn(tokens, 32, device=where), torch.randint(301, (tokens,), device=where)

    model, tokens = Model().to(where), torch.export.Dim("tokens")
    program = torch.export.export(model, inputs(9), dynamic_shapes=({0: tokens}, {0: tokens}), strict=strict)
    names = [str(node.target) for node in program.graph.nodes if "fused_losses" in str(node.target)]
    assert_expected_inline(
        "\n".join(names),
        """\
fused_losses.linear_cross_entropy_with_stats.default
fused_losses.linear_cross_entropy.default
fused_losses.cross_entropy.default
fused_losses.linear_token_stats.default
fused_losses.token_stats.default""",
    )
    stored = io.BytesIO()
    torch.export.save(program, stored)
    loaded, batch = torch.export.load(stored).module(), inputs(50)
    outputs = [module(*batch) for module in (loaded, model)]
    torch.testing.assert_close(*outputs)
    gradients = [
        torch.autograd.grad(output[0], m.head.weight) for output, m in zip(outputs, (loaded, model), strict=True)
    ]
    torch.testing.assert_close(*gradients)


def test_a_trace_made_with_a_frozen_weight_refuses_to_train_it():
    made = arguments("cpu", hidden=32)
    input, weight, target = made.values()
    traced = make_fx(lambda *operands: tfl.linear_cross_entropy(*operands))(input, weight.detach(), target)
    with pytest.raises(RuntimeError, match="trace it again"):
        traced(input, weight, target).backward()
