import pytest

from tests.support.jobs import SAMPLE


def test_defaults(example, call):
    args = vars(call(example.parse_args))
    assert args.pop("output_dir").match(f"runs/{example.__name__}-*")
    assert args == {
        "data_dir": SAMPLE,
        "resume": False,
        "epochs": 6,
        "batch_size": 64,
        "val_batch_size": 256,
        "lr": 0.01,
        "warmup_epochs": 1,
        "momentum": 0.9,
        "seed": 42,
        "log_interval": 20,
        "fp16_allreduce": False,
        "no_cuda": False,
    }


def test_the_names_from_horovods_own_examples(example, call):
    args = call(example.parse_args, "--num-epochs", 3, "--test-batch-size", 7, "--base-lr", 0.5)
    assert (args.epochs, args.val_batch_size, args.lr) == (3, 7, 0.5)


@pytest.mark.parametrize(
    "word",
    [
        *("--epochs=0", "--batch-size=-1", "--val-batch-size=0", "--log-interval=0", "--lr=0"),
        *("--lr=nan", "--warmup-epochs=-1", "--warmup-epochs=nan", "--momentum=1", "--seed=-1"),
        *("--seed=4294967296", "--no-such-flag"),
    ],
)
def test_a_bad_flag_is_named(example, call, capsys, word):
    with pytest.raises(SystemExit, match="2"):
        call(example.parse_args, word)
    assert word.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
