"""Sorts each test into the one make target that runs it. See docs/testing.md."""

from tests.support.jobs import IMAGENET, ROOT, SCRIPTS

# A test that takes one of these, itself or through another fixture, needs a framework.
WITH_A_FRAMEWORK = {
    "framework",
    "any_framework",
    "pytorch",
    "mxnet",
    "script",
    "recipe",
    "notebook",
}
# Its own tests run inside a framework's environment.
IMPORTED = ROOT / "tests/examples/imported"
# A job leaves the cores idle while it starts and ends. These tests measure no time, so two of
# them may run at once.
IN_PARALLEL = (
    "tests/check/",
    "tests/cli/",
    "tests/docs/",
    "tests/engine/test_sha256.py",
    "tests/envs/test_proof.py",
    "tests/examples/",
    "tests/launch/test_keras_hint.py",
    "tests/launch/test_notebooks.py",
    "tests/notebooks/",
)
# Exceptions to those: they depend on when a rank does something.
ALONE = (
    "tests/check/test_endings.py",
    "tests/examples/recipes/test_elastic.py",
    "tests/examples/recipes/test_keras_elastic.py",
    "tests/examples/recipes/test_preemption.py",
    "tests/examples/recipes/test_prepare_once.py",
)


def may_run_in_parallel(item):
    path = str(item.path.relative_to(ROOT))
    return path.startswith(IN_PARALLEL) and path not in ALONE


def process_group(item):
    """Tests that share a fixture's launch must run in one of pytest's processes."""
    if "site" in item.fixturenames:
        return "site"
    if "script" in item.fixturenames and hasattr(item, "callspec"):
        return item.callspec.params.get("script", item.path.stem)
    return f"{item.path.parent.name}.{item.path.stem}"


def stand_in(name):
    """The script, or its first sibling if FRAMEWORKS leaves it out."""
    siblings = IMAGENET if name.endswith("_imagenet") else SCRIPTS
    return name if name in siblings else next(iter(siblings))


def is_left_to_another_script(item):
    chosen = item.get_closest_marker("ci_only_with")
    return chosen and item.callspec.params["script"] not in map(stand_in, chosen.args)


def tier_of(item):
    if item.get_closest_marker("full") or is_left_to_another_script(item):
        return "full"
    for tier in ("cluster", "core", "more"):
        if item.get_closest_marker(tier):
            return tier
    if IMPORTED in item.path.parents:
        return "core"
    return "more" if WITH_A_FRAMEWORK & set(item.fixturenames) else "quick"
