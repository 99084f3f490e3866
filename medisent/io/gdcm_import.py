"""python-gdcm tries to import Python 2's `dl`, and fails on any folder or module of that name."""

import sys
from importlib import import_module
from importlib.util import find_spec


def import_gdcm_past_dl() -> None:
    """If there is a `dl`, import GDCM while it is hidden, before pydicom or nibabel can try."""
    if "gdcm" in sys.modules or not ("dl" in sys.modules or find_spec("dl")):
        return
    if "pydicom" not in sys.modules:  # an earlier try may have left half of it behind
        for name in [name for name in sys.modules if name.startswith("pydicom.")]:
            del sys.modules[name]
    # If GDCM is the first to load the system's zlib, that calls into GDCM's own copy of zlib, and
    # any later compression corrupts the heap.
    import_module("zlib")
    users_dl = sys.modules.get("dl")
    sys.modules["dl"] = None  # type: ignore[assignment]
    try:
        import_module("gdcm")
    finally:
        del sys.modules["dl"]
        if users_dl is not None:
            sys.modules["dl"] = users_dl
