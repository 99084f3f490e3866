"""Series that cover their slices more than once: passes, Dixon, diffusion and dynamic PET."""

import re
import shutil

import numpy as np
import pytest
from pydicom import Dataset, uid

from medisent import MedisentError, MedisentWarning, read_volume
from medisent.io.discovery import find_scans
from tests.dicom_files import enhanced, export, images
from tests.helpers import assert_same_in_world, oblique, ramp

AFFINE, STACK = oblique(), ramp((6, 5, 6))
DIRECTIONS = [[1.0, 0.0, 0.0], [0.0, 0.6, 0.8], [0.0, -0.6, 0.8]]


def from_slice(start):
    moved = AFFINE.copy()
    moved[:, 3] += start * AFFINE[:, 2]
    return moved


def stack_of(array, start=0, each=lambda z: {}, **fields):
    files = images(array, from_slice(start), **fields)
    for z, file in enumerate(files):
        file.update(each(z) | {"SOPInstanceUID": uid.generate_uid()})
    return files


def numbered(folder, files):
    folder.mkdir(exist_ok=True)
    for number, file in enumerate(files, 1):
        file.InstanceNumber = number
        file.save_as(folder / f"{number * 7919 % 1009}", enforce_file_format=True)
    return folder


def as_enhanced(files, **groups):
    """Return one file of the images in disorder, with these fields in each frame's groups."""
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))]
    whole = enhanced(files)
    for file, frame in zip(files, whole.PerFrameFunctionalGroupsSequence, strict=True):
        for group, keywords in groups.items():
            setattr(frame, group, [item := Dataset()])
            for keyword in keywords:
                inner = item
                if keyword == "DiffusionGradientOrientation":
                    item.DiffusionGradientDirectionSequence = [inner := Dataset()]
                setattr(inner, keyword, file.get(keyword))
                whole.pop(keyword, None)
    return [whole]


def scans_in(folder):
    return {found.scan.key: found for found in find_scans(folder, series="all")}


