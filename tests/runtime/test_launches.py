"""A replay passes Triton's launcher what Triton's own launch does. `launches.py` makes the comparisons."""

import json

from absent_gpu import run_script


def test_a_replay_passes_what_a_launch_does():
    """One test, since each worker would run the script again for its share of several."""
    found = json.loads(run_script("launches.py"))
    assert found["differences"] == {name: [] for name in found["differences"]}
    launches = found["launches"]
    # The comparison has seen each kind of argument, and headers that differ from launch to launch.
    values = [value for launch in launches for value in launch.values()]
    assert any(isinstance(value, dict) and value["base"].startswith("tensor") for value in values)
    assert any(isinstance(value, list) and value[0].startswith("tensor") for value in values)
    assert any(isinstance(value, str) and value.startswith("tensor") and value[-2:] != " 0" for value in values)
    for name in ("x", "y", "stream", "function", "packed metadata"):
        assert len({launch[name] for launch in launches}) > 1, name

    assert found["scrambled"] == {
        "grid": ["y"],
        "stream": ["stream"],
        "function": ["function"],
        "packed metadata": ["packed metadata"],
        # `hidden` is a descriptor here, and `linear_weight` a tuple.
        "first argument": ["block_sums", "hidden", "ids", "partials", "source"],
        "second argument": ["linear_weight", "order", "target_logits", "value"],
    }

    call = ["softmax_rows"] * 2
    assert found["hooks"] == {
        "launch_enter_hook": call,
        "launch_exit_hook": call,
        "assigned": call,
        "from the first call": call * 5,
        "recorded meanwhile": False,
    }
    assert found["unloaded"] == [], "a replay holds its kernels"
