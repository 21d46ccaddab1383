"""Suggests running under Keras 2 when a script fails on a Keras 2 idiom."""

from __future__ import annotations

import re
from collections.abc import Mapping

SWITCH = "TF_USE_LEGACY_KERAS"
ADVICE = f"To run it under Keras 2, put {SWITCH}=1 before the command."
HINT = f"hvdbook: this looks like a script for Keras 2, but it ran under Keras 3. {ADVICE}"
# The messages of the errors that such scripts end with.
IDIOMS = [
    r"Keras 3",
    r"(No module named|module|cannot import name .* from) '(tensorflow\.)?keras\b",
    r"Argument\(s\) not recognized|Unrecognized keyword arguments",
    r"unexpected keyword argument '(experimental_\w+|sample_weight_mode|workers|period)'",
    r"unexpected keyword argument '(use_multiprocessing|max_queue_size|save_format|options)'",
    r"object has no attribute '(lr|minimize|get_slot|_?compute_gradients|get_updates|ref)'",
    r"object has no attribute '(\w+_generator|reset_states|get_scaled_loss|(in|out)put_shape)'",
    r"must end in `\.(keras|weights\.h5)`|Invalid filepath extension",
    r"A KerasTensor (cannot be used|is symbolic)",
]
SIGNS = re.compile(
    rf"Error: .*({'|'.join(IDIOMS)})"
    r"|\.variables\(\).*\n(.*\n){0,2}.*'list' object is not callable"
)


def may_apply(framework: str, variables: Mapping[str, str]) -> bool:
    return framework == "tensorflow" and variables.get(SWITCH) not in ("1", "true", "True")
