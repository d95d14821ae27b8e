import pytest

from hetero_mmoe.config import resolve
from hetero_mmoe.training.step_schedule import StepSchedule


def step_schedule(epoch, restarting=True, **settings):
    return StepSchedule(resolve({"train": settings}).train, epoch, restarting)


def steps(table, *questions):
    return [step for step in range(1, table.last_step + 1) if all(question(step) for question in questions)]


@pytest.mark.parametrize(
    ("epoch", "settings", "last"), [(500, {}, 2000), (30, {}, 1020), (30, {"epochs": 2}, 60), (30, {"steps": 7}, 7)]
)
def test_the_length_of_a_run(epoch, settings, last):
    assert step_schedule(epoch, **settings).last_step == last


def test_after_tables_restart_only_an_epochs_end_uses_up_patience():
    table = step_schedule(25, epochs=3, eval_every=10)
    assert steps(table, table.restarts_tables) == [25, 50, 75]
    assert steps(table, table.validates) == [10, 20, 25, 30, 40, 50, 60, 70, 75]
    assert steps(table, table.validates, table.counts_for_patience) == [10, 20, 25, 50, 75]


@pytest.mark.parametrize("restarting", [True, False])
@pytest.mark.parametrize(
    ("settings", "due"), [({"steps": 41}, [40, 41]), ({"steps": 140, "eval_every": 70}, [60, 70, 140])]
)
def test_the_last_whole_epoch_is_validated_before_a_step_inside_the_next(restarting, settings, due):
    table = step_schedule(20, restarting, **settings)
    assert steps(table, table.validates) == due
    assert table.next_pause(due[0] - 1) == due[0]


def test_without_restarts_every_validation_counts():
    table = step_schedule(25, restarting=False, epochs=2, eval_every=15)
    assert steps(table, table.restarts_tables) == []
    assert steps(table, table.validates, table.counts_for_patience) == [15, 30, 45, 50]


def test_pauses_skip_nothing_that_is_due():
    table, pauses = step_schedule(25, epochs=3, eval_every=31, checkpoint_every=17, log_every=1000), [0]
    while pauses[-1] < table.last_step:
        pauses.append(table.next_pause(pauses[-1]))
    assert pauses[1:] == sorted({*steps(table, table.saves), *steps(table, table.restarts_tables)})
