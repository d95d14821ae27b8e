"""Works out the config of an export from before format 4, which has only its weights' shapes, in order of their paths.

A run of weights is recognised by its ranks, written as digits: a dense layer's bias and kernel are "12". Three settings
leave no trace in any shape, and are read from the text and the constants in the serialised programs. Where the shapes
can be read in several ways, a function yields each reading.

This describes the layers as those formats stored them, so it never has to follow a new layer or key.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hetero_mmoe.batch import Field
from hetero_mmoe.config import Config, resolve
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.export.exported_model import ExportedModel, Shape
from hetero_mmoe.storage.migrations import BEFORE_THE_KEY_EXISTED

InferredKeys = dict[str, Any]
"""By their keys under `model`."""

# Patterns of ranks. In each, "1?" is the optional null slot.
_ATTENTION_RANKS = {"mla": "3333321?333", "mha": "31?333", "mha_lowrank": "231?333"}
_REST_OF_BLOCK_RANKS = "112112"
_TARGET_ATTENTION_RANKS = "31?333"

_WEIGHTS_OF_A_CAUSAL_BLOCK = 13
_EXPERT_OPERATIONS = {"mlp": (b"layer_0", b"relu"), "dcn": (b"cross_0",), "cin": (b"bij,hij->bh",)}
_HASH_SEEDS = [(0x9E3779B9 * count % 2**32).to_bytes(4, "little") for count in range(1, 17)]
_DEFAULT_HASHES = 2


def infer_configs(model: ExportedModel) -> list[Config]:
    """Returns the configs that the export may have had. The caller checks each against all the shapes."""
    programs = b"".join(model.programs.values())
    hash_seeds = list(itertools.takewhile(lambda seed: seed in programs, _HASH_SEEDS))
    casts_kernels = re.search(rb"(project|up)_0/convert_element_type", programs)
    known = {
        "embedding.hashes": len(hash_seeds) or _DEFAULT_HASHES,
        "embedding.vocabulary": bool(model.fitted.vocabularies),
        "dtype": "bfloat16" if casts_kernels else "float32",
        "aggregates": model.fitted.has_counts,
    }
    readings = _infer_ranker(model, programs, known) if model.is_ranker else _infer_recommender(model, known)
    usual_encoder = "joint" if model.is_ranker else "streaming"
    inherited = BEFORE_THE_KEY_EXISTED | {"model.encoder": usual_encoder}
    configs = []
    for settings in readings:
        try:
            config = resolve({"model": known | settings}, {}, inherited)
        except InputError:  # a misreading whose keys do not go together
            continue
        if config not in configs:
            configs.append(config)
    return configs


def _spell_ranks(shapes: list[Shape]) -> str:
    return "".join(str(len(shape)) for shape in shapes)


def _infer_recommender(model: ExportedModel, known: InferredKeys) -> Iterator[InferredKeys]:
    """The weights' order is: encoder, fields, reader, and up to three vectors."""
    shapes = model.weight_shapes
    reader = re.search("(?P<attention>(?:2222112)+)(?P<up>(?:12)+)1{1,3}$", _spell_ranks(shapes))
    if not reader:
        return
    settings = _infer_from_state(model)
    settings |= {
        "attention": "mla" if settings["blocks"] else "mha",
        "heads": shapes[reader.start("attention")][1],
        "reads": len(reader["up"]) // 2,
        "ffn": shapes[reader.end("up") - 1][1],
    }
    after_encoder = shapes[_WEIGHTS_OF_A_CAUSAL_BLOCK * settings["blocks"] + 1 :]
    for embedding, _ in _infer_embedding(model, after_encoder, known | settings):
        yield settings | embedding


def _infer_from_state(model: ExportedModel) -> InferredKeys:
    """Those formats' state has two arrays of latents for each block, then a gap and the window's tokens."""
    shapes = [array.shape for array in model.initial_encoder_state]
    blocks = _spell_ranks(shapes).count("45")
    _, window, width = shapes[2 * blocks + 1]
    settings: InferredKeys = {"blocks": blocks, "window": window, "width": width}
    if blocks:
        _, heads, latents, _ = shapes[0]
        settings |= {"encoder": "streaming", "heads": heads, "latents": latents}
    return settings


