"""The fields that may tell apart two images of one series at one position."""

from medisent.io.dicom.fields import Fields

#: Where GE keeps an image's component, and the meaning of its values.
GE_COMPONENT_TAG, GE_COMPONENTS = 0x0043102F, ("MAGNITUDE", "PHASE", "REAL", "IMAGINARY")
#: The short forms in an image type, written out.
LONG_FORMS = {
    "IP": "in phase", "INPHASE": "in phase", "OP": "out of phase", "OUT_PHASE": "out of phase",
    "OPP_PHASE": "out of phase", "OUTPHASE": "out of phase", "FF": "fat fraction", "W": "water",
    "F": "fat", "M": "magnitude",
}  # fmt: skip
#: Settings of the acquisition or the reconstruction, and how a listing of scans words each.
SETTINGS = {
    "StackID": "stack {}", "EchoTime": "echo at {} ms", "EffectiveEchoTime": "echo at {} ms",
    "InversionTime": "inversion time {} ms", "InversionTimes": "inversion time {} ms",
    "FlipAngle": "flip angle {}", "KVP": "{} kV", "MonoenergeticEnergyEquivalent": "{} keV",
    "ConvolutionKernel": "kernel {}", "SliceThickness": "{} mm thick",
}  # fmt: skip
_BINARY_SETTINGS = ("EffectiveEchoTime", "InversionTimes", "MonoenergeticEnergyEquivalent")


def image_type(fields: Fields) -> tuple[str, ...]:
    """Return the words for what an image shows, such as `water` or `adc`, in lower case."""
    texts = [fields.text("FrameType") or fields.text("ImageType")]
    if fields.text("Manufacturer").upper().startswith("GE") and fields.text("Modality") == "MR":
        codes = fields.numbers(GE_COMPONENT_TAG, private_vr="SS")
        texts += [name for code, name in enumerate(GE_COMPONENTS) if code in codes]
    codes_used = filter(None, (code.strip() for code in "\\".join(texts).upper().split("\\")))
    words = (LONG_FORMS.get(code) or code.lower().replace("_", " ") for code in codes_used)
    return tuple(dict.fromkeys(words))


def settings(fields: Fields) -> tuple[str, ...]:
    """Return each of `SETTINGS` in words, or empty where the header lacks it."""
    values = (
        "/".join(f"{number:g}" for number in fields.numbers(keyword))
        if keyword in _BINARY_SETTINGS
        else fields.text(keyword)
        for keyword in SETTINGS
    )
    return tuple(
        value and wording.format(value)
        for value, wording in zip(values, SETTINGS.values(), strict=True)
    )
