"""Small tensors that stay on a device."""

import pytest
import torch

from torch_fused_losses._ops.common.jagged import constants


@torch.library.custom_op("fused_losses_tests::add_constants", mutates_args=())
def add_constants(vector: torch.Tensor) -> torch.Tensor:
    return vector + constants((701, 702, 703), vector)


add_constants.register_fake(torch.empty_like)


def test_one_copy_serves_inference_and_then_training(where):
    vector = torch.ones(2, device=where, requires_grad=True)
    with torch.inference_mode():
        first = constants((704, 705), vector)
    assert constants((704, 705), vector) is first
    (vector * first).sum().backward()
    assert vector.grad.tolist() == [704, 705]


@pytest.mark.gpu
def test_a_copy_that_is_made_while_a_graph_warms_up_lies_outside_its_pool():
    compiled = torch.compile(lambda vector: add_constants(vector + 1) * 2, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert compiled(torch.full((3,), step, device="cuda")).tolist() == [2 * (n + step) for n in (702, 703, 704)]


@pytest.mark.gpu
def test_a_capture_cannot_make_the_first_copy():
    vector = torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        vector += 1
        with pytest.raises(RuntimeError, match="before capturing"):
            constants((706,), vector)
