"""Register two files with a peer's default settings, in an environment that has no medisent.

    python registration_peers.py elastix|ants FOLDER

For each line on its input it reads `moving.nii` and `fixed.nii` from the folder, writes ITK's
displacement field as `field.nii`, and prints the CPU seconds of the registration alone, or `nan`
if the peer gave up. One process serves all pairs, since importing ITK takes many seconds.
"""

import sys
import time
from pathlib import Path


def elastix(folder):
    """Translation, affine and B-spline stages: what ITKElastix does with no parameters."""
    import itk

    fixed, moving = (itk.imread(folder / f"{name}.nii", itk.F) for name in ("fixed", "moving"))
    register = itk.elastix_registration_method
    itk.ElastixRegistrationMethod.keys()  # loads the module before the clock starts
    began = time.process_time()
    _, found = register(fixed, moving, log_to_console=False)
    seconds = time.process_time() - began
    field = itk.transformix_deformation_field(moving, found, output_directory=str(folder))
    itk.imwrite(field, folder / "field.nii")
    return seconds


def ants(folder):
    """An affine stage and SyN: what ANTsPy does with no parameters."""
    import ants

    fixed, moving = (ants.image_read(str(folder / f"{name}.nii")) for name in ("fixed", "moving"))
    began = time.process_time()
    found = ants.registration(fixed, moving, outprefix=str(folder / "ants"))
    seconds = time.process_time() - began
    path = ants.apply_transforms(fixed, moving, found["fwdtransforms"], compose=str(folder / "all"))
    ants.image_write(ants.image_read(path), str(folder / "field.nii"))
    return seconds


if __name__ == "__main__":
    peer = {"elastix": elastix, "ants": ants}[sys.argv[1]]
    for _ in sys.stdin:
        try:
            seconds = peer(Path(sys.argv[2]))
        except RuntimeError as error:
            print(str(error)[-300:], file=sys.stderr)
            seconds = float("nan")
        print("seconds", seconds, flush=True)
