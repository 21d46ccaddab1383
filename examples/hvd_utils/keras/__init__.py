"""The parts that are particular to Keras 3."""

import sys

import keras

if keras.__version__.startswith("2."):
    sys.exit(
        f"This needs Keras 3, and has found Keras {keras.__version__}. "
        "If TF_USE_LEGACY_KERAS is set, unset it."
    )
