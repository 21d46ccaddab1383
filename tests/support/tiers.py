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
