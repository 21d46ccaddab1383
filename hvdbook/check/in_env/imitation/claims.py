"""Tells the script that it has GPUs, while the libraries that it calls still see none."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from hvdbook.check.in_env.imitation.hosts import neighbours
from hvdbook.check.in_env.observer.recorder import Recorder
from hvdbook.check.places import is_the_users


class Claims:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.gpus = len(neighbours(recorder))

    def note(self) -> None:
        self.recorder.emit_once("imitated-gpu")

    def answer(self, owner: Any, name: str, answer: Callable[..., Any]) -> None:
        """Replaces a function for the script's own calls."""
        original = getattr(owner, name, None)
        if original is None:  # in this release of the framework
            return

        def answering(*args: Any, **kwargs: Any) -> Any:
            if not is_the_users((sys._getframe(1).f_code.co_filename, 0, "")):
                return original(*args, **kwargs)
            self.note()
            return answer(*args, **kwargs)

        vars(answering).update(getattr(original, "__dict__", {}))
        setattr(owner, name, answering)

    def say(self, owner: Any, **values: Any) -> None:
        for name, value in values.items():
            self.answer(owner, name, lambda *_, constant=value, **__: constant)
