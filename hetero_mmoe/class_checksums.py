"""A checksum of a user's class, which tells whether a run was trained with the same code.

It covers the class and all that it uses from the user's own files, directly or not: functions, constants and base
classes. It leaves out comments, docstrings, layout and everything else in those files. The files are parsed, not run.
A class from a notebook has no file, so there the live objects are followed.
"""

import ast
import contextlib
import functools
import inspect
import symtable
import sysconfig
import textwrap
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

SCRIPTS = ("__main__", "__mp_main__", "<run_path>")  # the module names of a script and of a config file
_UNKNOWN = "unknown"
_CONSTANTS = (int, float, str)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_LOOKS_UP_NAMES = {"globals", "eval", "exec"}

Reference = tuple[str, ...]
"""A name with the attributes that follow it: `sizes.UNITS` is ("sizes", "UNITS")."""


def find_file(cls: type) -> Path | None:
    """Returns the user's file that defines a class. There is none at a prompt, or for a class of this package."""
    try:
        file = Path(inspect.getfile(cls))
    except (OSError, TypeError):
        return None
    is_source = file.suffix in (".py", "") and file.is_file()
    return file if is_source and not file.is_relative_to(Path(__file__).parent) else None


def is_users_file(file: Path, folder: Path, module: str) -> bool:
    """Returns whether a file is part of the program `module` in `folder`. A library is only if it holds that."""
    if file.suffix != ".py" or not file.is_relative_to(folder):
        return False
    is_installed = "site-packages" in file.parts or "dist-packages" in file.parts
    is_ours = file.is_relative_to(Path(__file__).parent)
    is_pythons = file.is_relative_to(sysconfig.get_path("stdlib"))
    top_package = file.relative_to(folder).parts[0].removesuffix(".py")
    return not (is_installed or is_ours or is_pythons) or top_package == module.partition(".")[0]


def checksum(cls: type) -> str:
    file = find_file(cls)
    if file is None:
        parts = sorted(_spell_live_code(cls, cls.__module__, set()))
        return xxhash.xxh3_64_hexdigest("\n".join(parts).encode())
    depth = cls.__module__.count(".") + (file.name == "__init__.py")
    file = file.resolve()
    code = _UsedCode(file.parents[depth], cls.__module__)
    code.add_class(file, cls.__qualname__)
    # One file can make several classes of one name: by a second definition, or by a second call of a factory.
    earlier_definitions = _count_earlier_definitions(cls, file)
    if earlier_definitions:
        code.parts.add(f"after {earlier_definitions} definitions")
    if code.has_factory:
        code.parts.update(_spell_live_code(_list_bound_values(cls), cls.__module__, set()))
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(code.parts)).encode())


def checksum_as_before(cls: type) -> str:
    """Returns what runs stored before format 4: a hash of the class's file, or in a script of the class's text."""
    file = find_file(cls)
    if file is None:
        return _UNKNOWN
    try:
        content = inspect.getsource(cls).encode() if cls.__module__ in SCRIPTS else file.read_bytes()
    except OSError:  # it was made by a call to `type`
        return _UNKNOWN
    return xxhash.xxh3_64_hexdigest(content)


