"""Whatever a user does to a results folder, and in whatever order, nothing is lost or stale."""

import html
import io
import re
import shutil
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from medisent.cli.main import main
from tests.helpers import blob, read_rows, save
from tests.results.edits import edit_mask, rewrite_table

#: Names that clash, that a spreadsheet turns into one number, and that it would run as a formula.
PATHS = "a/cine.nii.gz", "b/cine.nii.gz", "a/001.nii.gz", "b/01.nii.gz", "b/1e0.nii", "a/-x.nii"
CELLS = "-12.5", "007", "=1+1", 'seen; "twice", Zoë', "95,5"
AFFINE, VOXEL_ML, CLASSES = np.diag([1.5, 1.5, 6, 1]), 0.0135, {"myo": 1, "lv": 2}
paths, picks = st.sampled_from(PATHS), st.integers(0, 99)


def voxels_of(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path)).T


class User(RuleBasedStateMachine):
    """Keeps its own account of the scans, the edits and the cells, and reads no record."""

    def __init__(self, run):
        super().__init__()
        self.run, self.root, self.drawn = run, Path(tempfile.mkdtemp()), 0
        self.out = self.root / "out"
        self.at, self.failed = {}, set()  # the seed of the scan at each path; paths that failed
        self.names = {}  # each segmented seed's case
        self.segmented, self.edited, self.refused, self.cells = set(), {}, set(), {}

    def teardown(self):
        shutil.rmtree(self.root)

    def command(self, *words):
        with redirect_stderr(io.StringIO()), pytest.raises(SystemExit):
            main(list(map(str, words)))
        self.check()

    @initialize(first=st.lists(paths, min_size=2, max_size=3, unique=True))
    def start(self, first):
        for path in PATHS:
            self.export_a_scan(path, is_broken=False)
        self.segment(first, overwrite=False, is_other_model=False, is_heart=False)

    @rule(path=paths, is_broken=st.booleans())
    def export_a_scan(self, path, is_broken):
        """Another person's scan, or a damaged file, takes the place of what is at a path."""
        self.drawn += 1
        file = save(self.root / "in" / path, blob(self.drawn)[0], AFFINE)
        if is_broken:
            file.write_bytes(file.read_bytes()[:600])
        self.at[path] = None if is_broken else self.drawn

    @rule(
        chosen=st.lists(paths, min_size=1, max_size=3, unique=True),
        overwrite=st.booleans(),
        is_other_model=st.booleans(),
        is_heart=st.booleans(),
    )
    def segment(self, chosen, overwrite, is_other_model, is_heart):
        self.failed = (self.failed - set(chosen)) | {p for p in chosen if self.at[p] is None}
        self.segmented |= {self.at[path] for path in chosen} - {None}
        self.command(
            *("segment", *(self.root / "in" / path for path in chosen), "-o", self.out),
            *("--model", self.run, "--seg-nrrd", *["--overwrite"] * overwrite),
            *("--set", f"model.flips={is_other_model}", "--set", f"model.cardiac={is_heart}"),
        )

    @rule(pick=picks, by_file=st.booleans())
    def measure(self, pick, by_file):
        self.command("measure", self.out / f"{self.pick(pick)}.nii.gz" if by_file else self.out)

    @rule(
        pick=picks, ending=st.sampled_from([".nii.gz", ".nii", ".seg.nrrd"]), row=st.integers(9, 19)
    )
    def edit(self, pick, ending, row):
        """A user goes on in the file that holds their correction, and mends a wrong value there."""
        name = self.pick(pick)
        file = self.edited[name][0] if name in self.edited else self.out / f"{name}{ending}"
        opened = file if file.exists() else self.out / f"{name}.nii.gz"

        def change(array):
            array[array > 2] = 0
            array[:, row] = 0
            array[0, row] = 1

        edit_mask(opened, change, file)
        self.edited[name] = file, file.read_bytes()
        self.refused.discard(name)

    @precondition(lambda self: self.edited)
    @rule(pick=picks)
    def paint_a_value_that_is_no_class(self, pick):
        name = sorted(self.edited)[pick % len(self.edited)]
        edit_mask(file := self.edited[name][0], lambda array: array[1, 1].fill(9))
        self.edited[name] = file, file.read_bytes()
        self.refused.add(name)

    @rule(
        pick=picks,
        heading=st.sampled_from(["My Note", "Volume (mL)", "QC"]),
        text=st.sampled_from(CELLS),
        like_excel=st.booleans(),
    )
    def type_a_cell(self, pick, heading, text, like_excel):
        """A spreadsheet rewrites every cell, the user's own too, and may sort the rows."""
        table, (name, (case_id, _)) = self.out / "volumes.csv", self.pick_row(pick)

        def change(rows):
            for row in rows:
                if (row["case_id"], row["class"]) == (case_id, "lv"):
                    row[heading] = text
            return rows[::-1] if like_excel else rows

        self.cells[name, heading] = text
        rewrite_table(table, change, like_excel=like_excel)
        if like_excel:
            respelt = {"-12.5": "-12,5", "007": "7"}
            self.cells = {key: respelt.get(cell, cell) for key, cell in self.cells.items()}

    def pick(self, number):
        return self.pick_row(number)[0]

    def pick_row(self, number):
        return sorted(self.listed.items())[number % len(self.listed)]

    def check(self):
        for file, content in self.edited.values():
            assert file.read_bytes() == content
        rows = read_rows(self.out / "volumes.csv")
        by_case = {(row["case"].removeprefix("'"), row["class"]): row for row in rows}
        self.listed = {name: (row["case_id"], row) for (name, _), row in by_case.items()}
        assert len(rows) == len(by_case) == len(CLASSES) * len(self.segmented)
        scans = {seed: blob(seed)[0] for seed in self.segmented}
        for name in self.listed:
            copy = np.asarray(nib.load(self.out / f"images/{name}_image.nii.gz").dataobj)
            (seed,) = [seed for seed, scan in scans.items() if np.array_equal(scan, copy)]
            assert self.names.setdefault(seed, name) == name
            self.check_numbers(name, scans[seed], by_case)
        for (name, heading), text in self.cells.items():
            assert by_case[name, "lv"][heading] == "'" * text.startswith("=") + text
        index = html.unescape((self.out / "index.html").read_text())
        assert len(re.findall(r'"notice">\S+ failed: ', index)) == len(self.failed) + len(
            self.refused
        )
        assert set(re.findall(r'\.html">(.*?)</a>', index)) == self.listed.keys() - self.refused
        if (measures := self.out / "measures.csv").exists():
            for row in read_rows(measures):
                found, expected = (
                    row["lv_ml"],
                    by_case[row["case"].removeprefix("'"), "lv"]["volume_ml"],
                )
                assert float(found or 0) == pytest.approx(float(expected or 0), abs=1e-3)

    def check_numbers(self, name, scan, by_case):
        file = self.edited[name][0] if name in self.edited else self.out / f"{name}.nii.gz"
        mask = voxels_of(file)
        for label, value in CLASSES.items():
            row, inside = by_case[name, label], scan[mask == value]
            if name in self.refused:
                assert row["volume_ml"] == row["voxels"] == row["expected_dice"] == ""
                continue
            found = [float(row[key]) for key in ("volume_ml", "mean_intensity", "sd_intensity")]
            assert found == pytest.approx(
                [inside.size * VOXEL_ML, inside.mean(), inside.std()], abs=1e-3
            )
            is_edited = name in self.edited
            assert (row["corrected"] == "yes", not row["expected_dice"]) == (is_edited, is_edited)
        if name not in self.refused:
            np.testing.assert_array_equal(voxels_of(self.out / f"{name}.seg.nrrd"), mask)


def test_after_any_sequence_nothing_is_lost_and_every_number_is_the_masks(run):
    run_state_machine_as_test(
        lambda: User(run), settings=settings(max_examples=12, stateful_step_count=14)
    )
