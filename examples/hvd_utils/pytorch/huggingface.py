"""Loads and saves Hugging Face's models and tokenizers, with checks that transformers lacks."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from hvd_utils import ranks
from hvd_utils.files import using

ADVICE = "--model takes the name of a model on the Hugging Face Hub, or its folder."


def load_classifier(name: str, classes: list[str]) -> tuple[nn.Module, Any]:
    """A pretrained model with a head for these classes, and its tokenizer."""
    disable_progress_bar()
    with using(Path(name), ADVICE):
        tokenizer = load_tokenizer(name)
        model = AutoModelForSequenceClassification.from_pretrained(
            name,
            num_labels=len(classes),
            id2label=dict(enumerate(classes)),
            label2id={label: number for number, label in enumerate(classes)},
            pad_token_id=tokenizer.pad_token_id,
            ignore_mismatched_sizes=True,  # replace a head that was trained for other classes
            dtype=torch.float32,
            trust_remote_code=False,
        )
    return model, tokenizer


def load_tokenizer(name: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, a tokenizer still loads, and turns every word into the unknown token.
    if len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) <= 1:
        raise ValueError("its tokenizer's files are missing. Add them with save_pretrained")
    if tokenizer.pad_token is None:  # as in GPT-2
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def save_pretrained(model: nn.Module, tokenizer: Any, folder: Path) -> None:
    """Write a temporary folder, then rename it, so that the saved model is always complete."""
    draft = folder.with_name(f"partial-{folder.name}")
    try:
        with using(folder.parent):
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    ranks.log(f"The model and its tokenizer are in {folder}.")
