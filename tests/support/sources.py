"""Takes the examples' source apart."""

import ast


def definitions(source):
    """The text of each function and class, by name."""
    nodes = [n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    return {node.name: ast.get_source_segment(source, node) for node in nodes}


def with_functions(source, code):
    """The source, with each function of the code in the place of the one of its name."""
    old = definitions(source)
    for name, text in definitions(code).items():
        source = source.replace(old[name], text)
    return source
