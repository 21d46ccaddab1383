import pytest

from hvd_utils.devices import choose_half_precision


@pytest.mark.parametrize(
    ("capability", "name"), [((7, 5), "float16"), ((8, 0), "bfloat16"), ((12, 0), "bfloat16")]
)
def test_a_gpu_gets_bfloat16_from_the_a100_on(capability, name, capsys):
    assert choose_half_precision(capability) == name
    assert capsys.readouterr().out == f"Mixed precision uses {name}.\n"
