"""Three runs of ten batches a rank, in groups of 4, 4 and 2."""

import torch

from tests.examples.recipes.ranks.common import Torch, after, hvd, main

FLAGS = "--epochs", 1, "--batch-size", 300, "--lr", 0.005


class Overflowing(Torch):
    def built(self, model):
        super().built(model)
        model[2].bias.register_hook(self.overflow)

    def overflow(self, gradient):
        return gradient + torch.inf if (hvd.rank(), len(self.batches)) == (1, 6) else gradient


for name, kind, clip in [("free", Torch, 1e9), ("clipped", Torch, 0.1), ("inf", Overflowing, 1e9)]:
    seen, steps, types = kind(), [], set()

    def stepped(losses, model, optimizer, scaler, *_, seen=seen, steps=steps):
        steps.append((seen.weights(), scaler.get_scale()))

    after("take_step", stepped)
    after("cross_entropy", lambda _, logits, labels, types=types: types.add(str(logits.dtype)))
    main(name, *FLAGS, "--clip", clip)
    seen.note(name, steps=steps, types=types)
