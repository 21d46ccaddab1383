"""Joins the probe's modules into one readable file, which needs nothing from this project.

These modules end up in one namespace, so they must import each other only as
`from hvdbook.MODULE import NAME`.
"""

from __future__ import annotations

import ast

from hvdbook.files import PACKAGE

MAIN = "hvdbook.doctor.in_env.main"


def source_of(module: str) -> str:
    return PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py").read_text("utf-8")


def imports_of(module: str) -> list[ast.Import | ast.ImportFrom]:
    statements = ast.parse(source_of(module)).body
    return [node for node in statements if isinstance(node, (ast.Import, ast.ImportFrom))]


def is_ours(node: ast.Import | ast.ImportFrom) -> bool:
    return isinstance(node, ast.ImportFrom) and str(node.module).startswith("hvdbook.")


def with_dependencies(module: str) -> list[str]:
    """Lists the module and its dependencies, each after the modules that it imports."""
    modules = []
    for node in imports_of(module):
        if isinstance(node, ast.ImportFrom) and is_ours(node):
            modules += with_dependencies(str(node.module))
    return list(dict.fromkeys([*modules, module]))


def library_imports(modules: list[str]) -> list[str]:
    plain: set[str] = set()
    names_from: dict[str, set[str]] = {}
    for node in (node for module in modules for node in imports_of(module)):
        if isinstance(node, ast.Import):
            plain.add(ast.unparse(node))
        elif not is_ours(node):
            names_from.setdefault(str(node.module), set()).update(map(ast.unparse, node.names))
    future, *others = (
        f"from {module} import {', '.join(sorted(names))}"
        for module, names in sorted(names_from.items())
    )
    return [future, "", *sorted(plain), *others]


def section(module: str) -> str:
    """The code after the module's imports, headed by the first line of its docstring."""
    source = source_of(module)
    title = str(ast.get_docstring(ast.parse(source))).partition("\n")[0]
    code = source.splitlines()[imports_of(module)[-1].end_lineno :]
    return f"# ---- {title} ----\n" + "\n".join(code).strip()


def probe_source() -> str:
    modules = with_dependencies(MAIN)
    docstring = ast.get_docstring(ast.parse(source_of(MAIN)))
    head = f'"""{docstring}\n"""\n\n' + "\n".join(library_imports(modules))
    return "\n\n\n".join([head, *map(section, modules)]) + "\n"
