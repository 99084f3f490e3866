"""The results folders in `tests/stored/<release>/results.tar.xz`, as a user left them.

To pin a release, run `python -m tests.results.released FOLDER` with its code installed.
"""

import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import nibabel as nib
import numpy as np

from medisent.cli.main import main
from tests.dicom_files import export, images
from tests.hearts import as_mask, beating, phantom_cine
from tests.helpers import blob, oblique, save, write_rows
from tests.results.edits import erase, rewrite_table

UNET = Path(__file__).parents[1] / "stored/0.1.0/unet.tar.xz"
ANY_ORGAN = "--model", "unet", "--set", "model.cardiac=false"


def command(*words):
    with suppress(SystemExit):
        main(list(words))


def noted(rows):
    return [row | {"My Note": f"seen {row['case']}", "Change": "-12.5"} for row in rows]


def write_hearts():
    """A DICOM cine that is corrected in Slicer's file, and a pair whose ES is corrected."""
    scan = phantom_cine()[0]
    array, affine = scan.array[36:100, 40:104, 1:5] // 16, scan.affine
    export(Path("scans/exam"), images(array[..., [1, 2, 4]], affine))
    rows = [{"subject": "007", "case": "001", "image": "exam", "group": "HCM"}]
    for phase, frame in (("ED", 1), ("ES", 4)):
        save(Path(f"scans/{phase}.nii.gz"), array[..., frame], affine)
        rows.append({"subject": "008", "image": f"{phase}.nii.gz", "phase": phase})
    write_rows(Path("scans/hearts.csv"), rows)
    command("segment", "scans/hearts.csv", "-o", "hearts", "--seg-nrrd", "--dicom-seg")
    erase(Path("hearts/001.ES.seg.nrrd"))
    erase(Path("hearts/ES.nii.gz"))
    command("measure", "hearts")
    rewrite_table(Path("hearts/measures.csv"), noted, like_excel=True)
    as_mask(beating(4)).save(Path("scans/theirs.nii.gz"))
    command("measure", "scans/theirs.nii.gz", "-o", "measured", "--no-report")
    rewrite_table(Path("measured/measures.csv"), noted)


def write_organs():
    """`001` is untouched. ITK and nibabel correct `002` and `003`, and Slicer `004`."""
    for seed in range(1, 5):
        save(Path(f"scans/organs/00{seed}.nii.gz"), blob(seed)[0], oblique((1.5, 1.5, 6.0)))
    command("segment", "scans/organs", "-o", "organs", *ANY_ORGAN, "--seg-nrrd", "--probabilities")
    erase(Path("organs/002.nii.gz"))
    mask = nib.load("organs/003.nii.gz")
    moved = np.roll(np.asarray(mask.dataobj), 2, 0)
    nib.save(nib.Nifti1Image(moved, None, mask.header), "organs/003.nii.gz")
    erase(Path("organs/004.seg.nrrd"))
    table = Path("organs/volumes.csv")
    rewrite_table(table, lambda rows: [r | {"flags": "mine"} for r in noted(rows)], like_excel=True)


if __name__ == "__main__":
    archive = Path(sys.argv[1], "results").absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.unpack_archive(UNET, "unet", filter="data")
        write_hearts()
        write_organs()
        shutil.rmtree("unet")
        shutil.make_archive(archive, "xztar", ".")
