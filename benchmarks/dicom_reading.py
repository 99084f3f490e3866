"""Time `read_volume` against pydicom's bare decoding, and on ten times as many files.

Usage: python benchmarks/dicom_reading.py FOLDER_OF_ONE_CLASSIC_CINE
"""

import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pydicom

from medisent import read_volume


def medians(*jobs, repeats=5):
    """Interleave the jobs, so that a busy moment slows all of them."""
    seconds = [[] for _ in jobs]
    for _ in range(repeats):
        for times, job in zip(seconds, jobs, strict=True):
            began = time.perf_counter()
            job()
            times.append(time.perf_counter() - began)
    return map(statistics.median, seconds)


def main(folder):
    warnings.simplefilter("ignore")
    volume = read_volume(folder)
    files = [frame.path for frames in volume.header.frames for frame in frames]
    depth = volume.affine[:3, 2] * volume.array.shape[2] * (-1, -1, 1)
    with tempfile.TemporaryDirectory() as tenfold:
        for copy in range(10):
            for number, file in enumerate(files):
                image = pydicom.dcmread(file)
                position = np.array(image.ImagePositionPatient) + copy * depth
                image.ImagePositionPatient = position.round(4).tolist()
                image.SOPInstanceUID = pydicom.uid.generate_uid()
                image.save_as(Path(tenfold, f"{copy}_{number}.dcm"))
        theirs, ours, many = medians(
            lambda: [pydicom.dcmread(file).pixel_array for file in files],
            lambda: read_volume(folder),
            lambda: read_volume(tenfold),
        )
    print(f"{len(files)} files, shape {volume.array.shape}: {ours / theirs:.2f} times pydicom")
    print(f"ten times as many files: {many / ours:.1f} times as long")


if __name__ == "__main__":
    main(sys.argv[1])
