"""Shows what the cache holds, or clears it. All of it can be made or fetched again."""

from pathlib import Path

from absl import flags

from hetero_mmoe.storage import files

EXAMPLE = "cache --clear"
REQUIRED = ()
_PARTS = {
    "stores": "Prepared data",
    "compiled": "Compiled programs",
    "downloads": "Downloaded datasets",
    "scratch": "Temporary files",
}


def define(values: flags.FlagValues) -> None:
    text = "Empties the cache, except for data that is being prepared. Trained models do not need it."
    flags.DEFINE_boolean("clear", False, text, flag_values=values)


def run(values: flags.FlagValues) -> None:
    print(f"The cache is {(root := files.find_cache_root())}.")
    for name, what in _PARTS.items():
        before = _megabytes(root / name)
        for entry in (root / name).glob("*") if values.clear else ():
            if entry.is_dir():
                files.remove_unless_locked(entry)
            elif not files.is_lock(entry):
                files.remove(entry)
        was = f", from {before:,.1f} MB" * values.clear
        print(f"  {what + ':':<21}{_megabytes(root / name):>10,.1f} MB{was}")


def _megabytes(folder: Path) -> float:
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
