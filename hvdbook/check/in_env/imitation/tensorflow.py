"""Runs a TensorFlow script for GPUs on the CPU. TensorFlow itself ignores a missing device."""

from __future__ import annotations

from typing import Any

from hvdbook.check.in_env.imitation.claims import Claims
from hvdbook.check.in_env.observer.recorder import Recorder


def observe(tf: Any, recorder: Recorder) -> None:
    claims = Claims(recorder)
    real_devices = tf.config.list_physical_devices
    gpus = [
        tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(claims.gpus)
    ]

    def devices(device_type: str | None = None) -> list:
        return real_devices(device_type) + (gpus if device_type in (None, "GPU") else [])

    for config in (tf.config, tf.config.experimental):
        claims.answer(config, "list_physical_devices", devices)
        claims.say(config, set_visible_devices=None, set_memory_growth=None)
        claims.say(config, set_logical_device_configuration=None)
        claims.say(config, set_virtual_device_configuration=None)
    claims.say(tf.test, is_gpu_available=True)
