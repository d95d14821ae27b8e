import pytest

from hetero_mmoe.table_writer import without_formula


@pytest.mark.parametrize("text", ["=1+1", " =A1", "\t@SUM(A1)", "+ sequence", "-1+1", "-1\n=A1"])
def test_what_a_spreadsheet_would_run_gets_an_apostrophe(text):
    assert without_formula(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "a=b", "-17", "+4.5", "007"])
def test_other_text_and_signed_numbers_stay(text):
    assert without_formula(text) == text
