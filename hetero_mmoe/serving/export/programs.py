"""Runs an export's serialised programs under whatever JAX is installed.

JAX reads what it has serialised for six months, and may refuse a later JAX's. It can do so on reading a function, on
lowering it or on its first call. There are then two other sources: the model's code, with the export's config and
weights, and the StableHLO program inside the file, whose format lasts for five years.
"""

import dataclasses
import functools
import textwrap
import threading
from collections.abc import Callable
from typing import Any

import flatbuffers
import jax
import jax.numpy as jnp
from flatbuffers import number_types

from hetero_mmoe import compiling
from hetero_mmoe.data.fitted import NEXT_ITEM_SCORES
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.export import PLATFORMS
from hetero_mmoe.serving.export.exported_model import ExportedModel
from hetero_mmoe.serving.export.signatures import describe_arguments
from hetero_mmoe.serving.runtime import Function, split_name

Functions = dict[str, Function]

# Where JAX's flatbuffer has these fields of `jax.export.Exported`. A flatbuffer's fields never move.
_MODULE = 30
_CALLING_CONVENTION = 32
_KEPT_ARGUMENTS = 34
_USES_GLOBAL_CONSTANTS = 36


class ExportedFunctions:
    """Takes one network's functions from the first source that works. Threads may share it."""

    def __init__(self, model: ExportedModel, notify: Callable[[str], object]) -> None:
        self._model = model
        self._notify = notify
        if model.saved:
            self._sources = [_deserialise, _rebuild, _rewrap]
        else:  # a config that has to be inferred cannot show the user's own kinds, so the StableHLO is surer
            self._sources = [_deserialise, _rewrap, _rebuild]
        self._failures: list[str] = []  # for each source that has failed, why
        self._proven: set[Function] = set()  # those that have answered once. A later error of theirs is no refusal
        self._lock = threading.Lock()
        self._current = self._open_next_source()

    @property
    def functions(self) -> Functions:
        """The functions of a `Runtime`. They stay valid when the source changes."""
        return {name: functools.partial(self._call, name) for name in self._model.programs}

    def _call(self, name: str, *arguments: Any) -> Any:
        while True:
            functions = self._current
            function = functions[name]
            if function in self._proven:
                return function(*arguments)
            try:
                result = jax.block_until_ready(function(*arguments))
            except Exception as error:  # what JAX raises depends on how far apart the versions are
                with self._lock:
                    if self._current is functions:  # otherwise another thread has moved on already
                        self._record_failure(error)
                        self._current = self._open_next_source()
            else:
                self._proven.add(function)
                return result

    def _open_next_source(self) -> Functions:
        model = self._model
        refused = f"jax {jax.__version__} refuses the functions of {model.path}, which jax {model.jax_version} wrote"
        for source in self._sources[len(self._failures) :]:
            try:
                functions = source(model)
            except Exception as error:  # as above
                self._record_failure(error)
                continue
            if self._failures:
                self._notify(f"{refused}, so they were rebuilt. Export its workdir again to save that time.")
            return functions
        why_refused = self._failures[0]
        why_not_rebuilt = self._failures[self._sources.index(_rebuild)]
        raise InputError(
            f"{refused} ({why_refused}), and they cannot be rebuilt: {why_not_rebuilt} "
            f"Export its workdir again, or install jax=={model.jax_version}."
        ) from None

    def _record_failure(self, error: Exception) -> None:
        """A lack of memory is raised again, since it is not the source's fault."""
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise error
        if isinstance(error, InputError):
            self._failures.append(str(error))
        else:
            self._failures.append(textwrap.shorten(repr(error), 160))


def _deserialise(model: ExportedModel) -> Functions:
    return {name: _jit(jax.export.deserialize(bytearray(program))) for name, program in model.programs.items()}


def _rebuild(model: ExportedModel) -> Functions:
    from hetero_mmoe.serving.export.rebuilding import rebuild_functions  # only now is Flax needed

    return rebuild_functions(model)


def _rewrap(model: ExportedModel) -> Functions:
    """Exports a stand-in of each function with the installed JAX, and swaps the stored StableHLO into it."""
    weights = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in model.weights]
    functions = {}
    for name, program in model.programs.items():
        arguments = describe_arguments(name, model.fitted, model.blank_event, model.initial_encoder_state)
        stand_in = jax.jit(_make_stand_in(model, name))
        wrapper = jax.export.export(stand_in, platforms=PLATFORMS)(weights, *arguments)
        functions[name] = _jit(dataclasses.replace(wrapper, **_read_stablehlo(program)))
    return functions


def _jit(exported: jax.export.Exported) -> Function:
    exported.mlir_module()  # which reads the StableHLO, so that a refusal comes on loading
    return compiling.jit(exported.call)


def _read_stablehlo(program: bytes) -> dict[str, Any]:
    """Returns the fields of a serialised `Exported` that hold its StableHLO and say how to call it."""
    root_offset = int.from_bytes(program[:4], "little")
    root = flatbuffers.table.Table(program, root_offset)
    module = root.GetVectorAsNumpy(number_types.Uint8Flags, root.Offset(_MODULE))
    kept_arguments = root.GetVectorAsNumpy(number_types.Uint16Flags, root.Offset(_KEPT_ARGUMENTS))
    return {
        "mlir_module_serialized": module.tobytes(),
        "module_kept_var_idx": tuple(kept_arguments.tolist()),
        "calling_convention_version": root.GetSlot(_CALLING_CONVENTION, 0, number_types.Uint16Flags),
        "uses_global_constants": root.GetSlot(_USES_GLOBAL_CONSTANTS, False, number_types.BoolFlags),
    }


def _make_stand_in(model: ExportedModel, name: str) -> Function:
    """Returns a function whose results have the shapes of the named one's."""
    kind, _ = split_name(name)
    if kind == "advance":
        return lambda weights, state, *events: state
    if kind == "score":
        outputs = len(model.tasks) if model.is_ranker else len(NEXT_ITEM_SCORES)
        return lambda weights, history, candidates, time: jnp.zeros((_count_rows(candidates), outputs))
    assert model.catalogue is not None
    width = model.catalogue.items.vectors.shape[1]
    if kind == "item_vectors":
        return lambda weights, items: jnp.zeros((_count_rows(items), width))
    return lambda weights, history: jnp.zeros((1, width))


def _count_rows(cells: dict[str, jax.Array]) -> int:
    return next(iter(cells.values())).shape[0]
