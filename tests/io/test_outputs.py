import errno
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medisent import MedisentError
from medisent.io.atomic import write_text
from medisent.io.names import unique_names
from medisent.io.tables import read_table, write_csv


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_text(tmp_path / "a.txt", "old")
    monkeypatch.setattr(os, "fsync", full)
    for name in ("a.txt", "b.txt"):
        with pytest.raises(MedisentError, match=f"{name}.*No space left"):
            write_text(tmp_path / name, "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "old")]


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "A", "a_2", "x_a"]), st.sampled_from(["x", "y", "y/x"]))
    )
)
def test_no_two_outputs_share_a_name(wanted):
    names = unique_names([(name, Path(folder, name)) for name, folder in wanted], taken=["a"])
    assert len({"a", *map(str.lower, names)}) == len(wanted) + 1


def test_formulas_are_defused_in_a_csv_and_come_back_as_typed(tmp_path):
    write_csv(tmp_path / "a.csv", ["subject", "score"], [["=1+1", -0.5]])
    assert (tmp_path / "a.csv").read_text() == "subject,score\n'=1+1,-0.5\n"
    assert read_table(tmp_path / "a.csv", required=["subject"]).rows[2]["subject"] == "=1+1"
