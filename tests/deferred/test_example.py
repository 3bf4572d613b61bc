"""`examples.fine_tune` on a tiny model that needs no download."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fusing import findings, llama
from offline import in_this_process, save_tokenizer

STEPS = 8


def test_fine_tune_prints_two_curves_that_agree_and_fall(tmp_path, monkeypatch, capsys, request):
    pytest.importorskip("accelerate")
    logging = pytest.importorskip("transformers").logging
    from examples import fine_tune

    request.addfinalizer(partial(logging.set_verbosity, logging.get_verbosity()))
    llama().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    options = f"--steps {STEPS} --batch 16 --length 32 --learning-rate 0.03".split()
    monkeypatch.setattr("sys.argv", ["fine_tune", "--model", str(tmp_path), *options])
    monkeypatch.setattr(fine_tune, "multiprocessing", SimpleNamespace(get_context=in_this_process))
    with findings() as found:
        fine_tune.main()

    header, *rows, _, _ = (line.split() for line in capsys.readouterr().out.splitlines()[-STEPS - 3 :])
    steps, unfused, fused = ([float(each) for each in column] for column in zip(*rows, strict=True))
    assert header == ["step", "unfused", "fused"] and steps == [*range(1, STEPS + 1)]
    assert fused == pytest.approx(unfused, abs=3e-4)
    assert fused[-1] < fused[0] - 0.5  # far more than one batch differs from another
    # A GPU leaves a head this small unfused.
    assert found == [None if torch.cuda.is_available() else "linear_cross_entropy"] * STEPS
