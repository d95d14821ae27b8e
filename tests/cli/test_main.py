import queue

import pytest

from hetero_mmoe import activity, config_file
from hetero_mmoe.cli.main import COMMANDS, main
from hetero_mmoe.config import resolve
from hetero_mmoe.storage import files
from tests.logs import describe, shown
from tests.runs import ROOT, refusal, run, start


def test_help_lists_each_command_with_its_flags_and_an_example_without_jax_or_arrow():
    sections = run(["--help"], prelude="import sys; sys.modules.update(jax=None, pyarrow=None)").split("\n\n")[1:]
    assert [section.split(":")[0] for section in sections] == list(COMMANDS)
    assert all("Example: hetero-mmoe" in section for section in sections)
    assert ["--input" in section for section in sections] == [
        name in ("predict", "embed", "select") for name in COMMANDS
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train"], "needs --workdir"),
        (["train", "--work_dir=W"], "Did you mean '--workdir'"),
        (["train", "--workdir=W", "extra"], "not a flag"),
        (["train", "--workdir=W", "--config.train.step=3"], "Did you mean 'train.steps'"),
        (["train", "--workdir=W", "--config.model.experts=mlp,dcnn"], "Did you mean 'dcn'"),
        (["train", "--workdir=W", "--config=absent.py"], "not a Python file"),
        (["train", "--workdir=W", "--data=censsus"], "Did you mean 'census'"),
        (["train", "--workdir=W", "--config.simulator.users=99", "--config.train.task_weights.ordr=2"], "mean 'order'"),
        (["evaluate", "--workdir=W"], "not a workdir"),
        (["evaluate", "--workdir=W", "--config.seed=1"], "has no flag --config.seed"),
        (["predict", "--workdir=W", "--input=a.csv", "--output=b.xlsx"], "ends in .csv"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    said = refusal(arguments, capsys)
    assert message in said
    assert said.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_flags_override_a_config_file_which_may_take_an_argument(tmp_path):
    (tmp_path / "c.py").write_text("def get_config(users):\n    return {'simulator': {'users': users, 'stores': 99}}")
    main(["simulate", f"--output={tmp_path}/log", f"--config={tmp_path}/c.py:12", "--config.simulator.stores", "3e1"])
    assert [len((tmp_path / "log" / f"{name}.csv").read_text().splitlines()) for name in ("users", "stores")] == [
        13,
        31,
    ]


def test_an_error_in_a_config_file_names_its_line(tmp_path, capsys):
    (tmp_path / "c.py").write_text("def get_config():\n    return config")
    assert "c.py, line 2: NameError" in refusal(["prepare", f"--config={tmp_path}/c.py"], capsys)


def test_output_that_nobody_reads_ends_the_command_quietly_but_another_broken_pipe_is_an_error(tmp_path):
    errors = tmp_path / "errors"
    process = start(["--help"], prelude=f"import os; os.dup2(os.open({str(errors)!r}, os.O_CREAT | os.O_WRONLY), 2)")
    process.stdout.close()
    assert (process.wait(), errors.read_text()) == (141, "")
    elsewhere = "import hetero_mmoe.cli.main\ndef fail(_): raise BrokenPipeError(32, 'Broken pipe')\n"
    assert "Broken pipe" in run(["--help"], status=2, prelude=f"{elsewhere}hetero_mmoe.cli.main._run = fail")


def test_the_kuairand_experiment_has_latent_attention_and_all_three_experts():
    model = resolve(config_file.read(str(ROOT / "experiments/kuairand.py"))).model
    assert (model.attention, model.blocks > 0, set(model.experts)) == ("mla", True, {"mlp", "dcn", "cin"})


def test_prepare_prints_what_it_found(tmp_path, capsys):
    ads = shown(price=[1, ""] * 10, order=[1] + [0] * 19)
    tasks = {"click": {"label": "click"}, "order": {"label": "order", "given": "click"}}
    data = describe(tmp_path, {"shown": ads}, features={"price": "number"}, tasks=tasks, history={"delay": "0s"})
    main(["prepare", f"--data={data}"])
    said = " ".join(capsys.readouterr().out.split())
    for fact in (
        "impressions 16 2 2",
        "users 1 1 1",
        "click 50.00%",
        "8 / 14 / 15",
        "price 10 (50.0%)",
        "order without click",
    ):
        assert fact in said


def test_the_cache_is_shown_and_cleared_but_for_what_is_in_use_or_not_ours(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HETERO_MMOE_CACHE", str(tmp_path))
    for name in ("stores/old/a", "stores/busy/a", "compiled/a", "scratch/left/a", "notes/a"):
        files.write_text(tmp_path / name, "x" * 10**6)
    main(["cache"])
    assert "2.0 MB" in capsys.readouterr().out
    with files.locked(tmp_path / "stores/busy", wait=False):
        main(["cache", "--clear"])
    assert sorted(path.parent.name for path in tmp_path.rglob("a")) == ["busy", "notes"]


def test_work_that_goes_on_is_named(monkeypatch):
    monkeypatch.setattr(activity, "_PATIENCE", 0)
    monkeypatch.setattr(activity, "print", lambda line, **_: lines.put(line), raising=False)
    lines = queue.Queue()
    with activity.shown(), activity.doing("Outer"):
        with activity.doing("Inner"):
            assert lines.get(timeout=60) == "Inner..."
        assert lines.get(timeout=60) == "Outer..."
