"""Works out the config of an export from before format 4, which has only its weights' shapes, in order of their paths.

A run of weights is recognised by its ranks, written as digits: a dense layer's bias and kernel are "12". Three settings
leave no trace in any shape, and are read from the text and the constants in the serialised programs.

This describes the layers as those formats stored them, so it never has to follow a new layer or key.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hetero_mmoe.batch import Field
from hetero_mmoe.config import Config, resolve
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.exported_model import ExportedModel, Shape

Settings = dict[str, Any]
"""By their keys under `model`."""

_ATTENTIONS = {"mla": "3333321?333", "mha": "31?333", "mha_lowrank": "231?333"}
_REST_OF_A_BLOCK = "112112"
_READ = "31?333"
_WEIGHTS_OF_A_CAUSAL_BLOCK = 13
_OPERATIONS = {"mlp": (b"layer_0", b"relu"), "dcn": (b"cross_0",), "cin": (b"bij,hij->bh",)}
_HASH_SEEDS = [(0x9E3779B9 * count % 2**32).to_bytes(4, "little") for count in range(1, 17)]
_USUAL_HASHES = 2


def candidate_configs(model: ExportedModel) -> list[Config]:
    """Returns the configs that the export may have had. The caller checks each against all the shapes."""
    programs = b"".join(model.programs.values())
    seeds = list(itertools.takewhile(lambda seed: seed in programs, _HASH_SEEDS))
    casts_kernels = re.search(rb"(project|up)_0/convert_element_type", programs)
    shared = {
        "embedding.hashes": len(seeds) or _USUAL_HASHES,
        "embedding.vocabulary": bool(model.fitted.vocabularies),
        "dtype": "bfloat16" if casts_kernels else "float32",
        "aggregates": model.fitted.has_counts,
    }
    read = _rankers if model.tasks else _recommenders
    configs = []
    for settings in read(model, programs, shared):
        try:
            config = resolve({"model": shared | settings}, {})
        except InputError:  # a misreading whose keys do not go together
            continue
        if config not in configs:
            configs.append(config)
    return configs


def _ranks(shapes: list[Shape]) -> str:
    return "".join(str(len(shape)) for shape in shapes)


def _recommenders(model: ExportedModel, programs: bytes, shared: Settings) -> Iterator[Settings]:
    """The order is: encoder, fields, reader, and up to three vectors."""
    reader = re.search("((?:2222112)+)((?:12)+)1{1,3}$", _ranks(model.shapes))
    if not reader:
        return
    memory = _memory(model)
    settings = memory | {
        "attention": "mla" if memory["blocks"] else "mha",
        "heads": model.shapes[reader.start(1)][1],
        "reads": len(reader[2]) // 2,
        "ffn": model.shapes[reader.end(2) - 1][1],
    }
    after_encoder = model.shapes[_WEIGHTS_OF_A_CAUSAL_BLOCK * memory["blocks"] + 1 :]
    for embedding, _ in _embeddings(model, after_encoder, shared | settings):
        yield settings | embedding


def _memory(model: ExportedModel) -> Settings:
    """A blank memory has two arrays of latents for each block, then a gap and the window's tokens."""
    shapes = [array.shape for array in model.blank]
    blocks = _ranks(shapes).count("45")
    _, window, width = shapes[2 * blocks + 1]
    settings = {"blocks": blocks, "window": window, "width": width}
    if blocks:
        settings |= {"encoder": "streaming", "heads": shapes[0][1], "latents": shapes[0][2]}
    return settings


def _rankers(model: ExportedModel, programs: bytes, shared: Settings) -> Iterator[Settings]:
    """The order is: window aggregates, counts, encoder, fields, the rest, recency and the offsets of training."""
    shapes = model.shapes[: len(model.shapes) - len(model.fitted.training_only)]
    has_recency = _ranks(shapes).endswith("22")
    if has_recency:
        shapes = shapes[:-2]
    for has_aggregates in (False, True) if _ranks(shapes).startswith("33") else (False,):
        start = 2 * has_aggregates + model.fitted.has_counts
        for end in range(start, len(shapes)):
            encoder = _encoder(model, shapes[start:end])
            if encoder is None:
                continue
            settings = encoder | {"window_aggregates": has_aggregates, "recency": has_recency}
            for embedding, rest in _embeddings(model, shapes[end:], shared | settings):
                for head in _heads(model, programs, rest, settings):
                    yield settings | embedding | head


