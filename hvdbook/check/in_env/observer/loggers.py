"""Keeps the common experiment loggers off the network, so a check adds no run to a project."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hvdbook.check.in_env.observer.hooks import after_import
from hvdbook.wrapping import around

VARIABLES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_AUTO_LOG_DISABLE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def disable_wandb(wandb: Any) -> None:
    """An argument would overrule the variable."""
    around(
        wandb, "init", lambda init, *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"})
    )
    around(wandb, "login", lambda *_, **__: True)


def disable_comet(comet: Any) -> None:
    def disabled(init: Callable, *args: Any, **kwargs: Any) -> None:
        init(*args, **kwargs | {"disabled": True})

    for name in ("Experiment", "ExistingExperiment"):
        around(getattr(comet, name), "__init__", disabled)


def redirect_mlflow(store: str, client: Any) -> None:
    """MLflow cannot be turned off, so it gets a store in the scratch folder."""
    around(client.TrackingServiceClient, "__init__", lambda init, self, *_, **__: init(self, store))


def turn_off(folder: Path) -> None:
    store = folder.as_uri()
    os.environ.update(VARIABLES, MLFLOW_TRACKING_URI=store, MLFLOW_ALLOW_FILE_STORE="true")
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # the new store does not know them
        os.environ.pop(name, None)
    after_import("wandb", disable_wandb)
    after_import("comet_ml", disable_comet)
    after_import("mlflow.tracking._tracking_service.client", partial(redirect_mlflow, store))
