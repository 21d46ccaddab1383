"""Classifies one image with a checkpoint of pytorch_mnist or pytorch_imagenet.

    python pytorch_predict.py runs/resnet50/checkpoint-best.pt cat.jpg

It needs no Horovod. The checkpoint names its model, and says how to prepare the image.
"""

from __future__ import annotations

import sys

import torch
import torchvision
from torch import nn

from hvd_utils.files import using
from hvd_utils.images import prediction
from hvd_utils.pytorch.files import kinds_of_layers, read_torch
from hvd_utils.pytorch.transforms import centre_crop

ADVICE = "If you have changed the model, paste yours into build_model in this script."


def main() -> None:
    args = prediction.parse_args("Classify one image with a checkpoint.")
    with using(args.checkpoint):
        saved = read_torch(args.checkpoint)  # runs no code from the file
        about = prediction.read_about(saved)

    model = build_model(about)
    with using(args.checkpoint, ADVICE):
        load_weights(model, saved)

    images = torch.from_numpy(prediction.prepare_image(args.image, about, centre_crop))
    images = images.permute(0, 3, 1, 2).contiguous()
    if about["model"] == "mnist_cnn":
        images = images.squeeze(1)  # that model adds the channel itself
    with torch.no_grad():
        (logits,) = model.eval()(images)
    prediction.print_top_classes(logits.numpy(), about)


def build_model(about: dict) -> nn.Module:
    """The same layers as the training script builds. Their weights come from the checkpoint."""
    name = about["model"]
    if name == "mnist_cnn":
        return build_mnist_cnn()
    if name not in torchvision.models.list_models(torchvision.models):
        sys.exit(f"torchvision has no model {name}. {ADVICE}")
    options = {}
    if name in ("googlenet", "inception_v3"):
        scaling = about["transform_input"]
        options = {"aux_logits": False, "init_weights": False, "transform_input": scaling}
    return torchvision.models.get_model(name, num_classes=len(about["classes"]), **options)


def build_mnist_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 28)),  # one channel
        nn.Conv2d(1, 16, kernel_size=5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, kernel_size=5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(512, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def load_weights(model: nn.Module, saved: dict) -> None:
    weights = saved["model"]
    ours = {name: tensor.shape for name, tensor in model.state_dict().items()}
    theirs = {name: tensor.shape for name, tensor in weights.items()}
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if differing:
        raise ValueError(f"it is for another model, as {differing[0]} does not fit")
    if saved["layers"] != kinds_of_layers(model):
        raise ValueError(f"it is for another model, made of {', '.join(saved['layers'])}")
    model.load_state_dict(weights)


if __name__ == "__main__":
    main()