def _encoder(model: ExportedModel, shapes: list[Shape]) -> Settings | None:
    """Returns the settings of the built-in encoder that has just these weights."""
    ranks = _ranks(shapes)
    if model.blank:
        if not re.fullmatch(f"[12]+3{_READ}3333121", ranks):
            return None
        return _memory(model) | {"ffn": shapes[-2][1], "null_slot": "31333" in ranks}
    if not ranks:
        return {"encoder": "none", "heads": 1}
    if ranks == "21212":
        return {"encoder": "din", "heads": 1, "width": shapes[0][0], "ffn": shapes[0][1]}
    if re.fullmatch("12113?212", ranks):
        return {"encoder": "mean", "heads": 1, "width": shapes[-1][0], "ffn": shapes[-1][1], "null_slot": "3" in ranks}
    for attention, pattern in _ATTENTIONS.items():
        joint = re.fullmatch(f"({pattern}{_REST_OF_A_BLOCK})*21({_READ})", ranks)
        if not joint:
            continue
        width, heads, _ = shapes[-1]
        settings = {"encoder": "joint", "width": width, "heads": heads, "null_slot": "1" in joint[2], "blocks": 0}
        if joint[1]:
            settings |= {"blocks": joint.end(1) // len(joint[1]), "ffn": shapes[joint.end(1) - 1][1]}
            settings |= {"attention": attention, "latents": shapes[5][0], "kv_rank": shapes[0][1]}
        return settings
    return None


def _embeddings(model: ExportedModel, shapes: list[Shape], known: Settings) -> Iterator[tuple[Settings, list[Shape]]]:
    """Yields the settings under which `shapes` start with the fields' weights, and the shapes after those."""
    numbered = {f"field_{i}/": field for i, field in enumerate(model.fitted.fields)}
    embeds_events = known.get("encoder") != "none"
    fields = [numbered[path] for path in sorted(numbered) if embeds_events or numbered[path].on_candidate]
    hashes = known["embedding.hashes"]
    if "width" in known:
        widths = {known["width"]}
    else:
        widths = {width for *_, last in shapes[: 2 * len(fields)] for width in (last, last * hashes, last - hashes)}
    for width in sorted(widths):
        tried = []
        for combiner in ("sum", "concat", "weighted"):
            weights = [(field, end) for field in fields for end in _field_weights(field, width, combiner, known)]
            found = [(len(shape), shape[-1]) for shape in shapes[: len(weights)]]
            if weights in tried or found != [end for _, end in weights]:
                continue
            tried.append(weights)
            # Only a table whose field does not record its rows depends on the config's.
            rows = [shape[0] for (field, _), shape in zip(weights, shapes, strict=False) if _uses_buckets(field)]
            settings = {"width": width, "embedding.combiner": combiner, "embedding.buckets": max(rows, default=0)}
            yield settings, shapes[len(weights) :]


def _uses_buckets(field: Field) -> bool:
    return field.kind in ("id", "ids") and not field.buckets


def _field_weights(field: Field, width: int, combiner: str, known: Settings) -> list[tuple[int, int]]:
    """Returns the rank and the last axis of each of a field's weights."""
    if field.kind == "index":
        return [(2, width)]
    if field.kind in ("number", "vector"):
        return [(1, width), (2, width)]
    columns = field.columns or width
    widening = [(2, width)] if columns != width else []
    if not (known["embedding.vocabulary"] and field.is_large):
        hashes = known["embedding.hashes"]
        columns = {"sum": columns, "concat": columns // hashes, "weighted": columns + hashes}[combiner]
    return [(2, columns), *widening]


def _heads(model: ExportedModel, programs: bytes, shapes: list[Shape], known: Settings) -> Iterator[Settings]:
    """Yields the settings of what follows the fields: the FM, the exact values, the match flags and the mixture."""
    matrices = len(shapes) - len(_ranks(shapes).lstrip("2"))
    optional = matrices - sum(bool(field.levels) for field in model.fitted.fields)
    for has_fm, has_flags in itertools.product((False, True), repeat=2):
        if has_fm + has_flags != optional:
            continue
        reads_candidate = [True] if has_flags else _target_awareness(model, programs, known)
        for is_aware, mixture in itertools.product(reads_candidate, _mixtures(model, programs, shapes[matrices:])):
            yield mixture | {"fm": has_fm, "match_flags": has_flags, "target_aware": is_aware}


def _target_awareness(model: ExportedModel, programs: bytes, known: Settings) -> list[bool]:
    """A target-aware encoder sums the candidate's fields. Window aggregates of lists have sums in the same place."""
    if known["encoder"] in ("none", "mean"):
        return [True]
    if _names_operations(programs) and not re.search(rb"Ranker(\.encode)?\)/reduce_sum", programs):
        return [False]
    has_other_sums = known["window_aggregates"] and any(x.kind in ("ids", "vector") for x in model.fitted.shared)
    return [True] if _names_operations(programs) and not has_other_sums else [True, False]


def _names_operations(programs: bytes) -> bool:
    """JAX names each operation after the Flax modules around it, unless it was told not to."""
    return b"/mixture/" in programs


class _Group(NamedTuple):
    """Some experts, as positions among the mixture's weights. Their norms and projections follow them."""

    norms: int
    end: int
    output_widths: list[int]


def _mixtures(model: ExportedModel, programs: bytes, shapes: list[Shape]) -> Iterator[Settings]:
    ranks = _ranks(shapes)
    tasks = len(model.tasks)
    groups = []
    for norms in re.finditer("((?:11)+)12", ranks):
        end = norms.end(1) + len(norms[1])
        groups.append(_Group(norms.start(), end, [kernel[0] for kernel in shapes[norms.end(1) + 1 : end : 2]]))
    if not groups:
        return
    first = groups[0]
    towers = shapes[groups[-1].end + (2 * tasks if len(groups) > 1 else 0) :]
    tower = [bias[0] for bias in towers[: len(towers) // tasks : 2]]
    settings = {"expert_width": shapes[first.norms][0], "tower": tower}

    def experts(key: str, scope: str, start: int, end: int, group: _Group) -> Iterator[Settings]:
        weights = shapes[start : end - 2] if ranks[:end].endswith("24") else shapes[start:end]  # without a gate
        for kinds, sizes in _experts(weights, group.output_widths):
            if all(_may_be(programs, f"{scope}_{i}", kind) for i, kind in enumerate(kinds)):
                yield sizes | {key: kinds}

    if len(groups) == 1:
        gates = [shape[2] for shape in shapes if len(shape) == 4]
        settings["mixture"] = "shared_bottom" if not gates else "mmoe" if gates[0] == tasks else "one_gate"
        tables = ["shared", "expert"] if len(first.output_widths) > 1 else ["shared"]
        for shared, table in itertools.product(
            experts("experts", "experts", 0, first.norms - 2 * tasks, first), tables
        ):
            yield settings | shared | {"tables": table}
    elif "4" in ranks[groups[-1].end :]:  # the tasks' gates come last
        for shared in experts("experts", "share_0_expert", 2 * tasks, first.norms, first):
            yield settings | shared | {"tables": "task"}
    else:
        settings |= {"mixture": "ple", "ple.levels": len(groups) // (tasks + 1)}
        for shared in experts("experts", "0_shared_expert", 0, first.norms, first):
            for of_a_task in experts("ple.own", "0_task_0_expert", first.end, groups[1].norms, groups[1]):
                yield settings | shared | of_a_task


def _may_be(programs: bytes, scope: str, kind: str) -> bool:
    """Returns whether an expert's operations are those of a built-in kind. Another may have weights of its shapes."""
    operations = b" ".join(re.findall(rb"/mixture/%s/([ -~]+)" % scope.encode(), programs))
    return not _names_operations(programs) or all(name in operations for name in _OPERATIONS[kind])


def _experts(shapes: list[Shape], output_widths: list[int]) -> Iterator[tuple[list[str], Settings]]:
    """Yields each way to divide the weights among built-in experts with these outputs: their kinds and sizes."""
    if not output_widths:
        if not shapes:
            yield [], {}
        return
    for end in range(1, len(shapes) + 1):
        for kind, sizes in _expert(shapes[:end], output_widths[0]):
            for other_kinds, other_sizes in _experts(shapes[end:], output_widths[1:]):
                yield [kind, *other_kinds], sizes | other_sizes


def _expert(shapes: list[Shape], output_width: int) -> Iterator[tuple[str, Settings]]:
    ranks = _ranks(shapes)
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
