"""The short skeletons in the frameworks' READMEs run, on two ranks, to the right numbers."""

import re

import pytest

from tests.support.jobs import hvdbook, write

# Appended to a skeleton, to show where each rank ended.
REPORT = {
    "gluon_mnist": "weights = model.weight.data().asnumpy()",
    "module_mnist": "weights = model.get_params()[0]['dense_weight'].asnumpy()",
    "pytorch_mnist": "weights = model.weight.detach().numpy()",
    "keras_mnist": "weights = model.weights[0].numpy()",
}


def test_the_skeleton_trains_equal_replicas(script, tmp_path):
    name = script.path.stem
    blocks = re.findall(r"(?s)```python\n(.*?)```", (script.path.parent / "README.md").read_text())
    (code,) = [
        block for block in blocks if block.startswith(f"# {name.replace('mnist', 'skeleton')}")
    ]
    assert re.findall(r"# Horovod (\d)/5", code) == list("12345")
    assert len(code.splitlines()) <= 60

    path = write(
        tmp_path / "skeleton.py", f"{code}\n{REPORT[name]}\nprint(*weights.ravel().tolist())"
    )
    run = hvdbook("run", path).ok()
    assert run.lines(0)[-1] == run.lines(1)[-1], "without lesson 4 or 5 the last digits differ"
    assert list(map(float, run.lines(0)[-1].split())) == pytest.approx([1, 2, 3], abs=0.05)
    assert "2 ranks" in run.lines(0)[-2]
