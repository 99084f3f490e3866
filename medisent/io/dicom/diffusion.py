"""The b-value and the gradient direction of a diffusion image, wherever its maker keeps them."""

from typing import NamedTuple

from medisent.io.dicom.fields import Fields


class PrivateTags(NamedTuple):
    """A maker's tags, with the value representations that an implicit file does not state."""

    b_value: int
    b_value_vr: str
    direction: tuple[int, ...]
    direction_vr: str


#: Older files have these in place of the standard's fields.
PRIVATE_TAGS = {
    "SIEMENS": PrivateTags(0x0019100C, "IS", (0x0019100E,), "FD"),
    "GE": PrivateTags(0x00431039, "IS", (0x001910BB, 0x001910BC, 0x001910BD), "DS"),
    "PHILIPS": PrivateTags(0x20011003, "FL", (0x200510B0, 0x200510B1, 0x200510B2), "FL"),
}


def b_value(fields: Fields) -> float:
    """Return an image's b-value in s/mm², or 0."""
    if (standard := fields.number("DiffusionBValue")) is not None:
        return float(standard)
    tags = _private_tags(fields)
    values = fields.numbers(tags.b_value, private_vr=tags.b_value_vr) if tags else ()
    return values[0] % 1e9 if values else 0.0  # GE adds 1e9


def direction(fields: Fields) -> tuple[float, ...]:
    """Return an image's diffusion gradient direction, if its headers give one."""
    if standard := fields.numbers("DiffusionGradientOrientation"):
        return standard
    if not (tags := _private_tags(fields)):
        return ()
    parts = (fields.numbers(tag, private_vr=tags.direction_vr) for tag in tags.direction)
    return tuple(number for part in parts for number in part)


def _private_tags(fields: Fields) -> PrivateTags | None:
    """Return a maker's private diffusion tags, if the sequence is echo-planar.

    Sequences that are not echo-planar use the same tags for other values.
    """
    maker = fields.text("Manufacturer").upper()
    found = [tags for name, tags in PRIVATE_TAGS.items() if maker.startswith(name)]
    return found[0] if found and "EP" in fields.text("ScanningSequence") else None
