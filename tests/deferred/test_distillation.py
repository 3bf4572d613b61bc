"""A `kl_div` of two fused models' softmaxes. Fused or not, the program gets its own results."""

import copy
import warnings

import peft
import pytest
import torch
import torch.nn.functional as F
from capture import host_never_waits
from fusing import V, batch, findings, llama, outcome, text
from kl_patterns import (
    COMPUTED,
    FUSED,
    KL,
    Models,
    assert_right_or_loud_after_an_update,
    compare,
    kl,
    language_models,
    language_outcome,
    language_step,
    long_batch,
    mixed,
    on_logits,
    reverse_kl,
    update,
)
from patterns import LOSS, REAL
from ranks import on_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean'", "ignore:size_average and reduce")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FUSED)
def test_what_fuses(where, name, dtype):
    program, ops = FUSED[name]
    assert compare(program, where, dtype) == ops


@pytest.mark.parametrize("name", ["capped", "both cut", "inference mode", "shifted and picked"])
def test_on_the_kernels(kernel_device, name):
    assert compare(FUSED[name][0], kernel_device) == [KL]


@pytest.mark.parametrize("name", COMPUTED)
def test_what_computes_the_logits(where, name):
    assert set(compare(COMPUTED[name], where)) == {REAL}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_other_dtypes(where, dtype):
    assert compare(FUSED["temperature"][0], where, dtype) == [KL]


@pytest.mark.parametrize(("student", "teacher"), [(True, True), (True, False), (False, True)])
def test_autocast(where, student, teacher):
    assert compare(mixed(student, teacher), where, precision=torch.bfloat16) == [KL]


def test_autocast_around_the_loss_too(where):
    program = torch.autocast(where, torch.bfloat16)(FUSED["beside a cross entropy"][0])
    assert compare(program, where, precision=torch.bfloat16) == [LOSS, KL]


def test_no_token_is_picked():
    plain, (x, y), program = Models(), batch("cpu"), on_logits(lambda s, t, y: kl(s[y > V], t[y > V]))
    torch.testing.assert_close(outcome(program, plain.fused(), x, y), outcome(program, plain, x, y), equal_nan=True)


@pytest.mark.parametrize(
    ("name", "make", "repeats"),
    [
        ("mean", long_batch, False),
        ("picked terms", long_batch, False),
        ("by token", long_batch, True),
        ("sum", batch, True),
    ],
)
def test_a_reduced_loss_of_enough_tokens_repeats_no_matmul(name, make, repeats):
    with torch.profiler.profile() as profile:
        outcome(FUSED[name][0], Models().fused(), *make("cpu"))
    assert ("fused_losses::_linear_divergence_backward" in {event.name for event in profile.events()}) == repeats


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["temperature", "by token", "beside a cross entropy"])
def test_the_host_never_waits(name):
    models, inputs = Models().cuda().fused(), long_batch("cuda")
    with host_never_waits():
        FUSED[name][0](models, *inputs).sum().backward()
    assert models.student.head.weight.grad.isfinite().all()


@pytest.mark.parametrize(
    ("program", "fused"),
    [(FUSED["sum"][0], ["student"]), (FUSED["sum"][0], ["teacher"]), (COMPUTED["both need a gradient"], [])],
    ids=["only the student", "only the teacher", "both need a gradient"],
)
def test_a_pair_that_cannot_fuse_warns_once(program, fused):
    plain, (x, y) = Models(), batch("cpu")
    models = plain.fused(*fused)
    with pytest.warns(UserWarning, match="Fuse the student and the teacher, and run the teacher under"):
        torch.testing.assert_close(outcome(program, models, x, y), outcome(program, plain, x, y))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        outcome(program, models, x, y)


def test_pytorch_still_warns_of_its_mean_and_refuses_what_it_refuses():
    s, t = Models().fused()(batch("cpu")[0])
    with pytest.warns(UserWarning, match="'batchmean' divides only by the batch size"):
        kl(s, t, "mean")
    with pytest.raises(ValueError, match="average is not a valid value for reduction"), findings():
        kl(s, t, "average")


@pytest.mark.parametrize("through_data", [False, True], ids=["in place", "data"])
@pytest.mark.parametrize(
    ("name", "dtype", "frozen", "is_right"),
    [
        ("temperature", torch.float32, False, True),
        ("by token", torch.float32, True, True),
        ("by token", torch.float32, False, False),
        ("inference mode", torch.float32, False, False),
        ("temperature", torch.float16, True, False),
    ],
)
def test_a_teacher_that_is_updated_before_backward(name, dtype, frozen, is_right, through_data):
    models, program = Models().to(dtype).fused(), FUSED[name][0]
    models.student.head.requires_grad_(not frozen)
    message = assert_right_or_loud_after_an_update(program, program, models, through_data, dtype, is_right)
    assert is_right or "update the teacher after backward" in message


