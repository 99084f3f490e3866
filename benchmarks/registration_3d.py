"""Recover known 3D transforms between two sequences, beside SimpleITK's rigid and B-spline stages.

    python -m benchmarks.registration_3d MANIFEST MOVING FIXED [--split S] [--draws N] ...

Each subject's aligned fixed scan is turned by up to 12 degrees about each axis, shifted by up to
15 mm, and warped by one of three kinds of smooth field. The error is the mean distance from that
transform, in the body and where both scans have it. With a label, its Dice is given too.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import SimpleITK as sitk
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

import medisent
from medisent.data.manifests.manifest import read_manifest
from medisent.data.manifests.modalities import pair_rows
from medisent.data.manifests.selection import rows_of_split
from medisent.io.geometry import LPS_TO_RAS
from medisent.io.resample import resample
from medisent.metrics.deformation import jacobian_determinant
from medisent.metrics.segmentation import dice

TURN_DEGREES, SHIFT_MM, WARP_MM = 12, 15, 3.0


def bumps(points, random):
    """Twelve Gaussian pushes, 20 to 35 mm wide."""
    centres = random.uniform(points.min((0, 1, 2)), points.max((0, 1, 2)), (12, 3)) * 0.8
    return sum(
        np.exp(
            -np.square(points - centre).sum(-1, keepdims=True) / (2 * random.uniform(20, 35) ** 2)
        )
        * random.normal(size=3)
        for centre in centres
    )


def ripples(points, random):
    """Six plane waves in any direction, 80 to 160 mm long."""
    ways = Rotation.random(6, rng=random).apply([1, 0, 0])
    return sum(
        np.sin(points @ way * 2 * np.pi / random.uniform(80, 160) + random.uniform(0, 7))[..., None]
        * random.normal(size=3)
        for way in ways
    )


def spline(points, random):
    """A cubic spline through 5 random control points along each axis."""
    zoom = np.divide(points.shape[:3], 5)
    return np.stack([ndimage.zoom(random.normal(size=(5, 5, 5)), zoom) for _ in range(3)], -1)


WARPS = bumps, ripples, spline


def known_transform(scan, body, warp, random):
    """Return a field in mm. Its warp moves the body by `WARP_MM` on average."""
    indices = np.moveaxis(np.indices(scan.array.shape), 0, -1)
    points = (indices - (np.array(scan.array.shape) - 1) / 2) @ scan.affine[:3, :3].T
    field = warp(points, random)
    field *= WARP_MM / np.linalg.norm(field, axis=-1)[body].mean()
    turn = Rotation.from_euler("xyz", random.uniform(-1, 1, 3) * TURN_DEGREES, degrees=True)
    shift = Rotation.random(rng=random).apply([random.uniform(0.5, 1) * SHIFT_MM, 0, 0])
    return ((points + field) @ turn.as_matrix().T + shift - points).astype(np.float32)


def body_of(array):
    low, high = np.percentile(array, (0.5, 99.5))
    return ndimage.binary_fill_holes(array > low + 0.1 * (high - low), np.ones((3, 3, 1)))


def simpleitk(moving, fixed, *, mesh_mm, samples, steps):
    """Mattes mutual information near the body: rigid in three levels, and a B-spline in two."""
    mask = replace(fixed, array=ndimage.binary_dilation(body_of(fixed.array), iterations=3))
    voxels, shape = mask.array.sum(), np.array(fixed.array.shape)
    moving, fixed = (sitk.Cast(scan.to_sitk(), sitk.sitkFloat32) for scan in (moving, fixed))

    def method(shrinking):
        made = sitk.ImageRegistrationMethod()
        made.SetMetricAsMattesMutualInformation(32)
        made.SetMetricFixedMask(mask.to_sitk())
        made.SetMetricSamplingStrategy(made.RANDOM)
        made.SetMetricSamplingPercentagePerLevel(
            [min(samples * n**3 / voxels, 1) for n in shrinking], 1
        )
        made.SetInterpolator(sitk.sitkLinear)
        made.SetShrinkFactorsPerLevel(shrinking)
        made.SetSmoothingSigmasPerLevel([min(fixed.GetSpacing()) * n / 2 for n in shrinking])
        return made

    geometry = sitk.CenteredTransformInitializerFilter.GEOMETRY
    first = method([4, 2, 1])
    first.SetInitialTransform(
        sitk.CenteredTransformInitializer(fixed, moving, sitk.Euler3DTransform(), geometry)
    )
    first.SetOptimizerAsRegularStepGradientDescent(2.0, 0.005, 150, 0.7, 1e-8)
    first.SetOptimizerScalesFromPhysicalShift()
    rigid = first.Execute(fixed, moving)
    mesh = np.maximum((shape * fixed.GetSpacing() / mesh_mm).round(), 1).astype(int).tolist()
    second = method([2, 1])
    second.SetMovingInitialTransform(rigid)
    second.SetInitialTransform(sitk.BSplineTransformInitializer(fixed, mesh))
    second.SetOptimizerAsRegularStepGradientDescent(8.0, 0.05, steps, 0.7, 1e-10)
    both = sitk.CompositeTransform([rigid, second.Execute(fixed, moving)])
    grid = fixed.GetSize(), fixed.GetOrigin(), fixed.GetSpacing(), fixed.GetDirection()
    field = sitk.GetArrayFromImage(
        sitk.TransformToDisplacementField(both, sitk.sitkVectorFloat32, *grid)
    )
    return field.transpose(2, 1, 0, 3) * LPS_TO_RAS.diagonal()[:3].astype(np.float32)


def measure(methods, pair, warp, random):
    moving, aligned = (medisent.read_volume(row.image) for row in pair)
    grid, body = (aligned.array.shape, aligned.affine), body_of(aligned.array)
    truth = known_transform(aligned, body, warp, random)
    fixed = replace(aligned, array=resample(aligned, *grid, truth, outside=aligned.array.min()))
    body = resample(replace(aligned, array=body), *grid, truth, nearest=True) > 0
    label = medisent.read_label(pair[0].label, like=moving)
    for name, method in methods.items():
        began = time.perf_counter()
        field = method(moving, fixed)
        seconds = time.perf_counter() - began
        labels = (resample(label, *grid, each, nearest=True) > 0 for each in (field, truth))
        yield {
            "method": name,
            "warp": warp.__name__,
            "error_mm": np.linalg.norm(field - truth, axis=-1)[body].mean(),
            "dice": dice(*labels),
            "folded_percent": 100 * (jacobian_determinant(field, fixed.affine) <= 0).mean(),
            "seconds": seconds,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("manifest", "moving", "fixed"):
        parser.add_argument(name)
    parser.add_argument("--split", default="test")
    parser.add_argument("--subjects", type=int, help="only the first so many")
    parser.add_argument("--draws", type=int, default=1, help="for each subject; kinds take turns")
    parser.add_argument("--run", help="also try this trained run")
    parser.add_argument("--peer", nargs="*", default=["40,20000,60"], help="MESH_MM,SAMPLES,STEPS")
    given = parser.parse_args()
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
    methods = {
        "unregistered": lambda moving, fixed: np.zeros((*fixed.array.shape, 3), np.float32),
        "medisent": lambda moving, fixed: medisent.register(moving, fixed).displacement_mm,
    }
    if given.run:
        model = medisent.load(given.run)
        methods["trained"] = lambda moving, fixed: model.register(moving, fixed).displacement_mm
    for text in given.peer:
        options = dict(zip(("mesh_mm", "samples", "steps"), map(int, text.split(",")), strict=True))
        methods[f"SimpleITK {text}"] = partial(simpleitk, **options)
    rows = rows_of_split(read_manifest(given.manifest), given.split)
    pairs = pair_rows(rows, given.moving, given.fixed)[: given.subjects]
    trials = enumerate(pair for pair in pairs for _ in range(given.draws))
    scores = pd.DataFrame(
        score
        for n, pair in trials
        for score in measure(methods, pair, WARPS[n % 3], np.random.default_rng(n))
    )
    groups = scores.groupby("method", sort=False)
    table = groups.mean(numeric_only=True).assign(
        median_mm=groups["error_mm"].median(), worst_mm=groups["error_mm"].max()
    )
    print(table.join(scores.pivot_table("error_mm", "method", "warp")).round(3).to_string())


if __name__ == "__main__":
    main()
