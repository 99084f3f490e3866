"""A small cardiac SDNet with fixed weights, for the tests of the fast path and of the flags.

Those tests must not depend on the shipped weights, or they could veto better ones.
`python -m tests.small_heart` trains the network on the phantom, and replaces the archive.
"""

import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import medisent
from medisent.data.phantoms.heart import write_phantoms

ARCHIVE = Path(__file__).parent / "stored/small_heart.tar.xz"
SETTINGS = {
    "model": {"widths": [8, 16, 32], "stem_stride": 2, "flips": False, "fast": True, "margin": 20},
    "data": {"spacing_mm": [1.4], "patch_size": [80], "foreground": 0.6},
    "training": {"steps": 1500, "validations": 1},
}


def main():
    with TemporaryDirectory() as folder, tarfile.open(ARCHIVE, "w:xz") as archive:
        manifest = write_phantoms(Path(folder, "hearts"), subjects=8, held_out="")
        run = medisent.train("sdnet", manifest, Path(folder, "run"), overrides=SETTINGS)
        for name in ("configs", "models", "provenance.json"):
            archive.add(run / name, name)


if __name__ == "__main__":
    main()
