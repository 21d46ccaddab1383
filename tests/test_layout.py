"""What import-linter cannot say of the package's layout."""

import ast
import sys

from hvdbook.content.source import Source
from hvdbook.files import IN_ENV, PACKAGE
from tests.support.jobs import ROOT

ELSEWHERE = {IN_ENV, PACKAGE / "engine"}  # their code runs in a framework's environment
OF_THE_COMMAND = [path for path in PACKAGE.rglob("*.py") if not ELSEWHERE & set(path.parents)]


def test_few_modules_are_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_each_part_has_a_folder_of_tests():
    parts = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert "cli" in parts
    assert [part for part in parts if not any(ROOT.glob(f"tests/{part}/test_*.py"))] == []


def test_the_command_is_python_3_9_and_imports_only_the_standard_library():
    assert len(OF_THE_COMMAND) > 40
    for path in OF_THE_COMMAND:
        ast.parse(path.read_text(), feature_version=(3, 9))
        assert Source(path.read_text()).packages <= {"hvdbook", *sys.stdlib_module_names}, path
