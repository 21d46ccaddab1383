"""What import-linter cannot say of the package's layout."""

import ast
import sys

from hvdbook.content.source import Source
from hvdbook.files import PACKAGE

ELSEWHERE = {*PACKAGE.glob("*/in_env"), PACKAGE / "engine"}  # these run in an environment
OF_THE_COMMAND = [path for path in PACKAGE.rglob("*.py") if not ELSEWHERE & set(path.parents)]


def test_the_command_is_python_3_9_and_imports_only_the_standard_library():
    assert len(OF_THE_COMMAND) > 40
    for path in OF_THE_COMMAND:
        ast.parse(path.read_text(), feature_version=(3, 9))
        assert Source(path.read_text()).packages <= {"hvdbook", *sys.stdlib_module_names}, path
