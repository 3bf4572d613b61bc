"""TRL's heads on two ranks under DDP, FSDP and ZeRO-3, with and without us.

The trainers accept the last two only with an accelerator, so the models are wrapped here as they would wrap them.
"""

import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from fusing import text
from ranks import on_ranks, world
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from trl_runs import enabled, model_of, ops_that_run

pytest.importorskip("trl")


class Distilling(torch.nn.Module):
    """Reads both heads' weights without calling them, as the trainer does."""

    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher.requires_grad_(False)

    def forward(self, input_ids, labels):
        from trl.trainer import distillation_trainer

        models = self.student, self.teacher
        hidden = [model.model(input_ids).last_hidden_state for model in models]
        weights = [model.lm_head.weight for model in models]
        return distillation_trainer._chunked_divergence_loss(*hidden, *weights, labels != -100, 0.5)[0]


def model_and_loss(head, tied):
    from trl.trainer.utils import add_fused_lm_head

    model = model_of(0, tie_word_embeddings=tied)
    if head == "divergence":
        return Distilling(model, model_of(1, hidden_size=24)), lambda wrapped, batch: wrapped(**batch)
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "mean_logits"))

    def loss_of(wrapped, batch):
        outputs = wrapped(**batch, fused_lm_head=True)
        return (outputs.log_probs.exp() + outputs.entropy).mean()

    return model, loss_of


def assert_same_losses(wrap, rank):
    """Each step's loss shows the earlier updates. `wrap` returns the wrapped model and what makes an update."""

    def losses(context, *choice):
        model, loss_of = model_and_loss(*choice)
        wrapped, update = wrap(model)
        torch.manual_seed(rank)
        found, batch = [], text()
        with context, ops_that_run() as ops:
            for _ in range(3):
                found.append(loss_of(wrapped, batch))
                update(found[-1])
        return torch.stack(found).detach(), ops

    for choice in [(head, tied) for head in ("log-probs", "divergence") for tied in (False, True)]:
        (theirs, _), (ours, ops) = losses(nullcontext(), *choice), losses(enabled(), *choice)
        assert ops and theirs.diff().abs().min() > 1e-3
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0, msg=lambda text, c=choice: f"{c}: {text}")


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.3)


@on_ranks(2)
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP", "FSDP with a sharded head"])
def test_pytorchs_wrappers(group, wrapper):
    def wrap(model):
        if wrapper == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        else:
            # A head that is a unit of its own is never called, so its weight stays a DTensor.
            heads = [each for name, each in model.named_modules() if name.endswith("lm_head")]
            is_tied = getattr(model, "student", model).config.tie_word_embeddings
            for module in [*(heads if wrapper != "FSDP" and not is_tied else []), model]:
                fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
        optimizer = sgd(model)
        return model, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())

    assert_same_losses(wrap, group.rank())


def under_zero3(rank, store):
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    # Weights as small as these would otherwise never be taken away.
    stage = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": stage | {"reduce_bucket_size": 10_000},
    }

    def wrap(model):
        engine = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)[0]
        return engine, lambda loss: (engine.backward(loss), engine.step())

    deepspeed.ops.__compatible_ops__ = {}  # or it compiles collectives of its own
    with world("gloo", dist.FileStore(store, 2), rank, 2):
        _announced = HfDeepSpeedConfig(config)  # TRL gathers the heads while this lives
        assert_same_losses(wrap, rank)


def test_zero3(tmp_path, monkeypatch):
    """DeepSpeed takes the whole world for its group and patches PyTorch, so it runs in processes of its own."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    pytest.importorskip("deepspeed")
    torch.multiprocessing.spawn(under_zero3, (str(tmp_path / "store"),), 2)
