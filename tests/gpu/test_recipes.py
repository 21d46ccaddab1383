"""PyTorch's recipes. Adasum's is left out, as it needs MPI, and so are those with an extra."""

import pytest

from tests.gpu.one_card import hvdbook, train

CLASSIFIERS = ["amp", "ddp_mnist", "elastic", "fast_mnist", "preemption", "prepare_once", "uneven"]
CLASSIFIERS += ["contrastive", "process_sets", "sharded_optimizer"]


@pytest.mark.parametrize("name", [*CLASSIFIERS, "lightning_mnist"])
def test_it_learns(name, tmp_path):
    if name == "lightning_mnist":
        pytest.importorskip("lightning")
    assert train(f"pytorch_{name}", tmp_path).ok().metrics[-1]["val_accuracy"] > 0.8


def test_the_minimal_script_and_the_gan_run(tmp_path):
    assert hvdbook("run", "pytorch_minimal", "--epochs", 1).ok().lines(0)
    assert len(train("pytorch_gan", tmp_path, "--epochs", 1).ok().metrics) == 1


def test_the_sharded_embedding_learns(tmp_path):
    assert train("pytorch_sharded_embedding", tmp_path).ok().metrics[-1]["val_accuracy"] > 0.7


def test_the_transformer_learns_in_bfloat16(tmp_path):
    pytest.importorskip("tensorboard")
    assert train("pytorch_transformer", tmp_path, "--bfloat16").ok().metrics[-1]["val_loss"] < 2


def test_a_recipe_refuses_a_shared_card(tmp_path):
    train("pytorch_amp", tmp_path, ranks=2).fails_with("more ranks than GPUs")


def test_an_elastic_worker_leaves_a_shared_card_to_the_other(tmp_path):
    run = train("pytorch_elastic", tmp_path, "--min-np", 1, ranks=2).ok()
    assert "Another worker has this GPU" in run.output
    assert run.metrics[-1]["world_size"] == 1
