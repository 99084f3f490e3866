import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch

import medisent
from medisent import MedisentError, Volume
from medisent.networks.munit import HeldNorm, Translator
from tests.helpers import TINY, blob, oblique, provenance, read_rows, reorder, save, write_rows
from tests.modalities import MUNIT, REGISTRATION, shaded_blob, write_two_modalities

#: With no change of appearance, only the translator can bridge the modalities.
PLAIN = {"data.gin": 0, "data.gain": 1, "data.gamma": 1, "data.target": "b", "training.steps": 400}
LEARNT = PLAIN | {
    "model.pseudo_labels": 0,
    "training.weights.structure": 0,
    "training.weights.realism": 3,
    "model.strategy": "translation",
}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_two_modalities(tmp_path_factory.mktemp("modalities"))


@pytest.fixture(scope="module")
def munit(manifest):
    return medisent.train("munit", manifest, manifest.with_name("run"), overrides=MUNIT | LEARNT)


@pytest.fixture(scope="module")
def translator(munit):
    return medisent.load(munit, "cpu")


@pytest.fixture(scope="module")
def scan():
    return Volume(blob(40)[0], oblique((1.5, 1.5, 6)))


def shades(volume, seed=40):
    return [volume.array[blob(seed)[1] == value].mean() for value in range(3)]


def test_translations_have_the_targets_contrast(translator, scan):
    background, ring, disc = shades(scan)
    assert background < ring < disc
    for options in ({}, {"reference": Volume(shaded_blob(41)[0], scan.affine)}):
        background, ring, disc = shades(translator.translate(scan, "a", "B", **options))
        assert ring + 0.1 < background < disc - 0.1


def test_it_segments_the_modality_that_a_unet_cannot(translator, manifest, tmp_path):
    unet = medisent.train("unet", manifest, tmp_path, overrides=TINY | PLAIN)
    ours, theirs = (medisent.evaluate(manifest, run).scores for run in (translator, unet))
    ours, theirs = (table.groupby("modality")["dice"].mean() for table in (ours, theirs))
    assert min(ours["a"], ours["b"], theirs["a"]) > 0.8 > 0.7 > theirs["b"]


@pytest.mark.parametrize("strategy", ["content", "translation"])
def test_target_labels_change_no_weight(manifest, tmp_path, strategy):
    rows, settings = read_rows(manifest), MUNIT | {"model.strategy": strategy}
    bare = [row | {"label": "", "classes": ""} if row["modality"] == "b" else row for row in rows]
    a, b = (
        write_rows(tmp_path / f"{n}.csv", [r for r in bare if r["modality"] == n]) for n in "ab"
    )
    first = medisent.train("munit", [a, b], tmp_path / "1", overrides=settings)
    ordered = write_rows(tmp_path / "m.csv", sorted(rows, key=lambda row: row["modality"]))
    named = settings | {"data.target": "B"}
    second = medisent.train("munit", ordered, tmp_path / "2", overrides=named)
    assert provenance(first)["weights_sha256"] == provenance(second)["weights_sha256"]
    assert medisent.load(first).modalities == ["a", "b"]


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        ({"modality": "a"}, {}, "two modalities, but has a"),
        ({}, {}, "source modality could be a or b"),
        ({}, {"data.target": "lge"}, "no training row has that"),
        ({}, {"data.source": "a", "data.target": "A"}, "two different"),
        ({}, {"data.channels": "a,b"}, "data.channels"),
    ],
)
def test_unclear_modalities_are_refused(manifest, tmp_path, change, settings, words):
    rows = write_rows(tmp_path / "m.csv", [row | change for row in read_rows(manifest)])
    with pytest.raises(MedisentError, match=words):
        medisent.train("munit", rows, tmp_path / "run", overrides=MUNIT | settings)
    assert not (tmp_path / "run").exists()


def test_styles_are_repeatable_and_a_reference_sets_the_units(translator, scan):
    first, again, other = (translator.translate(scan, seed=seed).array for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)
    like = Volume(1000 * shaded_blob(41)[0], scan.affine)
    assert 700 < shades(translator.translate(scan, reference=like))[2] < 1100


def test_the_order_of_axes_and_frames_does_not_matter(translator, scan):
    plain, turn = translator.translate(scan), ((2, 0, 1), (-1, 1, -1))
    turned = translator.translate(Volume(*reorder(scan.array, scan.affine, *turn)))
    np.testing.assert_allclose(turned.array, reorder(plain.array, scan.affine, *turn)[0], atol=1e-4)
    cine = translator.translate(replace(scan, array=np.stack([scan.array] * 2, -1)))
    np.testing.assert_allclose(cine.array[..., 1], plain.array, atol=1e-5)


