"""Tags the tokens of padded texts, with dropout. Its loss is weighted by all ranks' tokens."""

import horovod.torch as hvd
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def pad(texts):
    return nn.utils.rnn.pad_sequence(texts, batch_first=True)


def loss_of(ids):
    tags = ids % 7
    total = nn.functional.cross_entropy(model(ids), tags, ignore_index=0, reduction="sum")
    tokens = (tags > 0).sum().float()
    return total / hvd.allreduce(tokens, name="tokens")


class Tagger(nn.Sequential):
    def forward(self, ids):
        embedding, *layers = self
        return nn.Sequential(*layers)(embedding(ids).transpose(1, 2))


hvd.init()
torch.manual_seed(0)
texts = [torch.randint(1, 50, (3 + number % 29,)) for number in range(192)]
sampler = DistributedSampler(texts, hvd.size(), hvd.rank())
loader = DataLoader(texts, 8, sampler=sampler, collate_fn=pad)

torch.manual_seed(hvd.rank())
model = Tagger(nn.Embedding(50, 16), nn.Identity(), nn.Dropout(0.3), nn.Conv1d(16, 7, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * hvd.size())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for ids in loader:
        loss_of(ids).backward()
        optimizer.step()
        optimizer.zero_grad()
