"""Digests of the code that wholeop patches, read from the libraries' files.

Run this file to accept the installed releases, after reading the patches that the test names.
"""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import platform
import re
from pathlib import Path

from wholeop import _patches, _versions

ACCEPTED = Path(__file__).with_suffix(".json")
# The others only pass their arguments on, whatever the code behind them.
PATCHES = [patch for patch in _patches.TABLE if "eager run" not in patch.when]
TARGETS = sorted({target for patch in PATCHES for target in patch.targets})
DISTRIBUTIONS = dict.fromkeys(["lightning_fabric", "pytorch_lightning"], "pytorch-lightning")
DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


@functools.cache
def release_of(target):
    """As a line of requirements.txt."""
    package = re.match(r"\w+", target)[0]
    if package == "threading":
        return f"python=={platform.python_version()}"
    name = DISTRIBUTIONS.get(package, package)
    return f"{name}=={_versions.public(importlib.metadata.version(name))}"


def file_of(module):
    """Without importing it. Compiled code has at most a stub."""
    package, *rest = module.split(".")
    origin = Path(importlib.util.find_spec(package).origin)
    path = origin.parent.joinpath(*rest)
    files = [path.with_suffix(".py"), path / "__init__.py", path / "__init__.pyi"]
    return next(filter(Path.is_file, files), None) if rest else origin


@functools.cache
def parsed(file):
    """The tree, and the lines with docstrings and comment lines blanked."""
    text = file.read_text()
    tree, lines = ast.parse(text), [line.strip() for line in text.split("\n")]
    for node in statements(tree, into_definitions=True):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            for index in range(node.lineno - 1, node.end_lineno):
                lines[index] = ""
    return tree, ["" if line.startswith("#") else line for line in lines]


def statements(scope, into_definitions=False):
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.stmt | ast.ExceptHandler):
            yield node
            if into_definitions or not isinstance(node, DEFINITIONS):
                yield from statements(node, into_definitions)


def defining(name, nodes):
    def names(node):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            return map(ast.unparse, getattr(node, "targets", None) or [node.target])
        return [node.name] if isinstance(node, DEFINITIONS) else []

    return [node for node in nodes if name in names(node)]


def code_of(module, name, *members):
    """Its definition. For a name that the module imports, also the lines that use it."""
    if (file := file_of(module)) is None:
        return []
    tree, lines = parsed(file)
    found = defining(name, statements(tree))
    if found and members:
        # An inherited method is elsewhere in the file, or else the whole class stands for it.
        own = defining(members[0], statements(found[-1]))
        found = own or defining(members[0], statements(tree, into_definitions=True)) or found
    code = [line for node in found for line in lines[node.lineno - 1 : node.end_lineno] if line]
    is_package = file.stem == "__init__"
    for node in () if found else statements(tree):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) in (name, "*"):
                relative = "." * node.level + (node.module or "")
                package = module if is_package else module.rpartition(".")[0]
                source = importlib.util.resolve_name(relative, package)
                code += code_of(source, alias.name.replace("*", name), *members)
    if not found and not members and not (is_package and code):
        code += [line for line in lines if re.search(rf"\b{name}\b", line)]
    return code


def code_of_target(target):
    module, _, path = target.partition(":")
    if "*" not in module:
        return code_of(module, *path.replace("*", "").split("."))
    # Each distinct definition among the modules.
    package, *rest = module.split(".")
    root = file_of(package).parent
    files = (
        file for file in root.glob("/".join(rest) + ".py") if f"def {path}(" in file.read_text()
    )
    names = (".".join((package, *file.relative_to(root).with_suffix("").parts)) for file in files)
    return sorted({"\n".join(code_of(name, path)) for name in names})


def digest(code):
    return hashlib.sha256("\n".join(code).encode()).hexdigest()[:12]


def accept():
    old = json.loads(ACCEPTED.read_text())
    new = {"releases": sorted({*old["releases"], *map(release_of, TARGETS)})}
    for target in TARGETS:
        new[target] = sorted({*old.get(target, ()), digest(code_of_target(target))})
    rows = (f"  {json.dumps(key)}: {json.dumps(values)}" for key, values in new.items())
    ACCEPTED.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    accept()
