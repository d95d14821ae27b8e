"""Which ids are known ones in another spelling, which are new, and which cannot be told."""

import random
import string
import uuid

import numpy as np
import pyarrow as pa
import pytest

from hetero_mmoe.data import ids
from hetero_mmoe.data.id_matching import KnownColumn, _keep_rules, match_ids
from hetero_mmoe.data.spelling import Spelling, in_case, merge_spellings, plain_number
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.cells import BadCell, as_id

PLAIN = [str(number) for number in range(1, 31)]
PADDED = [text.zfill(4) for text in PLAIN]
THOUSANDS = [str(number) for number in range(999, 1030)]
UNEVEN = ["0" + text for text in PLAIN]  # zeros, but no one width
UUIDS = [str(uuid.UUID(int=random.Random(seed).getrandbits(128))) for seed in range(30)]
BASE_62 = ["".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=6)) for seed in range(200)]


def known(texts, is_user=False, recorded=True, named=False):
    return KnownColumn(
        np.unique(ids.fingerprint(pa.array(texts))),
        Spelling.of(texts) if recorded else None,
        is_user,
        lambda: texts if named else [],
    )


def read(texts, column):
    renames = match_ids(texts, column, "new.csv", "training", "say so").renames
    return [renames.get(text, text) for text in texts]


CHANGES = {
    "lost zeros": (PADDED, PLAIN),
    "gained zeros": (PLAIN, PADDED),
    "another width": (PADDED, [text.zfill(9) for text in PLAIN]),
    "upper case": (UUIDS, [text.upper() for text in UUIDS]),
    "lower case": ([f"SKU-{text}" for text in PLAIN], [f"sku-{text}" for text in PLAIN]),
    "title case": (["New York", "Oslo", "Rome"], ["NEW YORK", "OSLO", "ROME"]),
    "commas": (THOUSANDS, [f"{int(text):,}" for text in THOUSANDS]),
    "spaces": (THOUSANDS, [f"{int(text):,}".replace(",", " ") for text in THOUSANDS]),
    "lost commas": ([f"{int(text):,}" for text in THOUSANDS], THOUSANDS),
    "a spreadsheet's marks": (PADDED, [f'="{text}"' for text in PADDED]),
    "uneven widths": (UNEVEN, PLAIN),
    "half of the rows": (PADDED, PADDED[:15] + PLAIN[15:]),
}


@pytest.mark.parametrize("is_user", [False, True])
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_spelling_is_matched(change, recorded, is_user):
    trained, new = CHANGES[change]
    assert read(new, known(trained, is_user, recorded)) == trained


@pytest.mark.parametrize("change", sorted(CHANGES.keys() - {"uneven widths", "lost commas"}))
def test_a_request_is_matched_id_by_id(change):
    trained, new = CHANGES[change]
    column = known(trained, is_user=True)
    assert [column.respell(pa.array([text, None])).to_pylist() for text in new] == [[text, None] for text in trained]


def test_a_mix_of_cases_is_restored_from_the_names():
    assert read([text.lower() for text in BASE_62], known(BASE_62, named=True)) == BASE_62


def test_new_ids_follow_the_change_that_known_ones_show():
    assert read(["7", "99"], known(PADDED)) == ["0007", "0099"]
    assert read(["98", "99"], known(PADDED)) == ["98", "99"]
    assert read(["NEW"], known(["old"])) == ["NEW"]


@pytest.mark.parametrize(
    ("trained", "new"),
    [
        (["007", "7", "8"], ["7", "007", "08"]),
        (PADDED, [*PADDED, "7"]),
        (PLAIN, [*PLAIN[10:], "007"]),
        ([*PLAIN[:11], *PLAIN[12:], "012"], ["12"]),
        ([*map(str, range(100, 200)), "012"], ["12", "100"]),
        (BASE_62, [text.swapcase() for text in BASE_62]),
        (BASE_62, [BASE_62[0].lower()]),
        (list(string.ascii_lowercase), ["A", "B", "C", "D"]),
    ],
)
@pytest.mark.parametrize("recorded", [False, True])
def test_a_new_user_stays_new(trained, new, recorded):
    assert read(new, known(trained, True, recorded, named=True)) == new


@pytest.mark.parametrize(
    ("trained", "new"), [(["012", "100", "101"], "12"), (["007", "7"], "07"), (BASE_62, BASE_62[0].lower())]
)
def test_a_new_user_stays_new_in_a_request(trained, new):
    assert known(trained, is_user=True).respell(pa.array([new])).to_pylist() == [new]


