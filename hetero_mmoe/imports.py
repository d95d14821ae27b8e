"""Runs the user's own Python files, which config key `imports` names, and keeps a copy of them with a run."""

import contextlib
import dataclasses
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from hetero_mmoe import registry
from hetero_mmoe.class_checksums import SCRIPTS, is_users_file
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import checksums, files


@dataclass(frozen=True)
class Program:
    """A module as it was when it ran, with those that it imported from its own folder."""

    module: str
    sources: dict[str, bytes]  # by their paths in that folder

    def is_unchanged_in(self, folder: Path) -> bool:
        paths = {folder / name: source for name, source in self.sources.items()}
        return all(path.is_file() and path.read_bytes() == source for path, source in paths.items())


_loaded: dict[tuple[Path, str], tuple[Program, registry.Kinds]] = {}


def load(location: str) -> registry.Kinds:
    """Returns the kinds that a file or a module registers. A file is looked for here, then beside the config file."""
    if location.endswith(".py"):
        for folder in (".", *reversed(sys.path)):
            file = Path(folder) / files.expand_path(location)
            if file.is_file():
                return _run(file.resolve().parent, file.stem)
    elif all(part.isidentifier() for part in location.split(".")):
        root = _find_root_of(location)
        if root:
            return _run(root, location)
    raise InputError(f"Config key imports names {location!r}, which is neither a Python file nor a module.")


def _find_root_of(module: str) -> Path | None:
    """Returns the folder that a module's dotted name starts from."""
    package = module.partition(".")[0]
    for name in (".", *sys.path):
        folder = Path(name).resolve()
        if (folder / f"{package}.py").is_file() or (folder / f"{module.replace('.', '/')}.py").is_file():
            return folder
    spec = importlib.util.find_spec(package)
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).parent
    return None


def save(kinds: Sequence[registry.Kind], folder: Path) -> list[dict[str, Any]]:
    """Writes the programs that `kinds` came from into `folder`. Returns what `load_saved` needs."""
    programs = {id(kind.program): kind.program for kind in kinds if kind.program}
    saved = []
    for number, program in enumerate(programs.values()):
        for name, source in program.sources.items():
            with files.atomic(folder / str(number) / name) as partial:
                partial.write_bytes(source)
        saved.append({"module": program.module, "checksums": checksums.hash_folder(folder / str(number))})
    return saved


def load_saved(saved: Sequence[dict[str, Any]], folder: Path) -> registry.Kinds:
    """Returns the kinds of the programs that `save` wrote."""
    kinds: registry.Kinds = {}
    for number, program in enumerate(saved):
        checksums.verify(folder / str(number), program["checksums"], "The model was trained with it: restore it.")
        kinds |= _run((folder / str(number)).resolve(), program["module"])
    return kinds


def users_error(error: BaseException, paths: Collection[str] = registry.user_files) -> InputError | None:
    """Returns the error as a message with the user's own line, if it passed through one of their files."""
    users_lines = [(path, line) for path, line in _list_lines(error) if path in paths]
    if not users_lines:
        return None
    path, line = users_lines[-1]
    problem = error.msg if isinstance(error, SyntaxError) else " ".join(str(error).strip().splitlines()[:3])
    return InputError(f"{path}, line {line}: {type(error).__name__}: {problem}")


def _list_lines(error: BaseException) -> list[tuple[str, int | None]]:
    """Returns the files and lines that an error passed through, with the innermost last."""
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno))
    return lines


def _run(folder: Path, module: str) -> registry.Kinds:
    """Runs the module, unless its files are as they were when it last ran."""
    if (folder, module) in _loaded:
        program, kinds = _loaded[folder, module]
        if program.is_unchanged_in(folder):
            return kinds
    with _importing_afresh(folder, module) as paths, registry.collected() as kinds:
        try:
            _execute(folder, module)
        except Exception as error:  # the user's own code
            users_paths = {path for path, _ in _list_lines(error) if is_users_file(Path(path), folder, module)}
            raise users_error(error, users_paths) or InputError(f"{module} cannot be imported: {error}") from None
    program = Program(module, {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)})
    registry.user_files.update(map(str, paths))
    file_checksum = xxhash.xxh3_64_hexdigest(b"\0".join(sorted(program.sources.values())))
    kinds = {
        key: dataclasses.replace(kind, program=program, file_checksum=file_checksum) for key, kind in kinds.items()
    }
    _loaded[folder, module] = program, kinds
    return kinds


def _execute(folder: Path, module: str) -> None:
    """A single file runs under a name of its own, since it may be called like a module of Python's, such as code.py."""
    file = folder / f"{module}.py"
    if not file.is_file():
        importlib.import_module(module)
        return
    spec: Any = importlib.util.spec_from_file_location(f"imported_{module.replace('.', '_')}", file)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(file.read_bytes(), str(file), "exec"), vars(sys.modules[spec.name]))


@contextlib.contextmanager
def _importing_afresh(folder: Path, module: str) -> Iterator[set[Path]]:
    """Lets the block import the user's modules in `folder` anew, and then forgets them. The set gets their files."""
    earlier_modules = _take_out_modules(folder, module)
    dont_write_bytecode = sys.dont_write_bytecode
    paths = set[Path]()
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield paths
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = dont_write_bytecode
        paths.update(Path(str(loaded.__file__)) for loaded in _take_out_modules(folder, module).values())
        sys.modules.update(earlier_modules)


def _take_out_modules(folder: Path, module: str) -> dict[str, ModuleType]:
    """Removes the modules of the user's program from `sys.modules`, and returns them."""
    taken = {}
    for name, loaded in list(sys.modules.items()):
        file = str(getattr(loaded, "__dict__", {}).get("__file__"))  # getattr would wake a lazy module
        if name not in SCRIPTS and file.startswith(str(folder)) and is_users_file(Path(file), folder, module):
            taken[name] = sys.modules.pop(name)
    return taken