PASSES = {
    "numbers": lambda n, z: {"AcquisitionNumber": n + 1},
    "numbers of blocks": lambda n, z: {"AcquisitionNumber": 10 * n + z // 2},
    "times": lambda n, z: {"AcquisitionTime": ["235950", "000030"][n]},
    "times of slices": lambda n, z: {"AcquisitionDateTime": f"20200101100{n}0{z}.5"},
}


@pytest.mark.parametrize("told_by", PASSES)
@pytest.mark.parametrize("start", [2, 1.3])
def test_the_passes_of_a_ct_are_scans_wherever_each_lies(tmp_path, told_by, start):
    passes = [(STACK[..., :4], start), (STACK + 500, 0)]
    files = [
        file
        for n, (array, first) in enumerate(passes)
        for file in stack_of(array, first, lambda z, n=n: PASSES[told_by](n, z), Modality="CT")
    ]
    with pytest.raises(MedisentError, match=r"2 scans(?s:.*)series 1\.2: CT, .*pass 2"):
        read_volume(export(tmp_path, files))
    assert_same_in_world(read_volume(tmp_path, series="1.1"), STACK[..., :4], from_slice(start))
    assert_same_in_world(read_volume(tmp_path, series="pass 2"), STACK + 500, AFFINE)


def test_a_pass_halfway_between_the_slices_of_another_is_not_interleaved(tmp_path):
    about = [{"Modality": "CT", "AcquisitionNumber": number} for number in (1, 2)]
    export(tmp_path, stack_of(STACK, **about[0]) + stack_of(STACK + 500, 0.5, **about[1]))
    assert_same_in_world(read_volume(tmp_path, series="1.2"), STACK + 500, from_slice(0.5))


def test_passes_with_only_their_instance_numbers_and_a_copy_of_each(tmp_path):
    numbered(tmp_path / "a", stack_of(STACK) + stack_of(STACK + 500)[::-1])
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    for key, array in (("1.1", STACK), ("1.2", STACK + 500)):
        assert_same_in_world(read_volume(tmp_path, series=key), array, AFFINE)


def test_a_cine_that_was_acquired_twice_in_one_series_is_two_cines(tmp_path):
    cine = ramp((6, 5, 3, 4))
    files = [f for n in (1, 2) for f in stack_of(cine + n, AcquisitionNumber=n)]
    assert_same_in_world(read_volume(numbered(tmp_path, files), series="1.2"), cine + 2, AFFINE)


@pytest.mark.parametrize(
    ("modality", "number"), [("CT", lambda z: z // 2), ("CT", lambda z: z), ("MR", lambda z: z % 2)]
)
def test_one_stack_of_several_acquisitions_stays_whole(tmp_path, modality, number):
    def each(z):
        return {"AcquisitionNumber": number(z), "AcquisitionTime": f"10{number(z) ** 2:02d}00"}

    files = stack_of(STACK, each=each, Modality=modality)
    assert_same_in_world(read_volume(export(tmp_path / "whole", files)), STACK, AFFINE)
    with pytest.raises(MedisentError, match="uneven slice spacing"):
        read_volume(export(tmp_path / "lost", files[:1] + files[2:]))


def test_the_advice_for_blocks_that_share_a_slice_gives_the_whole_stack(tmp_path):
    first = STACK[..., :4] * [1, 1, 1, 0]
    files = stack_of(first, AcquisitionNumber=1) + stack_of(STACK[..., 3:], 3, AcquisitionNumber=2)
    export(tmp_path, files)
    with pytest.raises(MedisentError, match="more than once") as refusal:
        read_volume(tmp_path)
    advice = re.search(r"--series ([\d.]*\d)", str(refusal.value))[1]
    with pytest.warns(MedisentWarning, match="the last was taken"):
        assert_same_in_world(read_volume(tmp_path, series=advice), STACK, AFFINE)


def test_the_advice_for_images_that_nothing_tells_apart_works(tmp_path):
    export(tmp_path, stack_of(STACK) + stack_of(STACK[..., :1]))
    with pytest.raises(MedisentError, match="move the others out") as refusal:
        read_volume(tmp_path)
    assert "trigger" not in str(refusal.value)
    (tmp_path / re.search(r"next one is .*(IM\d+)", str(refusal.value))[1]).unlink()
    assert_same_in_world(read_volume(tmp_path), STACK, AFFINE)


@pytest.mark.parametrize(
    ("codes", "is_enhanced"),
    [
        (("WATER", "FAT", "IN_PHASE", "OUT_OF_PHASE", "FAT_FRACTION"), True),
        (("W", "F", "IP", "OP", "FF"), False),
    ],
)
def test_dixon_images_are_scans_with_names(tmp_path, codes, is_enhanced):
    field = "FrameType" if is_enhanced else "ImageType"
    files = [
        file
        for n, code in enumerate(codes)
        for file in stack_of(STACK + 100 * n, **{field: ["DERIVED", "PRIMARY", "DIXON", code]})
    ]
    export(tmp_path, as_enhanced(files, MRImageFrameTypeSequence=[field]) if is_enhanced else files)
    for n, name in enumerate(["water", "fat", "in phase", "out of phase", "fat fraction"]):
        assert_same_in_world(read_volume(tmp_path, series=name), STACK + 100 * n, AFFINE)
    # Manifests may hold these keys from when the other three images were one unreadable scan.
    scans = scans_in(tmp_path)
    assert [scans[key].scan.frames[0].contrast for key in ("1.2", "1.3")] == ["fat", "water"]


@pytest.mark.parametrize(
    ("field", "values", "name"),
    [
        ("ConvolutionKernel", ["B30f", "B70f"], "kernel B70f"),
        ("InversionTime", [700, 2500], "inversion time 2500.0 ms"),
    ],
)
def test_a_setting_tells_scans_apart(tmp_path, field, values, name):
    export(tmp_path, [f for n in (0, 1) for f in stack_of(STACK + n, **{field: values[n]})])
    assert_same_in_world(read_volume(tmp_path, series=name), STACK + 1, AFFINE)


def diffusion_image(file, maker, b, direction):
    if maker == "standard":
        file.DiffusionBValue, file.DiffusionGradientOrientation = float(b), direction
        return
    file.Manufacturer, file.ScanningSequence = maker, ["EP", "SE"]
    file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    elements = {
        "SIEMENS": [(0x0019100C, "IS", b), (0x0019100E, "FD", direction)],
        "GE MEDICAL SYSTEMS": [
            (0x00431039, "IS", [b, 8, 0, 0]),
            *((0x001910BB + n, "DS", part) for n, part in enumerate(direction)),
        ],
        "Philips": [
            (0x20011003, "FL", b),
            *((0x200510B0 + n, "FL", part) for n, part in enumerate(direction)),
        ],
    }
    for element in elements[maker]:
        file.add_new(*element)


@pytest.mark.parametrize(
    "maker", ["standard", "enhanced", "SIEMENS", "GE MEDICAL SYSTEMS", "Philips"]
)
def test_diffusion_directions_are_frames_whatever_the_order_of_the_files(tmp_path, maker):
    files, stack = [], STACK[..., :3]
    for n, direction in enumerate([[0.0] * 3, *DIRECTIONS]):
        for file in stack_of(stack + 100 * n):
            diffusion_image(file, maker.replace("enhanced", "standard"), 800 * (n > 0), direction)
            files.append(file)
    if maker == "enhanced":
        keywords = ["DiffusionBValue", "DiffusionGradientOrientation"]
        files = as_enhanced(files, MRDiffusionSequence=keywords)
    volume = read_volume(export(tmp_path, files), series="b 800")
    added = volume.array - stack[..., None]
    assert sorted(np.unique(added[..., n]).tolist() for n in range(3)) == [[100], [200], [300]]


def test_b0_volumes_between_the_directions_and_a_lost_image(tmp_path):
    b_values, stack = [0, 900, 0, 900, 900, 0], STACK[..., :2]
    files = [f for n, b in enumerate(b_values) for f in stack_of(stack + n, DiffusionBValue=b)]
    numbered(tmp_path / "whole", files)
    for key, added in (("1.1", [0, 2, 5]), ("1.2", [1, 3, 4])):
        with pytest.warns(MedisentWarning, match="order of their numbers"):
            volume = read_volume(tmp_path / "whole", series=key)
        assert_same_in_world(volume, stack[..., None] + added, AFFINE)
    for n, file in enumerate(files):
        file.AcquisitionNumber = n // 2
    with pytest.raises(MedisentError, match="images are missing"):
        read_volume(numbered(tmp_path / "lost", files[:-1]), series="1.1")


MOMENTS = {
    "FrameReferenceTime": lambda t, z: 5000.0 * t**2,
    "AcquisitionTime": lambda t, z: ["235800", "235930", "000100", "000900", "003000"][t],
    "ImageIndex": lambda t, z: 6 * t + z + 1,
    "FrameAcquisitionDateTime": lambda t, z: f"2020010110{t}000.000+0100",
}


@pytest.mark.parametrize(("field", "count"), list(zip(MOMENTS, [5, 5, 3, 3], strict=True)))
def test_a_dynamic_pet_is_in_time_order_against_its_instance_numbers(tmp_path, field, count):
    about = {"Modality": "PT", "NumberOfTimeSlices": count}
    files = [
        file
        for t in reversed(range(count))
        for file in stack_of(STACK * t, each=lambda z, t=t: {field: MOMENTS[field](t, z)}, **about)
    ]
    if field == "FrameAcquisitionDateTime":
        files = as_enhanced(files, FrameContentSequence=[field])
    volume = read_volume(numbered(tmp_path, files))
    assert_same_in_world(volume, STACK[..., None] * np.arange(count), AFFINE)