@pytest.mark.parametrize(
    ("trained", "new", "is_user", "message"),
    [
        (["007", "07", "8"], ["7"], False, "'7' could be '007' or '07'"),
        ([*PADDED, "7"], PLAIN, False, "lost the leading zeros.*'7' could be '7' or '0007'"),
        (PADDED, PADDED + PLAIN, True, "lost the leading zeros.*both spellings"),
        ([*PLAIN, "031", "032", "033"], [*PLAIN, "31", "32", "33"], True, "lost the leading zeros.*new users"),
        (THOUSANDS, ["1.001", "1.002"], False, "thousands separators.*1.000 cannot be told from 1"),
        (["aB", "Ab"], ["ab"], False, "letter case.*could be 'Ab' or 'aB'"),
    ],
)
def test_a_guess_is_refused_by_name(trained, new, is_user, message):
    with pytest.raises(InputError, match=f"new.csv: .*{message}.*say so"):
        read(new, known(trained, is_user, named=True))


def test_without_the_users_ids_their_spelling_is_enough():
    column = KnownColumn(None, Spelling.of(PADDED + UUIDS), is_user=True)
    texts = pa.array(["17", "0", "12345", UUIDS[0].upper(), "aB"])
    assert column.respell(texts).to_pylist() == ["0017", "0", "12345", UUIDS[0], "aB"]


def test_spellings_merge_as_their_ids_do():
    parts = [PLAIN, PADDED, UUIDS, ["1,234", "Oslo"], []]
    assert merge_spellings(map(Spelling.of, parts)) == Spelling.of([text for part in parts for text in part])


@pytest.mark.parametrize("text", ["1.08775E+11", "1.08775E+08", "1.09E+08", "1.08775e+11", "1.087750e+08"])
def test_a_rounded_id_is_refused(text):
    with pytest.raises(BadCell) as bad:
        as_id(pa.array(["7.0", None, text]))
    assert bad.value.row == 2
    assert "rounded" in bad.value.problem


def test_an_exponent_that_lost_nothing_is_read():
    texts = pa.array(["1e+05", "1.2e+07", "1.08775E+05", "1.08775015E8", "123.0", None])
    assert as_id(texts).to_pylist() == ["100000", "12000000", "108775", "108775015", "123", None]


EMAILS = [f"guest{text}@mail.com" for text in PLAIN]


@pytest.mark.parametrize(
    ("trained", "written", "meant"),
    [
        (EMAILS, "Guest1@mail.com", "guest1@mail.com"),
        (EMAILS, "A.New.Guest@Mail.com", "a.new.guest@mail.com"),
        (["ann", "mcdonald"], "McDonald", "mcdonald"),
        (["ann", "mcdonald"], "Bob", "bob"),
        (["USER_1", "USER_2"], "User_1", "USER_1"),
        (["Ann", "Zoë"], "zoË", "Zoë"),
        (["0000", *PADDED], "0", "0000"),
        (["0", *PADDED], "0", "0"),
        (["0", *PLAIN], "000", "0"),
        (EMAILS, "aB3xY9", "aB3xY9"),
        (UUIDS, "AB", "AB"),
        (list(string.ascii_lowercase), "aB", "aB"),
        (BASE_62, BASE_62[0].swapcase(), BASE_62[0].swapcase()),
        (BASE_62, BASE_62[0].upper(), BASE_62[0].upper()),
    ],
)
def test_an_export_takes_a_user_for_the_same_one_as_its_workdir(trained, written, meant):
    for column in (known(trained, is_user=True), KnownColumn(None, Spelling.of(trained), is_user=True)):
        assert column.respell(pa.array([written])).to_pylist() == [meant]


@pytest.mark.parametrize("width", [None, 1, 4])
@pytest.mark.parametrize("case", [None, "lower", "upper", "title"])
def test_the_quick_look_at_a_requests_ids_misses_none_that_breaks_a_rule(width, case):
    texts = [
        "0",
        "7",
        "007",
        "0007",
        "00007",
        "12345",
        "1,234",
        "'0012",
        '="12"',
        "ab",
        "Ab",
        "AB",
        "a b",
        "s-1",
        "1-2",
    ]
    for text in texts:
        number = plain_number(text)
        if number is not None:
            is_regular = not width or number.zfill(width) == text
        else:
            is_regular = not case or in_case(text, case) == text
        for others in ([], ["1234"]):
            assert is_regular or not _keep_rules([*others, text, *others], width, case)
    assert _keep_rules(["1234", "98765"], width, case)
