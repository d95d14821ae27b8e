"""An export's functions under whatever JAX is installed.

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
from hetero_mmoe.serving.exported_model import PLATFORMS, ExportedModel
from hetero_mmoe.serving.signatures import arguments_of

Function = Callable[..., Any]
Functions = dict[str, Function]

# Where JAX's flatbuffer has these fields of `jax.export.Exported`. A flatbuffer's fields never move.
_MODULE, _CALLING_CONVENTION, _KEPT_ARGUMENTS, _USES_GLOBAL_CONSTANTS = 30, 32, 34, 36


class ExportFunctions:
    """Takes the functions from the first source that works. Threads may share it."""

    def __init__(self, model: ExportedModel, notify: Callable[[str], object]) -> None:
        self._model = model
        self._notify = notify
        # A config that has to be inferred cannot show the user's own kinds, so then the program is the surer source.
        self._sources = [_deserialise, _rebuild, _rewrap] if model.run else [_deserialise, _rewrap, _rebuild]
        self._failures: list[str] = []
        self._proven: set[Function] = set()  # those that have answered. Their later errors are no refusals
        self._lock = threading.Lock()
        self._functions = self._open_next_source()

    def get(self, name: str) -> Function | None:
        return functools.partial(self.call, name) if name in self._model.programs else None

    def call(self, name: str, *arguments: Any) -> Any:
        while True:
            functions = self._functions
            function = functions[name]
            if function in self._proven:
                return function(*arguments)
            try:
                result = jax.block_until_ready(function(*arguments))
            except Exception as error:  # what JAX raises depends on how far apart the versions are
                with self._lock:
                    if self._functions is functions:
                        self._note(error)
                        self._functions = self._open_next_source()
            else:
                self._proven.add(function)
                return result

    def _open_next_source(self) -> Functions:
        model = self._model
        refused = f"jax {jax.__version__} refuses the functions of {model.path}, which jax {model.jax_version} wrote"
        while len(self._failures) < len(self._sources):
            try:
                functions = self._sources[len(self._failures)](model)
            except Exception as error:  # as above
                self._note(error)
            else:
                if self._failures:
                    self._notify(f"{refused}, so they were rebuilt. Export its workdir again to save that time.")
                return functions
        raise InputError(
            f"{refused} ({self._failures[0]}), and they cannot be rebuilt: "
            f"{self._failures[self._sources.index(_rebuild)]} "
            f"Export its workdir again, or install jax=={model.jax_version}."
        ) from None

    def _note(self, error: Exception) -> None:
        """Records why the present source failed. A lack of memory is not its fault."""
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise error
        self._failures.append(str(error) if isinstance(error, InputError) else textwrap.shorten(repr(error), 160))


def _deserialise(model: ExportedModel) -> Functions:
    return {name: _callable(jax.export.deserialize(bytearray(program))) for name, program in model.programs.items()}


def _rebuild(model: ExportedModel) -> Functions:
    from hetero_mmoe.serving.rebuilding import rebuild_functions  # only now is Flax needed

    return rebuild_functions(model)


def _rewrap(model: ExportedModel) -> Functions:
    """Puts each StableHLO program into an `Exported` of the installed JAX."""
    weights = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in model.shapes]
    functions = {}
    for name, program in model.programs.items():
        arguments = arguments_of(name, model.fitted, model.blank, model.no_events)
        wrapper = jax.export.export(jax.jit(_stand_in(model, name)), platforms=PLATFORMS)(weights, *arguments)
        functions[name] = _callable(dataclasses.replace(wrapper, **_program_fields(program)))
    return functions


def _callable(exported: jax.export.Exported) -> Function:
    exported.mlir_module()  # which reads the StableHLO, so that a refusal comes on loading
    return compiling.jit(exported.call)


def _program_fields(program: bytes) -> dict[str, Any]:
    """Returns the fields of a serialised `Exported` that hold its StableHLO and say how to call it."""
    root = flatbuffers.table.Table(program, int.from_bytes(program[:4], "little"))
    module = root.GetVectorAsNumpy(number_types.Uint8Flags, root.Offset(_MODULE))
    kept_arguments = root.GetVectorAsNumpy(number_types.Uint16Flags, root.Offset(_KEPT_ARGUMENTS))
    return {
        "mlir_module_serialized": module.tobytes(),
        "module_kept_var_idx": tuple(kept_arguments.tolist()),
        "calling_convention_version": root.GetSlot(_CALLING_CONVENTION, 0, number_types.Uint16Flags),
        "uses_global_constants": root.GetSlot(_USES_GLOBAL_CONSTANTS, False, number_types.BoolFlags),
    }


def _stand_in(model: ExportedModel, name: str) -> Function:
    """Returns a function whose results have the shapes of the named one's."""

    def rows(fields: dict[str, jax.Array]) -> int:
        return next(iter(fields.values())).shape[0]

    if name.startswith("advance"):
        return lambda weights, memory, *events: memory
    if name.startswith("score"):
        columns = len(model.tasks or NEXT_ITEM_SCORES)
        return lambda weights, past, fields, time: jnp.zeros((rows(fields), columns))
    assert model.items is not None
    width = model.items.vectors.shape[1]
    if name == "item_vectors":
        return lambda weights, fields: jnp.zeros((rows(fields), width))
    return lambda weights, memory: jnp.zeros((1, width))
