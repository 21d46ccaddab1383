"""Classifies one image with a checkpoint of the Gluon or Module scripts, for MNIST or ImageNet.

    python mxnet_predict.py runs/resnet50/checkpoint-best.params cat.jpg

It needs no Horovod. The checkpoint holds its model's graph, and says how to prepare the image.
"""

from __future__ import annotations

import json

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, SymbolBlock

from hvd_utils.files import first_cause, using
from hvd_utils.images import prediction
from hvd_utils.mxnet.files import read_checkpoint

UNSAFE_OPERATORS = ("Custom", "_Native", "_NDArray")  # these call code that is outside the graph


def main() -> None:
    args = prediction.parse_args("Classify one image with a checkpoint.")
    with using(args.checkpoint):
        saved = read_checkpoint(args.checkpoint)  # runs no code from the file
        about = prediction.read_about(saved)
        model = build_model(saved)

    images = mx.nd.array(prediction.prepare_image(args.image, about)).transpose((0, 3, 1, 2))
    if len(about["mean"]) == 1:
        images = images.squeeze(1)  # MNIST's model adds the channel itself
    with using(args.checkpoint, "If your model takes another input, change it in this script."):
        (logits,) = predict(model, images)
    prediction.print_top_classes(logits, about)


def build_model(saved: dict) -> Block:
    """The model as it was trained, even if you have changed it in the training script."""
    if not saved.get("symbol"):
        raise ValueError("it has no graph, because its model was not hybridized")
    graph = json.loads(saved["symbol"], object_hook=refuse_unsafe_operator)
    output = mx.sym.load_json(saved["symbol"])[0]
    node, *_ = graph["heads"][0]
    if graph["nodes"][node]["op"] == "SoftmaxOutput":  # Module's loss, which follows the logits
        output = output.get_children()[0]

    inputs = [name for name in output.list_inputs() if name not in saved["model"]]
    if len(inputs) != 1:
        raise ValueError(f"its model takes {' and '.join(inputs)}, and not one image")
    model = SymbolBlock(output, mx.sym.Variable(inputs[0], dtype="float32"))
    model.collect_params().load_dict(saved["model"], mx.cpu(), ignore_extra=True)
    return model


def refuse_unsafe_operator(node: dict) -> dict:
    if node.get("op") in UNSAFE_OPERATORS:
        raise ValueError(f"its graph has a {node['op']} operator, which could run code")
    return node


def predict(model: Block, images: mx.nd.NDArray) -> np.ndarray:
    try:
        return model(images).asnumpy()
    except mx.MXNetError as error:
        raise ValueError(first_cause(error)) from None


if __name__ == "__main__":
    main()
