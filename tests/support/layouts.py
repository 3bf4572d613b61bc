"""A tensor's values in other memory layouts. What lies between them would ruin a result that read it."""

import torch

_DENSE_VIEWS = {
    "transposed": lambda new, shape: new(*shape[::-1]).permute(*range(len(shape))[::-1]),
    "every other row": lambda new, shape: new(2 * shape[0], *shape[1:])[::2],
    "a column short": lambda new, shape: new(*shape[:-1], shape[-1] + 1)[..., :-1],
    "offset": lambda new, shape: new(shape.numel() + 1)[1:].view(shape),
}
SAME_VALUES = list(_DENSE_VIEWS)
LAYOUTS = [*SAME_VALUES, "expanded rows", "expanded columns"]


def laid_out(tensor, layout):
    values = tensor.detach()
    if layout in SAME_VALUES:
        poison = torch.nan if values.is_floating_point() else 1 if values.itemsize == 1 else 10**6
        values = _DENSE_VIEWS[layout](lambda *shape: values.new_full(shape, poison), values.shape).copy_(values)
    else:
        values = values.narrow(0 if layout == "expanded rows" else -1, 0, 1).expand(values.shape)
    return values.requires_grad_(tensor.requires_grad)
