"""cardiac_cine beside nnU-Net's 2D network, on one cine and the same cores.

    python -m benchmarks.cardiac_speed CINE

Both start from the files. medisent's times include its flags; as a process, also its measures and
its report. The peer runs once in each way, and medisent three times, of which the median counts.
An exam of a cohort, as a whole process with its pages, is set against the loaded peer.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pydicom


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def process(*arguments):
    """Return the seconds and the peak memory in GB of a Python process, on Linux."""
    began = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def cohort(cine, folder, count):
    """Return a folder of so many exams, copies of the DICOM cine that differ in one pixel."""
    files = [pydicom.dcmread(path) for path in Path(cine).rglob("*.dcm")]
    for number in range(count):
        (folder / str(number)).mkdir(parents=True)
        for index, file in enumerate(files):
            file.StudyInstanceUID = f"1.2.3.{number + 1}"
            file.PixelData = bytes([number]) + file.PixelData[1:]  # equal scans would be one case
            file.save_as(folder / str(number) / f"{index}.dcm")
    return folder


def main(cine):
    # First, since a child's peak memory is at least what this process held when it began.
    with tempfile.TemporaryDirectory() as folder:
        command = "medisent", "segment", cine, "--device", "cpu", "-o"
        ours, memory = sorted(process(*command, Path(folder, name)) for name in "abc")[1]
        cohorts = {
            count: process(
                *command[:2],
                cohort(cine, Path(folder, str(count)), count),
                *command[3:],
                f"{folder}/out{count}",
            )
            for count in (4, 20)
        }
        peer, peer_memory = process("benchmarks.nnunet_peer", cine, f"{folder}/peer.nii.gz")
    print(f"Whole process: {ours:.1f} s in {memory:.2f} GB; the peer {peer:.1f} s in ", end="")
    print(f"{peer_memory:.2f} GB: {peer / ours:.1f} times as fast")

    import medisent
    from benchmarks import nnunet_peer
    from medisent.metrics.segmentation import dice

    model, net = medisent.load("cardiac_cine", "cpu"), nnunet_peer.network()
    plain = medisent.load("cardiac_cine", "cpu", overrides={"model.fast": False})
    masks = [each.segment(cine) for each in (model, plain)]
    ours = statistics.median(seconds(lambda: model.segment(cine)) for _ in range(3))
    peer = seconds(lambda: nnunet_peer.segment(net, cine))
    print(f"Loaded: {ours:.2f} s; the peer {peer:.1f} s: {peer / ours:.1f} times as fast")
    for count, (total, memory) in cohorts.items():
        each = total / count
        print(f"Cohort of {count}: {each:.2f} s each in {memory:.2f} GB: {peer / each:.1f} times")
    print(
        f"Without model.fast: {seconds(lambda: plain.segment(cine)):.2f} s, and a Dice with it of"
    )
    for name, value in model.classes.items():
        print(f"  {name} {dice(*(mask.array == value for mask in masks)):.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