def test_slices_stay_steady_where_their_own_norms_would_flicker():
    torch.manual_seed(0)
    options = {"content": 8, "style": 4, "width": 8, "blocks": (1, 1), "decoder": "adain"}
    network, style = Translator(2, shared=True, **options), torch.randn(1, 4)
    slices = 0.1 * torch.rand(1, 1, 96, 32).repeat(2, 1, 1, 1)
    slices[1, :, :16] = 1
    held, free = (
        network(slices, style, 0, 1, **n)[..., 64:, :] for n in ({"norm": HeldNorm()}, {})
    )
    torch.testing.assert_close(held[0], held[1])
    assert (free[0] - free[1]).abs().mean() > 0.01


def test_the_command_marks_its_outputs_and_keeps_their_grid(munit, manifest, cli, tmp_path):
    command = "translate", manifest, "--model", munit, "-o", tmp_path
    assert cli(*command)[0] == 0
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "report.html",
        "s10_translated.nii.gz",
        "s8_translated.nii.gz",
    ]
    made, source = (
        nib.load(tmp_path / "s8_translated.nii.gz"),
        nib.load(manifest.with_name("s8.nii.gz")),
    )
    assert made.header["descrip"].item().startswith(b"SYNTHETIC")
    assert made.shape == source.shape
    assert np.array_equal(made.affine, source.affine)
    assert medisent.read_volume(tmp_path / "s8_translated.nii.gz").synthetic
    assert not medisent.read_volume(manifest.with_name("s8.nii.gz")).synthetic
    for more, words in [
        ((), "exists already"),
        (("--target", "c"), "knows the modalities a and b"),
    ]:
        code, text = cli(*command, *more)
        assert (code, words in text) == (2, True)
    assert cli(*command, "--target", "a")[1].count("exists already") == 1
    assert cli(*command, "--target", "a", "--overwrite")[0] == 0
    assert (tmp_path / "s9_translated.nii.gz").exists()


def test_a_run_refuses_what_it_cannot_do(model, translator, scan):
    with pytest.raises(MedisentError, match="sdnet run cannot translate"):
        model.translate(scan)
    with pytest.raises(MedisentError, match="munit run cannot register"):
        translator.register(scan, scan)


@pytest.mark.usefixtures("short_decoders")
def test_explain_measures_both_directions(munit, manifest, tmp_path):
    rows = [row | {"label": ""} for row in read_rows(manifest)]
    medisent.explain(munit, write_rows(tmp_path / "m.csv", rows), tmp_path)
    found = json.loads((tmp_path / "disentanglement.json").read_text())["translation"]
    real, translated = found["a"]["brightness"]["myo"]
    assert translated < 0 < real
    assert min(found["a"]["dice"], found["b"]["dice"]) > 0.7
    assert "Style swaps" in (tmp_path / "report.html").read_text()


def test_separate_networks_are_chosen_by_modality(manifest, scan, cli, tmp_path):
    settings = MUNIT | {
        "data.target": "b",
        "model.shared": False,
        "model.decoder": "spade",
        "model.strategy": "content",
    }
    model = medisent.load(medisent.train("munit", manifest, tmp_path / "run", overrides=settings))
    image = torch.rand(2, 1, 24, 24)
    source, target = (model.network.of_side(side)(image) for side in (0, 1))
    assert not torch.allclose(source, target)
    torch.testing.assert_close(model.for_modality("a").network(image), source)
    mixed = model.network.with_bottleneck(image, torch.tensor([1, 0]))[0]
    torch.testing.assert_close(mixed, torch.stack([target[0], source[1]]))
    with pytest.raises(MedisentError, match="not 'c'"):
        model.segment(scan, modality="c")
    options = "--model", tmp_path / "run", "-o", tmp_path / "masks", "--modality", "A"
    assert cli("segment", manifest, *options)[0] == 0
    assert sorted(p.name for p in (tmp_path / "masks").glob("*.gz")) == ["s10.nii.gz", "s8.nii.gz"]