def _infer_ranker(model: ExportedModel, programs: bytes, known: InferredKeys) -> Iterator[InferredKeys]:
    """The weights' order is: window aggregates, counts, encoder, fields, head, recency and training's offsets."""
    shapes = model.weight_shapes[: len(model.weights) - len(model.fitted.training_only)]
    has_recency = _spell_ranks(shapes).endswith("22")
    if has_recency:
        shapes = shapes[:-2]
    may_have_aggregates = _spell_ranks(shapes).startswith("33")
    for has_aggregates in [False, True] if may_have_aggregates else [False]:
        encoder_start = 2 if has_aggregates else 0
        if model.fitted.has_counts:
            encoder_start += 1
        for encoder_end in range(encoder_start, len(shapes)):
            encoder = _infer_encoder(model, shapes[encoder_start:encoder_end])
            if encoder is None:
                continue
            settings = encoder | {"window_aggregates": has_aggregates, "recency": has_recency}
            for embedding, head_shapes in _infer_embedding(model, shapes[encoder_end:], known | settings):
                for head in _infer_head(model, programs, head_shapes, settings):
                    yield settings | embedding | head


def _infer_encoder(model: ExportedModel, shapes: list[Shape]) -> InferredKeys | None:
    """Returns the settings of the built-in encoder that has just these weights."""
    ranks = _spell_ranks(shapes)
    if model.initial_encoder_state:
        if not re.fullmatch(f"[12]+3{_TARGET_ATTENTION_RANKS}3333121", ranks):
            return None
        return _infer_from_state(model) | {"ffn": shapes[-2][1], "null_slot": "31333" in ranks}
    if not ranks:
        return {"encoder": "none", "heads": 1}
    if ranks == "21212":
        width, ffn = shapes[0]
        return {"encoder": "din", "heads": 1, "width": width, "ffn": ffn}
    if re.fullmatch("12113?212", ranks):
        width, ffn = shapes[-1]
        return {"encoder": "mean", "heads": 1, "width": width, "ffn": ffn, "null_slot": "3" in ranks}
    return _infer_joint_encoder(shapes)


def _infer_joint_encoder(shapes: list[Shape]) -> InferredKeys | None:
    for attention, attention_ranks in _ATTENTION_RANKS.items():
        pattern = f"(?P<block>{attention_ranks}{_REST_OF_BLOCK_RANKS})*21(?P<read>{_TARGET_ATTENTION_RANKS})"
        match = re.fullmatch(pattern, _spell_ranks(shapes))
        if not match:
            continue
        width, heads, _ = shapes[-1]
        settings = {"encoder": "joint", "width": width, "heads": heads, "null_slot": "1" in match["read"], "blocks": 0}
        if match["block"]:
            settings |= {
                "blocks": match.end("block") // len(match["block"]),
                "ffn": shapes[match.end("block") - 1][1],
                "attention": attention,
                "latents": shapes[5][0],
                "kv_rank": shapes[0][1],
            }
        return settings
    return None


class _FieldWeight(NamedTuple):
    field: Field
    rank: int
    last_axis: int


def _infer_embedding(
    model: ExportedModel, shapes: list[Shape], known: InferredKeys
) -> Iterator[tuple[InferredKeys, list[Shape]]]:
    """Yields the settings under which `shapes` start with the fields' weights, and the shapes after those."""
    by_path = {f"field_{number}/": field for number, field in enumerate(model.fitted.fields)}
    fields = [by_path[path] for path in sorted(by_path)]
    if known.get("encoder") == "none":
        fields = [field for field in fields if field.on_candidate]

    for width in _list_possible_widths(shapes[: 2 * len(fields)], known):
        matched: list[list[_FieldWeight]] = []  # combiners that give the same shapes count once
        for combiner in ("sum", "concat", "weighted"):
            weights = [weight for field in fields for weight in _list_field_weights(field, width, combiner, known)]
            stored = shapes[: len(weights)]
            expected_ends = [(weight.rank, weight.last_axis) for weight in weights]
            if weights in matched or expected_ends != [(len(shape), shape[-1]) for shape in stored]:
                continue
            matched.append(weights)
            rows = [shape[0] for weight, shape in zip(weights, stored, strict=True) if _has_config_rows(weight.field)]
            settings = {"width": width, "embedding.combiner": combiner, "embedding.buckets": max(rows, default=0)}
            yield settings, shapes[len(weights) :]


