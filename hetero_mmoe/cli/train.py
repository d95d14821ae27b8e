"""Trains a model, and prints its metrics. Run again, or with --workdir alone, it resumes."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files

if TYPE_CHECKING:
    from hetero_mmoe.config import Config
    from hetero_mmoe.data.store import Store
    from hetero_mmoe.warm_start.start import WarmStart

EXAMPLE = "train --workdir=runs/first --config.model.attention=mha"
REQUIRED = ("workdir",)


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The folder for checkpoints, logs and metrics.json.", flag_values=values)
    text = "A workdir whose model, settings and users' events this run starts from. It is not changed."
    flags.DEFINE_string("init_from", None, text, flag_values=values)
    text = "With --init_from: a table with the user column. Those users are erased from both logs."
    flags.DEFINE_string("forget", None, text, flag_values=values)
    text = "With --init_from: trains even if the new labels seem broken, as judged by the starting model."
    flags.DEFINE_bool("insist", False, text, flag_values=values)
    settings.define_data(values, "simulator")
    values["data"].help += " A resumed run keeps its data."
    settings.define_config(values)
    text = "For a run of several processes: HOST:PORT of process 0, or `auto` to let JAX detect the cluster."
    flags.DEFINE_string("coordinator", None, text, flag_values=values)
    text = "With --coordinator: the number of processes."
    flags.DEFINE_integer("processes", None, text, lower_bound=1, flag_values=values)
    text = "With --coordinator: the index of this process, from 0."
    flags.DEFINE_integer("process_id", None, text, lower_bound=0, flag_values=values)


def run(values: flags.FlagValues) -> None:
    from hetero_mmoe.storage.workdir import check_usable, holds_run, resolve_for_workdir

    workdir = files.expand_path(values.workdir)
    given = settings.read_given_keys(values)
    start = _open_start(values, workdir)
    config = start.config(given) if start and not holds_run(workdir) else resolve_for_workdir(workdir, given)
    _check_cluster(values, config.train.parallel)
    check_usable(workdir, config)
    for key in settings.overrides(values):
        if key.startswith("simulator.") and values.data != "simulator" and not holds_run(workdir):
            raise InputError(f"{key} can have no effect, since --data is not the simulator. Leave out this key.")

    from hetero_mmoe.devices import cluster, runtime

    runtime.set_up()
    if values.coordinator:
        cluster.join(None if values.coordinator == "auto" else values.coordinator, values.processes, values.process_id)
    stores: list[Store] = []  # only the leader loads one
    cluster.run_on_leader(lambda: stores.append(_load_data(values, config, workdir, start)))
    store = stores[0] if stores else None

    from hetero_mmoe.training.loop import train

    results = train(config, store, workdir, start)
    _show_results(results, config, store, workdir)


def _resumes_with_saved_data(values: flags.FlagValues, workdir: Path) -> bool:
    from hetero_mmoe.storage.workdir import holds_run

    return holds_run(workdir) and not values["data"].present and not values.data_dir


def _open_start(values: flags.FlagValues, workdir: Path) -> "WarmStart | None":
    """Returns the warm start that the flags ask for, or that the run which is resumed began as."""
    from hetero_mmoe.storage.workdir import find_starting_model, holds_run

    has_saved_data = _resumes_with_saved_data(values, workdir)
    init_from = values.init_from
    if not init_from and has_saved_data:
        recorded = find_starting_model(workdir)
        init_from = recorded if recorded and holds_run(recorded) else None  # training says that it is gone
    if not init_from:
        if values.forget is not None or values.insist:
            raise InputError(
                "--forget and --insist need --init_from. Without it, training reads only the log of --data."
            )
        return None
    if not (values["data"].present or has_saved_data):
        raise InputError("--init_from needs --data: the description of the new log.")

    from hetero_mmoe.warm_start.start import WarmStart

    start = WarmStart(init_from, values.forget, values.insist)
    start.check_apart(workdir)
    return start


def _load_data(values: flags.FlagValues, config: "Config", workdir: Path, start: "WarmStart | None") -> "Store":
    from hetero_mmoe import datasets
    from hetero_mmoe.cli import display
    from hetero_mmoe.storage.workdir import list_fields, open_saved_store

    earlier = start.earlier if start else None
    if _resumes_with_saved_data(values, workdir):
        store = open_saved_store(workdir)
        if earlier and earlier.model != store.manifest.get("earlier_model"):
            raise InputError(
                f"{workdir} did not begin from that model as it is now, or it began with --forget. "
                "Resume it with the --init_from and --forget that it began with."
            )
    else:
        store = datasets.load(values.data, settings.path(values.data_dir), config.simulator, earlier=earlier)
    display.print_summary(store, config, list_fields(workdir))
    if start and values.forget is not None:
        _say_who_is_erased(store.manifest["carried"], values.init_from or str(start.workdir.path))
    return store


def _show_results(results: dict[str, Any], config: "Config", store: "Store | None", workdir: Path) -> None:
    from hetero_mmoe.cli import display

    display.print_metrics(results)
    for name, weight in config.train.task_weights.items():
        if not weight:
            print(f"Task {name!r} has weight 0 and was not trained, so its metrics mean nothing.")
    if config.data.select.k:
        print(f"The selected fields, with their scores, are in {workdir / 'selection.json'}.")
    best_step = results["train"]["best_step"]
    if best_step == 0:
        print("The starting model validated best, and is kept whole. Its histories and side tables are the new ones.")
        if store is not None and store.description.time:
            print("The next warm start gets these rows too.")
    speed = results["train"]["rows_per_s"]
    print(f"Trained at {speed:,.0f} rows/s. The model of step {best_step:,} and metrics.json are in {workdir}.")


def _say_who_is_erased(counts: dict[str, int], old_workdir: str) -> None:
    print(f"Erased {counts['erased_users']:,} of the {counts['listed_users']:,} listed users.")
    if counts["erased_users"] < counts["listed_users"]:
        print("Warning: neither log has the others. If that is a surprise, check how the list spells their ids.")
    print(
        "The new workdir keeps what the weights and fitted statistics have learned from them, and a hash of each id, "
        f"which keeps their old rows out of later warm starts. Their rows are still in {old_workdir} and older "
        "workdirs, in the cache (`cache --clear`), in a service's database (POST /forget) and in your own files."
    )


def _is_address(text: str) -> bool:
    host, _, port = text.rpartition(":")
    return bool(host) and port.isdecimal() and 0 < int(port) < 2**16


def _check_cluster(values: flags.FlagValues, parallel: str) -> None:
    if values.coordinator is None:
        if values.processes is not None or values.process_id is not None:
            raise InputError("--processes and --process_id need --coordinator=HOST:PORT.")
    elif parallel != "mesh":
        raise InputError("--coordinator needs --config.train.parallel=mesh.")
    elif values.coordinator != "auto" and not _is_address(values.coordinator):
        raise InputError(f"--coordinator={values.coordinator} must be HOST:PORT or `auto`.")
    elif values.processes and values.process_id and values.process_id >= values.processes:
        raise InputError(f"--process_id must be below --processes ({values.processes}).")