@pytest.mark.parametrize("source", ["a", "b"])
def test_registration_takes_the_translator_either_way_round(
    munit, translator, manifest, scan, tmp_path, source
):
    settings = {"model.translator": str(munit), "data.source": source, "training.steps": 2}
    run = medisent.train("registration", manifest, tmp_path, overrides=settings)
    image, taken = torch.rand(1, 1, 24, 24), medisent.load(run)

    def a_to_b(model):
        a, b = model.side("a"), model.side("b")
        return model.translator(image, model.translator.style(image, b), a, b)

    torch.testing.assert_close(a_to_b(taken), a_to_b(translator))
    assert taken.modalities[0] == source
    assert str(munit) not in (run / "configs/train.json").read_text()
    assert "reconstruction" not in read_rows(run / "history.csv")[0]


def test_a_translator_that_does_not_fit_is_refused(munit, run, manifest, tmp_path):
    for settings, words in [
        ({"model.translator": str(run)}, "has no translator"),
        ({"data.target": "flair"}, "between a and b, not flair"),
        ({"data.spacing_mm": [3, 3]}, "needs data.spacing_mm"),
    ]:
        settings = REGISTRATION | {"model.translator": str(munit)} | settings
        with pytest.raises(MedisentError, match=words):
            medisent.train("registration", manifest, tmp_path / "run", overrides=settings)


@pytest.mark.usefixtures("studies_in_process")
def test_a_study_counts_it_as_adaptation(manifest, tmp_path):
    changes = MUNIT | {
        "methods": "munit_content",
        "baseline": "munit_content",
        "data.source": "a",
        "data.target": "b",
    }
    result = medisent.study("cine_to_lge", manifest, tmp_path, changes)
    assert not result.failures
    assert set(result.scores["modality"]) == {"a", "b"}
    assert "munit_content (adaptation)" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("bundle", ["munit", "registration"])
def test_a_run_in_mixed_precision_resumes(manifest, tmp_path, bundle):
    of_target = {"data.target": "b", "training.precision": "bfloat16", "data.stains": 1}
    settings = (MUNIT if bundle == "munit" else REGISTRATION) | of_target
    medisent.train(bundle, manifest, tmp_path, overrides=settings)
    medisent.train(bundle, manifest, tmp_path, overrides={"training.steps": 6}, resume=True)
    assert provenance(tmp_path)["steps"] == 6
    swapped = [r | {"modality": "a"} if r["subject"] == "s1" else r for r in read_rows(manifest)]
    swapped[1]["label"] = ""
    with pytest.raises(MedisentError, match="other scans"):
        medisent.train(bundle, write_rows(tmp_path / "m.csv", swapped), tmp_path, resume=True)


def train_on_mr_and_ct(tmp_path, unlabelled):
    rows, affine = [], np.diag([1.5, 1.5, 6, 1])
    for seed in range(4):
        image, label = blob(seed)
        row = {"subject": seed, "modality": "mr", "classes": "myo=1 lv=2"}
        row["label"] = save(tmp_path / f"{seed}_gt.nii", label, affine)
        if seed % 2:
            image = np.choose(label, (-100.0, 40, 140)) + seed
            image[:6], image[-2:] = -1000, 1200
            row["modality"] = "ct"
        if row["modality"] == unlabelled:
            row |= {"label": "", "classes": ""}
        rows.append(row | {"image": save(tmp_path / f"{seed}.nii", image, affine)})
    given = MUNIT | {"training.steps": 2, "data.validation": 0}
    run = medisent.train("munit", write_rows(tmp_path / "m.csv", rows), tmp_path / "r", None, given)
    return medisent.load(run), *(medisent.read_volume(row["image"]) for row in rows[:2])


def test_a_labelled_ct_beside_mr_gets_a_window_around_its_labels(tmp_path):
    model, _, ct = train_on_mr_and_ct(tmp_path, unlabelled="mr")
    air, _, myocardium, blood, bone = model.prepare([ct])["image"].unique().tolist()
    assert (air, bone) == (0, 1)
    assert blood - myocardium > 100 / 400, "narrower than the window for soft tissue"


def test_a_ct_beside_mr_gets_a_window_and_is_known_by_its_voxels(tmp_path):
    model, mr, ct = train_on_mr_and_ct(tmp_path, unlabelled="ct")
    assert model.prepare([ct])["image"].unique().tolist() == pytest.approx(
        [0, 0.1525, 0.5025, 0.7525, 1]
    )
    bright = medisent.Volume(1000.0 * mr.array, mr.affine)
    torch.testing.assert_close(*(model.prepare([scan])["image"] for scan in (mr, bright)))
    assert -160 <= model.translate(mr).array.min() < model.translate(mr).array.max() <= 240
    assert np.abs(model.translate(mr).array).max() > 2, "in HU"
