"""The `harmonisation` bundle, on blobs whose contrast differs between two sites."""

import numpy as np
import pytest

import medisent
from medisent import MedisentError
from medisent.apps.harmonisation.layers import Layered, SiteStyle, level_curve, restyled
from medisent.data.manifests.manifest import read_manifest
from tests.helpers import TINY, blob, oblique, reorder, save, write_rows

SMALL = TINY | {"model.width": 8, "model.translated": 2, "data.patch_size": 16}


def imaged(seed, site):
    """Site b shows the ring brighter, and has other units."""
    image = np.choose(label := blob(seed)[1], (0.15, 0.35, 1) if site == "a" else (0.3, 0.7, 1))
    image[:4] = 0
    noisy = np.abs(image + np.random.default_rng(seed).normal(0, 0.01, image.shape))
    return (noisy * {"a": 100, "b": 3000}[site]).astype("f4"), label


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("sites"), []
    for seed, site in enumerate("abababaab"):
        (image, label), affine = imaged(seed, site), oblique((1.5, 1.5, 6), seed)
        row = {"subject": f"s{seed}", "domain": site, "split": "train" if seed < 7 else "test"}
        row["image"] = save(folder / f"s{seed}.nii", image, affine)
        row["label"] = save(folder / f"s{seed}_gt.nii", label, affine)
        rows.append(row | {"classes": "myo=1 lv=2"})
    return write_rows(folder / "manifest.csv", rows)


@pytest.fixture(scope="module")
def trained(sites, tmp_path_factory):
    given = SMALL | {
        "training.steps": 300,
        "training.muon_rate": 0.02,
        "training.learning_rate": 0.004,
    }
    return medisent.train("harmonisation", sites, tmp_path_factory.mktemp("harmony"), None, given)


@pytest.mark.parametrize(("source", "target"), ["ab", "ba"])
def test_a_new_subject_comes_near_its_true_scan_at_the_other_site(trained, source, target):
    model, (scan, truth) = (
        medisent.load(trained),
        (imaged(20, site)[0] for site in (source, target)),
    )
    volume = medisent.Volume(scan, oblique((1.5, 1.5, 6)))
    plain = np.abs(scan * truth.max() / scan.max() - truth).mean()
    reference = medisent.Volume(imaged(21, target)[0], volume.affine)
    for made in (
        model.harmonise(volume, target.upper()),
        model.harmonise(volume, reference=reference),
        medisent.load(trained, overrides={"model.match_levels": False}).harmonise(volume, target),
    ):
        assert np.abs(made.array - truth).mean() < 0.5 * plain
    assert np.abs(model.harmonise(volume, source).array - scan).mean() < 0.05 * scan.max()


def ringed(seed, fat, blood):
    """Fat under the skin and blood in the middle, in bodies of many sizes."""
    random, (x, y, _) = np.random.default_rng(seed), np.indices((48, 48, 3)) - 23.5
    depth = 3 * (random.uniform(18, 22) - np.hypot(x, y))
    image = np.select(
        [depth < 0, depth < 10, np.hypot(x, y) < random.uniform(6, 8)], [0, fat, blood], 0.3
    )
    return medisent.Volume(np.abs(image + random.normal(0, 0.01, x.shape)), np.diag([3, 3, 6, 1]))


def test_layers_swap_two_tissues_that_no_single_curve_could():
    def style(*levels):
        return SiteStyle.of(Layered.of(ringed(seed, *levels).array, (3, 3)) for seed in range(6))

    scan, truth = ringed(9, 0.6, 0.9).array, ringed(9, 0.9, 0.6).array
    made = restyled(scan, Layered.of(scan, (3, 3)), style(0.6, 0.9), style(0.9, 0.6))
    assert np.abs(made - truth).mean() < 0.35 * np.abs(scan - truth).mean()


def test_a_known_origin_goes_by_its_sites_style_and_keeps_frames_comparable(trained):
    model, (scan, truth) = medisent.load(trained), (imaged(20, site)[0] for site in "ba")
    assert set(model.styles) == {("a", ""), ("b", "")}
    cine = medisent.Volume(np.stack([scan, 0.8 * scan], -1), oblique((1.5, 1.5, 6)))
    made = model.harmonise(cine, "a", origin="B").array
    assert np.abs(made[..., 0] - truth).mean() < 0.5 * np.abs(scan / 30 - truth).mean()
    assert made[..., 1].mean() < 0.9 * made[..., 0].mean()
    assert not np.allclose(made, model.harmonise(cine, "a").array)
    wide = medisent.Volume(np.pad(scan, ((0, 40), (0, 0), (0, 0))), cine.affine)
    assert np.array_equal(*(model.harmonise(wide, "a", origin=o).array for o in ("b", None)))
    with pytest.raises(MedisentError, match="knows no site 'c'"):
        model.harmonise(cine, "a", origin="c")


def test_the_curve_meets_levels_within_reach_and_bounds_its_slope_otherwise():
    current, near, values = np.array([0.2, 0.4, 0.6]), [0.3, 0.45, 0.7], np.linspace(-1, 2, 301)
    assert level_curve(np.r_[-0.5, current, 1.5], current, np.array(near)) == pytest.approx(
        [-0.5, *near, 1.5]
    )
    for seed in range(50):
        given, wanted = np.sort(np.random.default_rng(seed).uniform(-0.1, 1.1, (2, 7)))
        slopes = np.diff(level_curve(values, given, wanted)) / np.diff(values)
        assert 0.499 < slopes.min() <= slopes.max() < 2.001


def test_the_way_a_scan_is_stored_does_not_count(trained):
    model, given = medisent.load(trained), (imaged(20, "b")[0], oblique((1.5, 1.5, 6)))
    first = model.harmonise(medisent.Volume(*given))
    turned = model.harmonise(medisent.Volume(*reorder(*given, (2, 0, 1), (-1, 1, -1))))
    wanted = reorder(first.array, first.affine, (2, 0, 1), (-1, 1, -1))[0]
    np.testing.assert_allclose(turned.array, wanted, atol=0.01)


def test_the_command_writes_a_manifest_of_synthetic_scans(sites, trained, cli, tmp_path):
    given = "harmonise", sites, "--model", trained, "-o", tmp_path
    assert "knows no site 'c'" in cli(*given, "--site", "c")[1]
    assert cli(*given, "--site", "b")[0] == 0
    rows = read_manifest(tmp_path / "harmonised.csv")
    assert [row.label.name for row in rows] == ["s7_gt.nii", "s8_gt.nii"]
    assert medisent.read_volume(rows[0].image).synthetic
    assert "exists already" in cli(*given)[1]


def test_the_evaluation_finds_the_sites_in_the_original_scans(sites, trained, run, tmp_path):
    summary = medisent.evaluate(sites, trained, judge=run, output_dir=tmp_path).summary
    assert summary["scans"].tolist() == ["original", "outline", "histogram matching", "harmonised"]
    assert summary.loc[0, ["linear", "chance", "linear_removed"]].tolist() == [1, 0.5, 0]
    assert summary["dice"][0] == pytest.approx(medisent.evaluate(sites, run).scores["dice"].mean())


def test_one_site_is_too_few(sites, tmp_path):
    (tmp_path / "m.csv").write_text(sites.read_text().replace(",b,", ",a,"))
    with pytest.raises(MedisentError, match="2 to 200 domains"):
        medisent.train("harmonisation", tmp_path / "m.csv", tmp_path / "run", None, SMALL)
