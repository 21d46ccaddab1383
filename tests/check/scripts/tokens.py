"""Token ids in dictionaries, keyword inputs, dropout, a frozen layer, two optimizers, accumulation,
and averaging by hand. It validates without no_grad, on the same samples on all ranks."""

import horovod.torch as hvd
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 16, padding_idx=0)
        self.mixer = nn.Linear(16, 16).requires_grad_(False)
        self.norm = nn.BatchNorm1d(16)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(16, 2))

    def forward(self, *, mask, ids):
        mean = (self.words(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return {"logits": self.head(self.norm(self.mixer(mean)))}


def collate(texts):
    ids = nn.utils.rnn.pad_sequence(texts, batch_first=True)
    return {"ids": ids, "mask": ids != 0}


def loss_of(batch):
    return nn.functional.cross_entropy(model(**batch)["logits"], batch["ids"][:, 0] % 2)


hvd.init()
torch.manual_seed(0)
texts = [torch.randint(1, 50, (5 + number % 9,)) for number in range(481)]
torch.manual_seed(hvd.rank())
sampler = DistributedSampler(texts, hvd.size(), hvd.rank(), drop_last=True)
loader = DataLoader(texts, 20, sampler=sampler, collate_fn=collate, num_workers=1)

model = Tagger()
others = [*model.norm.parameters(), *model.head.parameters()]
optimizers = [torch.optim.AdamW(model.words.parameters()), torch.optim.SGD(others, 0.1, 0.9)]
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[1], patience=0, threshold=0)
hvd.broadcast_parameters(model.state_dict(), 0)

for epoch in range(12):
    sampler.set_epoch(epoch)
    for number, batch in enumerate(loader, 1):
        loss = loss_of(batch)
        loss.backward()
        if number % 2:
            continue
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                weight.grad = hvd.allreduce(weight.grad, name=name)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    loss_of(collate(texts[:100]))
    scheduler.step(hvd.allreduce(loss.detach(), name="loss"))
    torch.save(model.state_dict(), f"model-{hvd.rank()}.pt")