def _list_possible_widths(field_shapes: list[Shape], known: InferredKeys) -> list[int]:
    """Undoes what each combiner may have made of the width, unless the encoder has told it."""
    if "width" in known:
        return [known["width"]]
    hashes = known["embedding.hashes"]
    widths = set()
    for *_, columns in field_shapes:
        widths |= {columns, columns * hashes, columns - hashes}
    return sorted(widths)


def _has_config_rows(field: Field) -> bool:
    """Returns whether a field has a table whose number of rows is left to `embedding.buckets`."""
    return field.kind in ("id", "ids") and not field.buckets


def _list_field_weights(field: Field, width: int, combiner: str, known: InferredKeys) -> list[_FieldWeight]:
    if field.kind == "index":
        return [_FieldWeight(field, 2, width)]
    if field.kind in ("number", "vector"):
        return [_FieldWeight(field, 1, width), _FieldWeight(field, 2, width)]
    columns = field.columns or width
    stored_columns = columns
    if not (known["embedding.vocabulary"] and field.is_large):
        hashes = known["embedding.hashes"]
        stored_columns = {"sum": columns, "concat": columns // hashes, "weighted": columns + hashes}[combiner]
    weights = [_FieldWeight(field, 2, stored_columns)]
    if columns != width:  # a narrow table is followed by a projection
        weights.append(_FieldWeight(field, 2, width))
    return weights


def _infer_head(
    model: ExportedModel, programs: bytes, shapes: list[Shape], known: InferredKeys
) -> Iterator[InferredKeys]:
    """Yields the settings of what follows the fields: the FM, the exact values, the match flags and the mixture."""
    leading_matrices = len(shapes) - len(_spell_ranks(shapes).lstrip("2"))
    fields_with_levels = [field for field in model.fitted.fields if field.levels]
    optional_matrices = leading_matrices - len(fields_with_levels)
    for has_fm, has_flags in itertools.product((False, True), repeat=2):
        if [has_fm, has_flags].count(True) != optional_matrices:
            continue
        awareness = [True] if has_flags else _infer_target_awareness(model, programs, known)
        mixtures = _infer_mixture(model, programs, shapes[leading_matrices:])
        for is_target_aware, mixture in itertools.product(awareness, mixtures):
            yield mixture | {"fm": has_fm, "match_flags": has_flags, "target_aware": is_target_aware}


def _infer_target_awareness(model: ExportedModel, programs: bytes, known: InferredKeys) -> list[bool]:
    """A target-aware encoder sums the candidate's fields. Window aggregates of lists have sums in the same place."""
    if known["encoder"] in ("none", "mean"):
        return [True]
    if not _has_operation_names(programs):
        return [True, False]
    if not sums_in_the_ranker(programs):
        return [False]
    has_lists = any(field.kind in ("ids", "vector") for field in model.fitted.shared)
    if known["window_aggregates"] and has_lists:
        return [True, False]
    return [True]


def sums_in_the_ranker(programs: bytes) -> bool:
    """Returns whether the ranker itself has a sum, outside its layers."""
    return bool(re.search(rb"Ranker(\.encode)?\)/reduce_sum", programs))


def _has_operation_names(programs: bytes) -> bool:
    """JAX names each operation after the Flax modules around it, unless it was told not to."""
    return b"/mixture/" in programs


class _ExpertGroup(NamedTuple):
    """Some experts, as positions among the mixture's weights. Their norms and projections follow them."""

    norms_start: int
    end: int
    output_widths: list[int]


def _find_expert_groups(shapes: list[Shape]) -> list[_ExpertGroup]:
    groups = []
    for match in re.finditer("(?P<norms>(?:11)+)12", _spell_ranks(shapes)):
        projections_start = match.end("norms")
        end = projections_start + len(match["norms"])
        kernels = shapes[projections_start + 1 : end : 2]
        groups.append(_ExpertGroup(match.start(), end, [kernel[0] for kernel in kernels]))
    return groups


def _infer_mixture(model: ExportedModel, programs: bytes, shapes: list[Shape]) -> Iterator[InferredKeys]:
    ranks = _spell_ranks(shapes)
    tasks = len(model.tasks)
    groups = _find_expert_groups(shapes)
    if not groups:
        return
    first = groups[0]
    head_weights = 2 * tasks  # a bias and a kernel for each
    towers_start = groups[-1].end
    if len(groups) > 1:
        towers_start += head_weights
    towers = shapes[towers_start:]
    first_tower_biases = towers[: len(towers) // tasks : 2]
    settings = {"expert_width": shapes[first.norms_start][0], "tower": [bias[0] for bias in first_tower_biases]}

    def infer_group(key: str, scope: str, start: int, end: int, group: _ExpertGroup) -> Iterator[InferredKeys]:
        """Yields the experts between two positions, as the config's `key`. Their operations' names have `scope`."""
        ends_with_gate = ranks[:end].endswith("24")
        if ends_with_gate:
            end -= 2
        for kinds, sizes in _infer_experts(shapes[start:end], group.output_widths):
            if all(_has_operations_of(programs, f"{scope}_{number}", kind) for number, kind in enumerate(kinds)):
                yield sizes | {key: kinds}

    if len(groups) == 1:
        settings["mixture"] = _infer_gating(shapes, tasks)
        table_modes = ["shared", "expert"] if len(first.output_widths) > 1 else ["shared"]
        for experts in infer_group("experts", "experts", 0, first.norms_start - head_weights, first):
            for tables in table_modes:
                yield settings | experts | {"tables": tables}
    elif "4" in ranks[groups[-1].end :]:  # the tasks' gates come last
        for experts in infer_group("experts", "share_0_expert", head_weights, first.norms_start, first):
            yield settings | experts | {"tables": "task"}
    else:
        settings |= {"mixture": "ple", "ple.levels": len(groups) // (tasks + 1)}
        second = groups[1]
        for shared_experts in infer_group("experts", "0_shared_expert", 0, first.norms_start, first):
            for task_experts in infer_group("ple.own", "0_task_0_expert", first.end, second.norms_start, second):
                yield settings | shared_experts | task_experts


def _infer_gating(shapes: list[Shape], tasks: int) -> str:
    gate_counts = [shape[2] for shape in shapes if len(shape) == 4]
    if not gate_counts:
        return "shared_bottom"
    return "mmoe" if gate_counts[0] == tasks else "one_gate"


def _has_operations_of(programs: bytes, scope: str, kind: str) -> bool:
    """Returns whether an expert's operations are those of a built-in kind. A user's may have weights of its shapes."""
    if not _has_operation_names(programs):
        return True
    operations = b" ".join(re.findall(rb"/mixture/%s/([ -~]+)" % scope.encode(), programs))
    return all(name in operations for name in _EXPERT_OPERATIONS[kind])


def _infer_experts(shapes: list[Shape], output_widths: list[int]) -> Iterator[tuple[list[str], InferredKeys]]:
    """Yields each way to divide the weights among built-in experts with these outputs: their kinds and sizes."""
    if not output_widths:
        if not shapes:
            yield [], {}
        return
    for end in range(1, len(shapes) + 1):
        for kind, sizes in _infer_expert(shapes[:end], output_widths[0]):
            for other_kinds, other_sizes in _infer_experts(shapes[end:], output_widths[1:]):
                yield [kind, *other_kinds], sizes | other_sizes


def _infer_expert(shapes: list[Shape], output_width: int) -> Iterator[tuple[str, InferredKeys]]:
    ranks = _spell_ranks(shapes)
    layers = ranks.count("12")
    units = [bias[0] for bias in shapes[: 2 * layers : 2]]
    if ranks == "12" * layers and units[-1] == output_width:
        yield "mlp", {"mlp.hidden": units}
    if layers and set(units) == {output_width}:
        if ranks == "12" * layers and shapes[1][0] == output_width:
            yield "dcn", {"dcn.layers": layers, "dcn.rank": 0}
        if ranks == "12" * layers + "2" * layers:
            yield "dcn", {"dcn.layers": layers, "dcn.rank": shapes[-1][1]}
    maps = [kernel[0] for kernel in shapes]
    if set(ranks) == {"3"} and sum(maps) == output_width:
        yield "cin", {"cin.maps": maps}
