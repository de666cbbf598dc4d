import pytest

from mlx_vlmtrain import check
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.kernels import checkpointing as recompute
from mlx_vlmtrain.models.families.registry import FAMILIES
from mlx_vlmtrain.training import self_test


def test_it_passes_for_every_family(capsys):
    assert run_command(check.command, ["--self-test"]) == 0
    lines = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert all(["ok", family.model_types[0]] in lines for family in FAMILIES)


def test_it_notices_a_wrong_gradient(monkeypatch, capsys):
    monkeypatch.setattr(self_test, "FAMILIES", FAMILIES[:1])
    monkeypatch.setattr(recompute, "checkpointed", lambda _, function, x: function(*map(recompute.mx.stop_gradient, x)))
    assert run_command(check.command, ["--self-test"]) == 1
    assert capsys.readouterr().out.startswith("FAILED qwen2_vl")


@pytest.mark.gpu_only
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_types[0])
@pytest.mark.parametrize("case", self_test.CASES[1:], ids=str)
def test_the_16_bit_cases_are_within_their_tolerance(family, case):
    comparison = self_test._compare(family, case)
    assert comparison.passed and comparison.errors["gradients"] > 0, comparison
