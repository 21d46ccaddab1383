import pytest

from hvdbook.envs.cores import usable_cores


def test_the_defaults_are_the_papers_recipe(example, call):
    args = vars(call(example.parse_args, "--synthetic"))
    assert args.pop("output_dir").match(f"runs/{example.__name__}-*")
    assert {name: value for name, value in args.items() if value} == {
        "synthetic": True,
        "model": "resnet50",
        "image_size": 224,
        "epochs": 90,
        "batch_size": 32,
        "val_batch_size": 32,
        "batches_per_allreduce": 1,
        "lr": 0.0125,
        "warmup_epochs": 5,
        "lr_mode": "step",
        "momentum": 0.9,
        "wd": 1e-4,
        "seed": 42,
        "workers": min(usable_cores(), 32),
        "log_interval": 20,
    }


@pytest.mark.parametrize(
    "word",
    [
        *("--epochs=0", "--batch-size=0", "--val-batch-size=-1", "--batches-per-allreduce=0"),
        *("--steps-per-epoch=0", "--image-size=0", "--workers=-1", "--wd=-1", "--wd=nan"),
        *("--lr=nan", "--lr-mode=linear", "--momentum=1", "--seed=4294967296"),
        *("--synthetic", "--evaluate"),
    ],
)
def test_a_bad_flag_is_named(flags, capsys, word):
    with pytest.raises(SystemExit, match="2"):
        flags(word)
    assert word.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("words", [[], ["--train-dir=a"], ["--val-dir=b"]])
def test_training_needs_both_folders(example, call, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        call(example.parse_args, *words)
    assert "either --train-dir and --val-dir, or --synthetic" in capsys.readouterr().err


def test_zero_is_allowed_where_it_means_none(flags):
    args = flags("--wd=0", "--momentum=0", "--workers=0", "--warmup-epochs=0", "--seed=0")
    assert args.wd == args.momentum == args.workers == args.warmup_epochs == args.seed == 0
