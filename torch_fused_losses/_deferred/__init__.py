"""Deferred logits: what `fuse` makes an output layer return.

matmul.py      the output layer's `F.linear` waits as a `Matmul`, in a tensor without values (tensor.py)
steps.py       casts, views, scales and caps are noted in that tensor's `Chain` (chain.py)
uses.py        a loss or a statistic turns the chain into one of our ops, whose pass later uses share (sharing.py)
divergence.py  steps and uses that take a teacher's chain beside the student's
rules.py       picks one of those for a call, if that is safe
history.py     anything else computes the real logits, once, by replaying what was noted
"""
