"""Writes a trained model as jax.export functions for CPU, CUDA and TPU, with its featurisation."""

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files, outputs

EXAMPLE = "export --workdir=runs/first --output=runs/first-export"
REQUIRED = ("workdir", "output")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The folder that `train` wrote.", flag_values=values)
    flags.DEFINE_string("output", None, "A new folder for the export.", flag_values=values)
    settings.define_tables(values)


def run(values: flags.FlagValues) -> None:
    import jax

    from hetero_mmoe.serving.export import is_export
    from hetero_mmoe.serving.export.side_tables import describe_personal_data
    from hetero_mmoe.serving.export.writer import write_export
    from hetero_mmoe.serving.loading import open_server

    jax.config.update("jax_platforms", "cpu")  # or full attention might take a kernel that only GPUs have
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or the artifacts would name this machine's files
    workdir = files.expand_path(values.workdir)
    output = files.expand_path(values.output)
    if is_export(workdir):
        raise InputError(f"{values.workdir} is an export already. Name the folder that `train` wrote.")
    outputs.check_folder(output)
    server = open_server(workdir, settings.tables(values), print)
    write_export(server, output)
    size = sum(file.stat().st_size for file in output.rglob("*") if file.is_file())
    print(f"Wrote {output} ({size / 1e6:,.1f} MB). Open it with hetero_mmoe.serving.load.")
    for line in describe_personal_data(server.featuriser):
        print(line)
