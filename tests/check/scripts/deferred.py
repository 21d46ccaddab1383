"""Hybridized Gluon whose weights wait for the first batch. It has dropout, BatchNorm, a plain
Trainer with averaging by hand, and batches that are drawn with replacement."""

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet.gluon import nn

hvd.init()
mx.random.seed(hvd.rank())
points = np.random.default_rng(0).normal(size=(500, 6)).astype("float32")
draws = np.random.default_rng(hvd.rank())

net = nn.HybridSequential()
net.add(nn.Dense(16), nn.BatchNorm(), nn.Activation("relu"), nn.Dropout(0.2), nn.Dense(1))
net.initialize()
net.hybridize()
hvd.broadcast_parameters(net.collect_params(), root_rank=0)
trainer = mx.gluon.Trainer(net.collect_params(), "adam", kvstore=None)

for _ in range(100):
    batch = mx.nd.array(points[draws.integers(0, 500, 16)])
    with mx.autograd.record():
        loss = mx.gluon.loss.L2Loss()(net(batch), batch.sum(1))
    loss.backward()
    for name, weight in net.collect_params().items():
        if weight.grad_req != "null":
            hvd.allreduce_(weight.grad(), name=name)
    trainer.step(16)
