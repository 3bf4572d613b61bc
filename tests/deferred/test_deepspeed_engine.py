"""A fused model in DeepSpeed's engine on the CPU, beside the unfused one.

DeepSpeed takes the whole world for its group and patches PyTorch, so it runs in processes of its own.
"""

import copy
import os
import traceback
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fusing import findings, llama, text
from helpers import trim_overheads
from ranks import world

import torch_fused_losses as tfl

LOSS, REAL = "linear_cross_entropy", None
ACCUMULATED = 2


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def inside(engine, inputs):
    return engine(**inputs).loss


def outside(engine, inputs, change=lambda logits: logits):
    return F.cross_entropy(change(engine(inputs["input_ids"]).logits).float().mT, inputs["labels"])


def read_too(engine, inputs):
    output = engine(**inputs)
    return output.loss + output.logits.float().sin().mean()


def two_calls(engine, inputs):
    return outside(engine, inputs, lambda logits: logits + engine(inputs["input_ids"].flip(1)).logits)


def custom_function(engine, inputs):
    return outside(engine, inputs, lambda logits: Halved.apply(logits * 3))


def clipping_hook(engine, inputs):
    def clipped(logits):
        if logits.requires_grad:
            logits.register_hook(lambda gradient: gradient.clamp(-0.03, 0.03))
        return logits

    return outside(engine, inputs, clipped)


def reading_after_its_loss():
    model = llama()
    model.register_forward_hook(lambda _, __, output: output.logits.topk(2) and None)
    return model


def with_trained_scale():
    model = llama()
    model.scale = torch.nn.Parameter(torch.tensor(1.3))
    model.register_forward_hook(lambda self, _, output: type(output)(logits=output.logits * self.scale))
    return model


def returning_two_relatives():
    model = llama()
    model.register_forward_hook(lambda _, __, out: type(out)(logits=out.logits, hidden_states=(out.logits * 2,)))
    return model


def engine_of(model, stage, accumulated=ACCUMULATED, **options):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulated,
        "gradient_clipping": 0,  # it would hide a gradient of the wrong size, as Adam would
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
    }
    if stage == 3:  # or weights as small as these are never taken away
        config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | options)[0]


def trained(model, stage, step, batches, by_engine=True, **options):
    """The losses of some steps and of an evaluation, and the parameters after them."""
    import deepspeed

    engine, losses = engine_of(model, stage, **options), []
    for inputs in batches:
        losses.append(step(engine, inputs))
        engine.backward(losses[-1]) if by_engine else losses[-1].backward()
        engine.step()
    with torch.no_grad():
        losses.append(step(engine, batches[0]))
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            parameters = [each.clone() for each in model.parameters()]
    engine.destroy()
    return losses, parameters


def compare(stage, step, make=llama, tolerance=1e-5, **options):
    plain = make()
    fused, untrained = tfl.fuse(copy.deepcopy(plain)), plain.lm_head.weight.detach().clone()
    torch.manual_seed(torch.distributed.get_rank())
    batches = [text() for _ in range(3 * ACCUMULATED)]
    theirs = trained(plain, stage, step, batches, **options)
    ours = trained(fused, stage, step, batches, **options)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    assert all((each - untrained).abs().max() > 0.05 for each in ours[1] if each.shape == untrained.shape)


def fuses(stage, step, ops=(LOSS,), **options):
    with findings() as found:
        compare(stage, step, **options)
    assert set(found) == set(ops)


def warns_once(stage, step, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare(stage, step, **options)
    (message,) = [str(each.message) for each in caught if "fused model" in str(each.message)]
    assert "ZeRO-3" in message


def refuses_to_divide(step, **options):
    with findings(), pytest.raises(RuntimeError, match=r"call engine\.backward\(loss\)"):
        compare(2, step, by_engine=False, **options)


def refuses_a_late_read(stage):
    engine = engine_of(tfl.fuse(llama()), stage, accumulated=1)
    output = engine(**text())
    engine.backward(output.loss)
    engine.step()
    with pytest.raises(RuntimeError, match="read them before the optimizer's step"):
        output.logits.sum()


def each_model(stage, check):
    return {
        f"stage {stage}, loss {step.__name__}, {'tied' if tied else 'untied'}": partial(
            check, stage, step, make=partial(llama, tie_word_embeddings=tied)
        )
        for step in (inside, outside)
        for tied in (True, False)
    }


CASES = {
    **each_model(0, fuses),
    **each_model(1, fuses),
    **each_model(2, fuses),
    "bfloat16": partial(fuses, 2, inside, tolerance=5e-2, bf16={"enabled": True}),
    "read too": partial(fuses, 2, read_too, {LOSS, REAL}),
    "read in the model": partial(fuses, 2, inside, {LOSS, REAL}, make=reading_after_its_loss),
    "two calls": partial(fuses, 1, two_calls),
    "two relatives": partial(fuses, 2, outside, make=returning_two_relatives),
    "late read": partial(refuses_a_late_read, 2),
    # With `loss.backward()`, it is the hook on each output that divides by the number of accumulated steps.
    "own backward, loss inside": partial(fuses, 2, inside, by_engine=False, accumulated=1),
    "own backward, loss outside": partial(fuses, 2, outside, by_engine=False),
    "own backward, trained scale": partial(fuses, 2, outside, make=with_trained_scale, by_engine=False),
    "own backward, custom function": partial(fuses, 2, custom_function, {LOSS, REAL}, by_engine=False),
    "own backward, own hook": partial(fuses, 2, clipping_hook, {LOSS, REAL}, by_engine=False),
    "own backward, loss inside, accumulated": partial(refuses_to_divide, inside),
    "own backward, read in the model": partial(refuses_to_divide, inside, make=reading_after_its_loss),
    "own backward, two relatives": partial(refuses_to_divide, outside, make=returning_two_relatives),
    # These come last, since stage 3 replaces `F.linear` for the rest of the process.
    **each_model(3, warns_once),
}


def run_cases(rank, size, folder):
    """A case that fails leaves its traceback in the folder, and one that passes an empty file."""
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it compiles collectives of its own
    llama()  # which imports the rest
    trim_overheads()  # each engine collects garbage
    with world("gloo", torch.distributed.FileStore(str(folder / "store"), size), rank, size):
        for name, case in CASES.items():
            torch.manual_seed(0)
            failure = ""
            try:
                case()
            except (Exception, pytest.fail.Exception):
                failure = traceback.format_exc()
            (folder / f"{name} on {rank}").write_text(failure)


@pytest.fixture(scope="module", params=[1, 2], ids="{} ranks".format)
def failures(request, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("deepspeed"), request.param
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")
        pytest.importorskip("deepspeed")
        torch.multiprocessing.spawn(run_cases, (size, folder), size)
    return {name: "".join((folder / f"{name} on {rank}").read_text() for rank in range(size)) for name in CASES}


@pytest.mark.parametrize("case", CASES)
def test_engine(failures, case):
    if failures[case]:
        pytest.fail(failures[case], pytrace=False)
