"""A manifest's further columns, however they were typed."""

import re
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from medisent import MedisentError
from medisent.data.manifests.attributes import cell, describe, moment
from medisent.data.manifests.manifest import Row, read_manifest
from medisent.data.manifests.numbers import as_number


def rows(*cells):
    return [
        Row(str(n), str(n), Path(), attributes={"x": str(value)}) for n, value in enumerate(cells)
    ]


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_reads_with_a_point_or_a_comma(number):
    assume(not re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", repr(number)))
    assert as_number(repr(number)) == as_number(f" {number!r} ".replace(".", ",")) == number


@pytest.mark.parametrize(
    ("other", "expected"), [("980.5", 1250), ("980,5", 1.25), ("1,000,000", 1250), ("980", None)]
)
def test_a_comma_before_three_digits_is_settled_by_its_column(tmp_path, other, expected):
    (tmp_path / "m.csv").write_text(f"subject;image;x\na;a.nii;1,250\nb;b.nii;{other}")
    typed = cell(read_manifest(tmp_path / "m.csv")[0], "x")
    if expected:
        assert as_number(typed) == expected
    else:
        with pytest.raises(MedisentError, match=r"may be 1250 or 1\.250"):
            as_number(typed)


def test_spellings_of_one_category_are_one_level():
    typed = rows("DCM", "dcm", "nor", "N/A", "")
    about = describe("x", typed)
    assert about.levels == ("DCM", "nor")
    assert [about.shown(about.parse(cell(row, "x"))) for row in typed] == [
        "DCM",
        "DCM",
        "nor",
        None,
        None,
    ]
    assert describe("x", rows(10, "2.0", "2", "1,0")).levels == ("1", "2", "10")


def test_many_or_broken_numbers_are_no_categories():
    assert {describe("x", table).kind for table in (rows(*range(13)), rows(1, 2.5))} == {"number"}
    with pytest.raises(MedisentError, match="'7O' is no number"):
        describe("x", rows(*range(20), "7O"))
    with pytest.raises(MedisentError, match="'#VALUE!' is no number"):
        describe("x", rows(70.5, 82, "#VALUE!"))
    with pytest.raises(MedisentError, match="'040Y' has a unit"):
        describe("x", rows(*(f"0{age}Y" for age in range(40, 60))))
    assert describe("x", rows("1.5T", "3T")).kind == "category"


def test_dates_give_an_order_only_as_iso():
    early, late, unclear = rows("2023-12-31", "2024-01-02", "01/02/2024")
    assert moment(late, "x") - moment(early, "x") == 2
    with pytest.raises(MedisentError, match="no order in time"):
        moment(unclear, "x")
