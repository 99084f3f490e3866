"""TIFF stacks as ImageJ, Bio-Formats, nnU-Net and plain scripts write them."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from medisent import MedisentError, MedisentWarning, Volume, read_label, read_volume
from medisent.io.read import read_channels

#: Frames, slices, channels, rows and columns, as ImageJ stores them.
VALUES = np.arange(2 * 5 * 3 * 7 * 6, dtype=np.uint16).reshape(2, 5, 3, 7, 6)
STACK = VALUES[0, :, 0]


def written(path, array, axes=None, *, about=(), **options):
    options.setdefault("photometric", "minisblack")
    tifffile.imwrite(
        path, array, metadata=dict(about) | ({"axes": axes} if axes else {}), **options
    )
    return path


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True, "byteorder": ">"}),
        ("TZCYX", {"imagej": True, "truncate": True}),
        ("CTZYX", {"ome": True, "compression": "zlib"}),
        ("ZCTYX", {"ome": True, "bigtiff": True, "byteorder": ">"}),
        ("TZYXC", {"planarconfig": "contig"}),
    ],
)
def test_a_hyperstack_has_its_own_slices_frames_and_channels(tmp_path, axes, options):
    path = written(tmp_path / "a.tif", np.einsum(f"TZCYX->{axes}", VALUES), axes, **options)
    expected = np.einsum("TZCYX->CXYZT", VALUES)
    with pytest.raises(MedisentError, match=r"3 channels\. Choose one with --series"):
        read_volume(path)
    np.testing.assert_array_equal(read_volume(path, series=2).array, expected[1])
    np.testing.assert_array_equal([channel.array for channel in read_channels(path)], expected)


def test_a_hyperstack_in_lzw_and_a_stack_written_page_by_page(tmp_path):
    first, *rest = (Image.fromarray(page) for page in VALUES[0].reshape(-1, 7, 6))
    about = {"description": "ImageJ=1.54f\nimages=15\nchannels=3\nslices=5\n"}
    first.save(
        tmp_path / "a.tif", save_all=True, append_images=rest, compression="tiff_lzw", **about
    )
    np.testing.assert_array_equal(read_volume(tmp_path / "a.tif", series=1).array, STACK.T)
    for page in STACK:
        tifffile.imwrite(tmp_path / "b.tif", page, append=True)
    np.testing.assert_array_equal(read_volume(tmp_path / "b.tif").array, STACK.T)


@pytest.mark.parametrize(
    ("about", "spacing_mm"),
    [
        ({"unit": "micron", "spacing": 3}, (0.0005, 0.00025, 0.003)),
        ({"unit": "\\u00B5m", "spacing": -3}, (0.0005, 0.00025, 0.003)),
        ({"unit": "nm", "zunit": "um", "spacing": 3}, (5e-7, 2.5e-7, 0.003)),
        ({"unit": "cm", "spacing": 3}, (5, 2.5, 30)),
    ],
)
def test_imagejs_voxel_size(tmp_path, about, spacing_mm):
    path = written(tmp_path / "a.tif", STACK, "ZYX", about=about, imagej=True, resolution=(2, 4))
    assert read_volume(path).spacing_mm == pytest.approx(spacing_mm)


def test_omes_voxel_size_and_frame_time(tmp_path):
    about = {"PhysicalSizeX": 25, "PhysicalSizeY": 50, "PhysicalSizeZ": 2, "TimeIncrement": 1.5}
    about["PhysicalSizeZUnit"] = "mm"
    volume = read_volume(written(tmp_path / "a.ome.tif", VALUES[:, :, 0], "TZYX", about=about))
    assert (*volume.spacing_mm, volume.frame_ms) == pytest.approx((0.025, 0.05, 2, 1500))


@pytest.mark.parametrize(
    ("about", "words", "spacing_mm"),
    [
        ({"unit": "furlong", "spacing": 3}, "no known unit", (1, 1, 1)),
        ({"unit": "um"}, "no slice spacing", (0.0005, 0.0005, 0.001)),
    ],
)
def test_a_voxel_size_in_doubt_is_told_and_can_be_given(tmp_path, about, words, spacing_mm):
    path = written(tmp_path / "a.tif", STACK, "ZYX", about=about, imagej=True, resolution=(2, 2))
    with pytest.warns(MedisentWarning, match=f"{words}.*write a.json"):
        assert read_volume(path).spacing_mm == pytest.approx(spacing_mm)
    (tmp_path / "a.json").write_text('{"spacing": [3, 2, 1]}')
    assert read_volume(path).spacing_mm == (1, 2, 3)


def test_a_resolution_for_printing_is_no_voxel_size(tmp_path):
    path = written(tmp_path / "a.tif", STACK, resolution=(300, 300), resolutionunit="inch")
    assert read_volume(path).spacing_mm == (1, 1, 1)


@pytest.mark.parametrize("options", [{}, {"photometric": "rgb", "planarconfig": "separate"}])
def test_each_of_nnunets_channels_has_the_cases_spacing(tmp_path, options):
    (tmp_path / "case_7.json").write_text('{"spacing": [3, 0.5, 0.25]}')
    for name in ("case_7_0000.tif", "case_7_0012.tiff", "case_7.tif"):
        volume = read_volume(written(tmp_path / name, STACK[:3], **options))
        np.testing.assert_array_equal(volume.array, STACK[:3].T)
        assert volume.spacing_mm == (0.25, 0.5, 3)


@pytest.mark.parametrize("axes", ["CYX", "TYX"])
def test_slices_that_a_header_calls_channels_or_frames(tmp_path, axes):
    scan = read_volume(written(tmp_path / "a.tif", STACK, axes, imagej=True), series="slices")
    np.testing.assert_array_equal(scan.array, STACK.T)
    label = read_label(written(tmp_path / "b.tif", STACK % 3, axes, imagej=True), like=scan)
    np.testing.assert_array_equal(label.array, STACK.T % 3)


def test_labels_of_a_calibrated_stack_go_by_its_pixels_and_not_by_imagejs_colours(tmp_path):
    about, truth = {"unit": "um", "spacing": 2}, (STACK % 3).astype(np.uint8)
    scan = read_volume(written(tmp_path / "a.tif", STACK, "ZYX", about=about, imagej=True))
    palette = np.random.default_rng(0).integers(0, 2**16, (3, 256), np.uint16)
    options = {"imagej": True, "photometric": "palette", "colormap": palette}
    Volume(truth.T, np.diag([-1, -1, 1, 1])).save(tmp_path / "mask.nii")
    for path in (written(tmp_path / "b.tif", truth, "ZYX", **options), tmp_path / "mask.nii"):
        np.testing.assert_array_equal(read_label(path, like=scan).array, truth.T)


@pytest.mark.parametrize("is_alone", [False, True])
def test_one_file_of_an_ome_set_is_its_own_pages(tmp_path, is_alone):
    planes = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="15"><UUID FileName="t{t}.ome.tif">'
        f"urn:uuid:{t}</UUID></TiffData>"
        for t in range(2)
    )
    for t in range(is_alone, 2):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{t}"><Image><Pixels DimensionOrder="XYCZT" '
            f'Type="uint16" SizeX="6" SizeY="7" SizeC="3" SizeZ="5" SizeT="2">{planes}</Pixels>'
            "</Image></OME>"
        )
        options = {"description": xml, "metadata": None, "ome": False, "photometric": "minisblack"}
        tifffile.imwrite(tmp_path / f"t{t}.ome.tif", VALUES[t], **options)
    volume = read_volume(tmp_path / "t1.ome.tif", series=3)
    np.testing.assert_array_equal(volume.array, VALUES[1, :, 2].T)


def test_axes_without_names_and_several_images_are_refused(tmp_path):
    padded = read_volume(written(tmp_path / "a.tif", STACK[None, :, None]))
    np.testing.assert_array_equal(padded.array, STACK.T)
    with pytest.raises(MedisentError, match="which of its axes"):
        read_volume(written(tmp_path / "a.tif", VALUES[0]))
    with tifffile.TiffWriter(tmp_path / "b.ome.tif") as file:
        for stack in (STACK, STACK + 1):
            file.write(stack, metadata={"axes": "ZYX"})
    with pytest.raises(MedisentError, match="2 separate images"):
        read_volume(tmp_path / "b.ome.tif")


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {"compression": "zlib"}, {}])
def test_a_stack_cut_anywhere_is_never_read_short(tmp_path, options):
    path = written(tmp_path / "a.tif", STACK, "ZYX", **options)
    content = path.read_bytes()
    for length in range(8, len(content), 61):
        path.write_bytes(content[:length])
        try:
            array = read_volume(path).array
        except MedisentError as error:
            array = "truncated" in str(error) and STACK.T
        np.testing.assert_array_equal(array, STACK.T)