def _count_earlier_definitions(cls: type, file: Path) -> int:
    """Returns how many classes of the same name the file defines above this one."""
    spans = []
    for node in ast.walk(ast.Module(_parse(file.read_bytes()), [])):
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
            start = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            spans.append(range(start, (node.end_lineno or start) + 1))
    if len(spans) < 2:
        return 0
    # A class does not know its line, but its methods do. One without methods is placed by the line that registers it.
    places = [(method.__code__, method.__code__.co_firstlineno) for method in _list_methods(cls)]
    places += [(frame.f_code, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
    lines = [line for code, line in places if Path(code.co_filename).resolve() == file]
    if not lines:  # another file registers it, and sees the last definition
        return len(spans) - 1
    lines_inside = [line for line in lines if any(line in span for span in spans)]
    line = lines_inside[0] if lines_inside else lines[-1]
    return max(sum(span.start <= line for span in spans) - 1, 0)


def _list_methods(cls: type) -> list[Any]:
    """Returns the functions that are written in the class's body, without Flax's wrappers."""
    functions = [inspect.unwrap(member) for member in _list_members(cls).values() if inspect.isfunction(member)]
    return [function for function in functions if function.__code__.co_qualname.startswith(f"{cls.__qualname__}.")]


def _list_bound_values(cls: type) -> dict[str, Any]:
    """Returns what a factory's arguments may have set: a class's defaults, and the variables that its methods keep."""
    values = {name: member for name, member in _list_members(cls).items() if not name.startswith("_")}
    for method in _list_methods(cls):
        values |= _read_closure(method)
    return values


def _read_closure(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    return values


def _spell_live_code(value: Any, module: str, seen: set[int]) -> Iterator[str]:
    """Yields, as text, the methods and defaults of a class that has no file, and what they use from its `module`.

    A notebook keeps the source of each function, though not of a class. Other prompts keep none.
    """
    if inspect.isfunction(value):
        value = inspect.unwrap(value)  # Flax wraps methods
    if isinstance(value, _CONSTANTS):
        yield repr(value)
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from (f"{key}: {part}" for part in _spell_live_code(item, module, seen))
    elif getattr(value, "__module__", None) == module and id(value) not in seen:
        seen.add(id(value))
        if inspect.isclass(value):
            yield from _spell_live_code([_list_members(value), *value.__bases__], module, seen)
        elif inspect.isfunction(value):
            with contextlib.suppress(OSError, SyntaxError):  # there is no source, or only a piece of a statement
                tree = ast.parse(textwrap.dedent(inspect.getsource(value)))
                yield _spell(tree)
                names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})
                used = {name: value.__globals__[name] for name in names if name in value.__globals__}
                yield from _spell_live_code(used | _read_closure(value), module, seen)
    elif callable(value) and not getattr(value, "__name__", "_").startswith("_"):  # a library's, such as `nn.relu`
        yield value.__name__


def _list_members(cls: type) -> dict[str, Any]:
    """Returns a class's methods and defaults, without what Python and Flax have added to it."""
    members = {}
    for name, member in sorted(vars(cls).items()):
        is_method = inspect.isfunction(member)
        if is_method or not name.startswith("_"):
            members[name] = getattr(member, "__func__", member)  # of a static method
    return members


@dataclass(frozen=True, eq=False)
class _Scope:
    """The statements whose names some code can see: those of its file, and of any functions around it."""

    file: Path
    statements: list[ast.stmt]


class _UsedCode:
    """Follows names from a class to the statements that give them their values.

    Attributes:
        parts: For each name that was reached, those statements as text.
        has_factory: Whether the class is made by a function, and depends on its arguments.
    """

    def __init__(self, folder: Path, module: str) -> None:
        self.parts: set[str] = set()
        self.has_factory = False
        self._folder = folder
        self._module = module
        self._scopes: dict[Path, _Scope] = {}
        self._followed: set[tuple[_Scope, Reference]] = set()

    def add_class(self, file: Path, qualified_name: str) -> None:
        *outer_names, name = (part for part in qualified_name.split(".") if part != "<locals>")
        scope = self._read(file)
        parameters = set[str]()
        for outer_name in outer_names:  # such as a config file's get_config, the rest of which changes freely
            for outer in scope.statements:
                if isinstance(outer, _DEFINITIONS) and outer.name == outer_name:
                    scope = _Scope(file, [other for other in scope.statements if other is not outer] + outer.body)
                    if isinstance(outer, _FUNCTIONS):
                        parameters |= {node.arg for node in ast.walk(outer.args) if isinstance(node, ast.arg)}
                    break
        self._follow(scope, (name,))
        used_names = {reference[0] for followed_scope, reference in self._followed if followed_scope is scope}
        if not self.parts or parameters & used_names:  # a factory makes the class, and any call of it may matter
            self.has_factory = True
            self._add_all(self._read(file))

    def _read(self, file: Path) -> _Scope:
        if file not in self._scopes:
            self._scopes[file] = _Scope(file, _parse(file.read_bytes()))
        return self._scopes[file]

    def _follow(self, scope: _Scope, reference: Reference) -> None:
        if (scope, reference) in self._followed:
            return
        self._followed.add((scope, reference))
        name = reference[0]
        if name in _LOOKS_UP_NAMES or name == "*":
            self._add_all(scope)
        is_imported = False
        for statement in scope.statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                is_imported |= self._follow_import(scope, statement, reference)
        writers = [
            statement
            for statement in scope.statements
            if not isinstance(statement, ast.Import | ast.ImportFrom)
            and name in _list_written_names(statement, scope, count_calls=not is_imported)
        ]
        if writers:
            self.parts.add(f"{name}: {' '.join(map(_spell, writers))}")
        for statement in writers:
            self._follow_uses(scope, statement)

    def _add_all(self, scope: _Scope) -> None:
        for statement in scope.statements:
            part = _spell(statement)
            if part and part not in self.parts:
                self.parts.add(part)
                self._follow_uses(scope, statement)

    def _follow_uses(self, scope: _Scope, statement: ast.stmt) -> None:
        for reference in _list_references(statement):
            self._follow(scope, reference)
        for node in ast.walk(statement):
            if isinstance(node, ast.Import | ast.ImportFrom):  # as inside a function
                for alias in node.names:
                    self._follow_import(scope, node, tuple((alias.asname or alias.name).split(".")))

    def _follow_import(self, scope: _Scope, statement: ast.Import | ast.ImportFrom, reference: Reference) -> bool:
        """Returns whether the statement imports the reference's name. Its other names do not count."""
        name, *attributes = reference
        is_bound = False
        for alias in statement.names:
            package = self._find_package(scope.file, statement)
            target = [*package, *alias.name.split(".")]
            if alias.name == "*":
                self._follow_into_module([*package, *reference])
                continue
            if isinstance(statement, ast.Import) and not alias.asname:  # `import a.b` binds `a`
                target = target[:1]
            if name == (alias.asname or target[-1]):
                is_bound = True
                if not self._follow_into_module(target + attributes):
                    self.parts.add(f"{name} = {'.'.join(target)}")
        return is_bound

    def _find_package(self, file: Path, statement: ast.Import | ast.ImportFrom) -> list[str]:
        """Returns the parts of the absolute name that follows `from`."""
        if isinstance(statement, ast.Import):
            return []
        parents = file.relative_to(self._folder).parts[: -statement.level] if statement.level else ()
        return [*parents, *(statement.module.split(".") if statement.module else ())]

    def _follow_into_module(self, path: list[str]) -> bool:
        """Follows a dotted name into one of the user's files. Returns False if it leads to a library instead."""
        for length in range(len(path), 0, -1):
            location = self._folder.joinpath(*path[:length])
            for file in (location / "__init__.py", location.with_name(f"{location.name}.py")):
                if file.is_file() and is_users_file(file, self._folder, self._module):
                    self._follow(self._read(file), tuple(path[length:]) or ("*",))
                    return True
        return False


@functools.lru_cache(maxsize=64)
def _parse(source: bytes) -> list[ast.stmt]:
    return ast.parse(source).body


def _spell(node: Any) -> str:
    """Returns a syntax tree as text, without docstrings. Unlike `ast.dump`, it is alike in all versions of Python."""
    if isinstance(node, list):
        return ",".join(filter(None, map(_spell, node)))
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        return ""
    fields = [f"{name}={_spell(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
    return f"{type(node).__name__}({';'.join(fields)})"


@functools.lru_cache(maxsize=4096)
def _build_symbol_table(statement: ast.stmt) -> symtable.SymbolTable | None:
    try:
        return symtable.symtable(ast.unparse(statement), "<statement>", "exec")
    except SyntaxError:  # it has `nonlocal`, which cannot stand outside its function
        return None


def _list_references(statement: ast.stmt) -> Iterator[Reference]:
    """Yields what a statement reads from around it, and not its own local variables."""
    table = _build_symbol_table(statement)
    outer_names = set(_list_outer_names(table)) if table else None
    has_attribute = {node.value for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
    for node in ast.walk(statement):
        if isinstance(node, ast.Name | ast.Attribute) and node not in has_attribute:
            reference = _read_reference(node)
            if reference and (outer_names is None or reference[0] in outer_names):
                yield reference


def _list_outer_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or not table.is_optimized()):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _list_outer_names(child)


def _read_reference(node: ast.AST) -> Reference:
    """Returns the reference that `a.b.c` is, or an empty one for an attribute of any other expression."""
    if isinstance(node, ast.Name):
        return (node.id,)
    start = _read_reference(node.value) if isinstance(node, ast.Attribute) else ()
    return (*start, node.attr) if start else ()  # type: ignore[attr-defined]


def _list_written_names(statement: ast.stmt, scope: _Scope, count_calls: bool) -> set[str]:
    """Returns the names that a statement binds or changes when it runs, also through the functions that it calls.

    With `count_calls`, a call like `SIZES.append(8)` is taken to change its object.
    """
    table = _build_symbol_table(statement)
    names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()} if table else set()
    functions = {other.name: other for other in scope.statements if isinstance(other, _FUNCTIONS)}
    if isinstance(statement, _DEFINITIONS):  # only its decorators run, such as `@f.defjvp`
        names.add(statement.name)
        pending: list[ast.AST] = [
            ast.Expr(node if isinstance(node, ast.Call) else ast.Call(node, [], []))
            for node in statement.decorator_list
        ]
    else:
        pending = [statement]
    while pending:
        for node in ast.walk(pending.pop()):
            if isinstance(node, ast.Global):
                names.update(node.names)
            elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                names.add(_find_root(node))
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in functions:
                pending.append(functions.pop(node.func.id))
            elif count_calls and isinstance(node, ast.Expr):
                names.add(_find_receiver(node.value))
    return names


def _find_receiver(node: ast.expr) -> str:
    """Returns the `a` of the method call `a.b()`, or nothing for any other expression."""
    return _find_root(node.func) if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else ""


def _find_root(node: ast.AST) -> str:
    """Returns the `a` of `a.b[c].d`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
