"""Writes an experiment's tables and figures beside its results.json."""

import re
from pathlib import Path

from hetero_mmoe import files, page
from hetero_mmoe.errors import InputError
from hetero_mmoe.studies import formats
from hetero_mmoe.studies.figures import figures
from hetero_mmoe.studies.results import FORMAT_VERSION, NAME
from hetero_mmoe.studies.tables import tables

_PREAMBLE = "% Needs \\usepackage{booktabs,adjustbox}\n"
_HEADER = r"(task,)?variant,"  # how each of our CSV files starts
_OUTPUTS = [f"{name}.csv" for name in ("primary", "auc", "logloss", "selections", "experts", "items")]
_OUTPUTS += [f"{name}.{suffix}" for name in ("differences", "cost", "curves") for suffix in ("png", "pdf")]


def check_outputs(folder: Path) -> None:
    """Refuses a folder in which a file of the user's, such as a side table `items.csv`, has an output's name."""
    found = [folder / name for name in (*_OUTPUTS, "tables.md", "tables.tex") if (folder / name).exists()]
    own = [path for path in found if path.suffix == ".csv" and re.match(_HEADER, files.first_line(path))]
    for path in found:
        if path not in own and (path.suffix == ".csv" or not (own or (folder / NAME).exists())):
            raise InputError(
                f"{path} is not as `ablate` writes it, and would be lost. Move it, or use a new --workdir."
            )


def write_outputs(folder: Path) -> list[formats.Table]:
    results = files.read_versioned(folder / NAME, FORMAT_VERSION)
    check_outputs(folder)
    with page.styled():
        try:
            found, drawn = tables(results), dict(figures(results))
            texts = {f"{table.name}.csv": formats.spreadsheet(table) for table in found}
            pictures = [f"![{name}]({name}.png)\n" for name in drawn]
            texts["tables.md"] = "\n".join([*map(formats.markdown, found), *pictures])
            texts["tables.tex"] = "\n".join([_PREAMBLE, *map(formats.latex, found)])
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{folder / NAME} is damaged ({error!r}). With --config, it is written again.") from None
        for stale in (name for name in _OUTPUTS if name not in texts and Path(name).stem not in drawn):
            files.remove(folder / stale)
        for name, text in texts.items():
            files.write_text(folder / name, text)
        for name, figure in drawn.items():
            for suffix, options in {"png": {"dpi": 110}, "pdf": {"metadata": {"CreationDate": None}}}.items():
                with files.atomic(folder / f"{name}.{suffix}") as partial:
                    figure.savefig(partial, **options)  # type: ignore[arg-type]
    return found
