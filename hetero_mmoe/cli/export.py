"""Writes a trained ranker as jax.export functions for CPU, CUDA and TPU, with its featurisation."""

from absl import flags

from hetero_mmoe import files, outputs

EXAMPLE = "export --workdir=runs/first --output=runs/first-export"
REQUIRED = ("workdir", "output")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The folder that `train` wrote.", flag_values=values)
    flags.DEFINE_string("output", None, "A new folder.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    import jax

    from hetero_mmoe.inference.export import write_export
    from hetero_mmoe.inference.live import open_live

    jax.config.update("jax_platforms", "cpu")  # or full attention might take a kernel that only GPUs have
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or the artifacts would name this machine's files
    outputs.check_folder(output := files.expanded(values.output))
    write_export(*open_live(files.expanded(values.workdir)), output)
    size = sum(file.stat().st_size for file in output.iterdir())
    print(f"Wrote {output} ({size / 1e6:,.1f} MB). Open it with hetero_mmoe.serving.load.")