@pytest.mark.parametrize("through_data", [False, True], ids=["in place", "data"])
def test_a_teacher_that_is_updated_before_the_loss(through_data):
    models = Models().fused()
    s, t = models(batch("cpu")[0])
    update(models.teacher, through_data)
    with pytest.raises(RuntimeError, match="after the output layer's weight has changed"):
        kl(s, t)


def test_a_teacher_whose_weight_is_freed_before_backward():
    models = Models().fused()
    loss = FUSED["by token"][0](models, *batch("cpu")).sum()
    models.teacher.head.weight.untyped_storage().resize_(0)  # as FSDP's `reshard` does
    with pytest.raises(RuntimeError, match="teacher's output layer has changed or been freed"):
        loss.backward()


def test_a_teacher_that_was_made_in_inference_mode():
    plain, (x, y), program = Models(), batch("cpu"), FUSED["inference mode"][0]
    models = plain.fused()
    with torch.inference_mode():
        models.teacher = copy.deepcopy(models.teacher)
    assert models.teacher.head.weight.is_inference()
    torch.testing.assert_close(outcome(program, models, x, y), outcome(program, plain, x, y))


def test_reading_the_teachers_logits_later_does_not_compute_the_students():
    models, (x, _) = Models().fused(), batch("cpu")
    s, t = models(x)
    reverse_kl(s, t, "none").sum(-1).mean().backward()
    update(models.student, through_data=False)  # which the student's logits could not survive
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(t.sin(), tfl.unfuse(models)(x)[1].sin())


@pytest.mark.parametrize("written", ["student", "teacher"])
def test_terms_miss_a_later_write_to_their_operands(written):
    def program(m, x, y):
        s, t = (z.log_softmax(-1).clone() for z in m(x))
        ratio, probs = t - s, t.exp()
        {"student": s, "teacher": t}[written][0] = -1
        return (ratio * probs).sum(-1)

    assert set(compare(program, "cpu")) == {REAL}


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_students_logits_refuse_a_hook_after_a_reverse_divergence(reduction):
    s, t = Models().fused()(batch("cpu")[0])
    reverse_kl(s, t, reduction).sum()
    with pytest.raises(RuntimeError, match="ask for it before the loss"):
        s.retain_grad()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["temperature", "by token"])
def test_in_a_checkpoint(name, reentrant):
    assert set(compare(lambda *args: checkpoint(FUSED[name][0], *args, use_reentrant=reentrant), "cpu")) == {KL}


def test_a_teacher_from_before_a_checkpoint_is_computed():
    def program(m, x, y):
        target = m(x)[1].softmax(-1)
        loss = lambda x: F.kl_div(m.student(x).log_softmax(-1), target, reduction="sum")  # noqa: E731
        return checkpoint(loss, x, use_reentrant=False)

    assert set(compare(program, "cpu")) == {REAL}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("adapted", [False, True], ids=["plain", "lora"])
def test_transformers(adapted):
    plain, inputs = language_models(), text(rows=(3, 9))
    if adapted:
        lora = dict(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        plain = [peft.get_peft_model(model, peft.LoraConfig(**lora)) for model in plain]
    with findings() as found:
        ours = language_outcome(language_step, *(tfl.fuse(copy.deepcopy(model)) for model in plain), inputs)
    torch.testing.assert_close(ours, language_outcome(language_step, *plain, inputs), rtol=1e-4, atol=1e-5)
    assert found == [LOSS, KL]


def test_explain():
    class Distilling(Models):
        def forward(self, x):
            return kl(*super().forward(x))

    (finding,) = tfl.explain(Distilling().fused(), batch("cpu")[0]).findings
    assert str(finding).endswith("kl_div becomes linear_divergence.") and "kl_patterns.py" in finding.location


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(2)
def test_data_parallel(group, wrapper):
    """FSDP frees the teacher's weight after its call, and by token backward needs it."""

    def wrapped(student, teacher):
        if wrapper == "ddp":
            return DistributedDataParallel(student, process_group=group, find_unused_parameters=True), teacher
        mesh = DeviceMesh.from_group(group, "cpu")
        return [fully_shard(model, mesh=mesh, reshard_after_forward=True) for model in (student, teacher)]

    def local(values):
        return [each.to_local() if hasattr(each, "to_local") else each for each in values]

    plain = llama(use_cache=False), llama(use_cache=False, hidden_size=24)
    fused, plain = wrapped(*(tfl.fuse(copy.deepcopy(model)) for model in plain)), wrapped(*plain)
    torch.manual_seed(group.rank())
    for inputs in (text(rows=(3, 9)), text(rows=(2, 5))):
        with findings() as found:
            ours = language_outcome(language_step, *fused, inputs)
        expected = language_outcome(language_step, *plain, inputs)
        torch.testing.assert_close(local(ours), local(expected), rtol=1e-4, atol=1e-5)
        assert found == [LOSS, KL]
