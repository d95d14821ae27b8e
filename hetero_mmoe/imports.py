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
from typing import Any

import xxhash

from hetero_mmoe import registry
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import checksums, files


@dataclass(frozen=True)
class Program:
    """A module as it was when it ran, with those that it imported from its own folder."""

    module: str
    sources: dict[str, bytes]  # by their paths in that folder


_loaded: dict[tuple[Path, str], tuple[Program, registry.Kinds]] = {}


def load(location: str) -> registry.Kinds:
    """The kinds that a file or a module registers. A file is looked for here, and then beside the config file."""
    if location.endswith(".py"):
        places = (Path(folder) / files.expanded(location) for folder in (".", *reversed(sys.path)))
        if file := next((place for place in places if place.is_file()), None):
            return _run(file.resolve().parent, file.stem)
    elif all(part.isidentifier() for part in location.split(".")):
        top = location.partition(".")[0]
        for folder in (Path(folder).resolve() for folder in (".", *sys.path)):
            if (folder / f"{top}.py").is_file() or (folder / location.replace(".", "/")).with_suffix(".py").is_file():
                return _run(folder, location)
        if (spec := importlib.util.find_spec(top)) and spec.submodule_search_locations:
            return _run(Path(next(iter(spec.submodule_search_locations))).parent, location)
    raise InputError(f"Config key imports names {location!r}, which is neither a Python file nor a module.")


def save(kinds: Sequence[registry.Kind], folder: Path) -> list[dict[str, Any]]:
    """Writes the programs that `kinds` came from into `folder`. Returns what `load_saved` needs."""
    programs, saved = list({id(kind.program): kind.program for kind in kinds if kind.program}.values()), []
    for number, program in enumerate(programs):
        for name, source in program.sources.items():
            with files.atomic(folder / str(number) / name) as partial:
                partial.write_bytes(source)
        saved.append({"module": program.module, "checksums": checksums.of_folder(folder / str(number))})
    return saved


def load_saved(saved: Sequence[dict[str, Any]], folder: Path) -> registry.Kinds:
    """The kinds of the programs that `save` wrote."""
    kinds: registry.Kinds = {}
    for number, program in enumerate(saved):
        checksums.verify(folder / str(number), program["checksums"], "The model was trained with it: restore it.")
        kinds |= _run((folder / str(number)).resolve(), program["module"])
    return kinds


def users_error(error: BaseException, paths: Collection[str] = registry.user_files) -> InputError | None:
    """The error as a message with the user's own line, if it passed through one of their files."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    places += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
    if not (own := [(path, line) for path, line in places if path in paths]):
        return None
    problem = error.msg if isinstance(error, SyntaxError) else " ".join(str(error).strip().splitlines()[:3])
    return InputError(f"{own[-1][0]}, line {own[-1][1]}: {type(error).__name__}: {problem}")


def _run(folder: Path, module: str) -> registry.Kinds:
    """Runs the module, unless its files are as they were when it last ran."""
    if known := _loaded.get((folder, module)):
        paths = {folder / name: source for name, source in known[0].sources.items()}
        if all(path.is_file() and path.read_bytes() == source for path, source in paths.items()):
            return known[1]
    with _own_modules(folder, module) as own, registry.collected() as kinds:
        try:
            _execute(folder, module)
        except Exception as error:  # the user's own code
            paths_met = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
            paths_met = {x for x in (*paths_met, getattr(error, "filename", "")) if x and _is_own(x, folder, module)}
            raise users_error(error, paths_met) or InputError(f"{module} cannot be imported: {error}") from None
    program = Program(module, {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(own)})
    registry.user_files.update(map(str, own))
    code = xxhash.xxh3_64_hexdigest(b"\0".join(sorted(program.sources.values())))
    kinds = {key: dataclasses.replace(kind, code=code, program=program) for key, kind in kinds.items()}
    _loaded[folder, module] = program, kinds
    return kinds


def _execute(folder: Path, module: str) -> None:
    """A single file runs under a name of its own, since it may be called like a module of Python's, such as code.py."""
    if not (file := folder / f"{module}.py").is_file():
        importlib.import_module(module)
        return
    spec: Any = importlib.util.spec_from_file_location(f"imported_{module.replace('.', '_')}", file)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(file.read_bytes(), str(file), "exec"), vars(sys.modules[spec.name]))


@contextlib.contextmanager
def _own_modules(folder: Path, module: str) -> Iterator[set[Path]]:
    """Lets the block import afresh from `folder`, and forgets those modules after it. The set gets their files."""

    def taken_out(is_wanted: Any) -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name, loaded in list(sys.modules.items()) if is_wanted(name, loaded)}

    def is_own(name: str, loaded: Any) -> bool:
        file = vars(loaded).get("__file__") if hasattr(loaded, "__dict__") else None
        return name not in ("__main__", "__mp_main__", "<run_path>") and _is_own(str(file), folder, module)

    earlier, paths, writes = taken_out(is_own), set[Path](), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield paths
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = writes
        paths.update(Path(loaded.__file__) for loaded in taken_out(is_own).values())
        sys.modules.update(earlier)


def _is_own(file: str, folder: Path, module: str) -> bool:
    """Whether a file is part of the user's program. An installed library is not, unless `module` is in it."""
    if not (file.endswith(".py") and (path := Path(file)).is_relative_to(folder)):
        return False
    is_library = bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(
        Path(__file__).parent
    )
    is_library |= path.is_relative_to(Path(traceback.__file__).parent)
    return not is_library or path.relative_to(folder).parts[0].removesuffix(".py") == module.partition(".")[0]
