"""The recipe on a tiny model that only rank 0 can find, and then its steps in plain PyTorch."""

import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.examples.recipes.ranks.common import FOLDER, after, arrays, hvd, load, main, note, script
from tests.support.mlp import distance

Model = transformers.AutoModelForSequenceClassification
PLAIN_BODY = "body_optimizer = AdamW(body.values(), args.lr)"
EDITS = {
    "right": None,
    "no-broadcast": lambda copy: copy.remove("hvd.broadcast_parameters"),
    "plain-body": lambda copy: copy.replace("distribute(body", PLAIN_BODY),
}
TABLE = FOLDER / "table.csv"
TEXTS, LABELS = script.read_table(TABLE)


def save_a_pretrained_model(folder):
    words = sorted({word for text in TEXTS for word in text.lower().split()})
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.3,
    )
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def loss_on(model, tokenizer, rows):
    """Each text by itself, so with no padding."""
    logits = [model(**tokenizer(TEXTS[row], return_tensors="pt")).logits for row in rows]
    targets = [sorted(set(LABELS)).index(LABELS[row]) for row in rows]
    return cross_entropy(torch.cat(logits), torch.tensor(targets))


def compared(model):
    """A key's bias changes no attention. So its gradient is rounding, which Adam makes steps of."""
    return arrays(each for name, each in model.named_parameters() if "key.bias" not in name)


def one_process(head):
    model = Model.from_pretrained(FOLDER / "pretrained-0", num_labels=3)
    model.classifier.load_state_dict(head)
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / "pretrained-0")
    start = compared(model)
    training, validation = script.hold_out(len(TEXTS))
    groups = [
        {"params": model.bert.parameters()},
        {"params": model.classifier.parameters(), "lr": 0.01},
    ]
    optimizer = torch.optim.AdamW(groups, 0.003)
    for epoch in range(2):
        model.bert.requires_grad_(epoch > 0)
        order = training[script.np.random.default_rng(epoch).permutation(len(training))]
        for first in range(0, len(order) - 7, 8):
            optimizer.zero_grad()
            loss_on(model, tokenizer, order[first : first + 8]).backward()
            optimizer.step()
    return start, compared(model), loss_on(model, tokenizer, validation).item()


def run(name, edit):
    load(edit)
    heads = []
    after("load_classifier", lambda loaded, *_: heads.append(copy_of(loaded[0].classifier)))
    flags = "--data", TABLE, "--model", FOLDER / f"pretrained-{hvd.rank()}"
    main(name, *flags, "--batch-size", 4, "--lr", 0.003)

    start, plain, val_loss = one_process(hvd.broadcast_object(heads)[0])
    saved = Model.from_pretrained(FOLDER / name / "model")
    labels = list(saved.config.id2label.values())
    note(name, distance=distance(compared(saved), plain, start), val_loss=val_loss, labels=labels)


def copy_of(layer):
    return {name: tensor.clone() for name, tensor in layer.state_dict().items()}


hvd.init()
if hvd.rank() == 0:
    save_a_pretrained_model(FOLDER / "pretrained-0")
for name, edit in EDITS.items():
    run(name, edit)
