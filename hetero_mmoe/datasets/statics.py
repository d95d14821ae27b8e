"""Statics 2011 as DKVMN's repository has it, turned into the tables of descriptions/statics.yaml."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hetero_mmoe.errors import InputError

_VALIDATION_STRIDE = 5


def convert(source: Path, folder: Path) -> None:
    """Writes a table of answers for each split. The test students are DKVMN's, and every fifth other one validates."""
    training = _read_students(source / "STATICS_train.csv", first_student=0)
    test = _read_students(source / "STATICS_test.csv", first_student=len(training))
    splits = {
        "train": [student for number, student in enumerate(training) if number % _VALIDATION_STRIDE],
        "valid": training[::_VALIDATION_STRIDE],
        "test": test,
    }
    for name, students in splits.items():
        if not students:
            raise InputError(f"{source} has too few students to fill the {name} split.")
        pq.write_table(pa.concat_tables(students), folder / f"{name}.parquet")


def _read_students(path: Path, first_student: int) -> list[pa.Table]:
    """Returns each student's answers. The file has three lines for one: a count, the questions, and 1 where correct."""
    try:
        lines = path.read_text(encoding="utf-8").split()
        students: list[pa.Table] = []
        for questions, answers in zip(lines[1::3], lines[2::3], strict=True):
            question_ids = _parse_numbers(questions)
            columns = {
                "student": np.full(len(question_ids), first_student + len(students)),
                "step": np.arange(len(question_ids)),
                "question": question_ids,
                "correct": _parse_numbers(answers),
            }
            students.append(pa.table(columns))
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"{path} is not as DKVMN publishes it, with three lines for a student ({error}).") from None
    return students


def _parse_numbers(line: str) -> list[int]:
    return [int(cell) for cell in line.strip(",").split(",")]
