"""The `sequential_vae` bundle, on hearts that beat."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributions

import medisent
from medisent import MedisentError
from medisent.apps.representation.phantoms import beating_heart, write_beating_phantom
from medisent.apps.representation.sequential import kl_between
from medisent.losses.disentanglement import Posterior

SMALL = {"model.widths": [8, 16], "training.batch_size": 32, "training.validations": 1}


@pytest.fixture(scope="module")
def beating(tmp_path_factory):
    return write_beating_phantom(tmp_path_factory.mktemp("beating"), count=48)


@pytest.fixture(scope="module")
def trained(beating):
    given = SMALL | {"training.steps": 600, "training.learning_rate": 0.004}
    return medisent.train("sequential_vae", beating, beating.with_name("run"), None, given)


def test_each_code_tells_its_own_part_and_not_the_other(beating, trained, tmp_path):
    found = medisent.evaluate(beating, trained, output_dir=tmp_path).summary.set_index("code")
    assert found.loc["static", ["subject_chance", "phase_chance"]].tolist() == [1 / 12, 1 / 4]
    assert found["subject"]["static"] > 0.9 > 0.25 > found["subject"]["dynamic"]
    assert found["phase"]["dynamic"] > 0.7 > 0.45 > found["phase"]["static"]
    assert (
        medisent.explain(trained, beating).scores["static"]["subject"] == found["subject"]["static"]
    )


def test_a_heart_takes_on_anothers_timing(trained, cli, tmp_path):
    heart, donor = beating_heart(30), beating_heart(31)
    donor = medisent.Volume(np.roll(donor.array, 8, 3), donor.affine)
    paths = heart.save(tmp_path / "a.nii"), donor.save(tmp_path / "b.nii")
    assert cli("swap-beat", *paths, "--model", trained, "-o", tmp_path / "c.nii.gz")[0] == 0
    made = medisent.read_volume(tmp_path / "c.nii.gz")
    assert made.synthetic
    near, far = (np.abs(made.array.mean(3) - v.array.mean(3)).mean() for v in (heart, donor))
    assert near < 0.6 * far
    rolled, plain = (np.abs(made.array - np.roll(heart.array, n, 3)).mean() for n in (8, 0))
    assert rolled < plain


def test_a_cine_has_one_static_code_wherever_it_begins(beating, trained, cli, tmp_path):
    assert cli("encode", beating, "--model", trained, "-o", tmp_path)[0] == 0
    table = pd.read_csv(tmp_path / "codes.csv").query("subject == 'h000'")
    assert table[["static0", "dynamic0"]].nunique().tolist() == [1, 16]
    heart = beating_heart(0)
    codes = medisent.load(trained).encode(medisent.Volume(np.roll(heart.array, 5, 3), heart.affine))
    np.testing.assert_allclose(np.roll(codes, -5, 0), table.filter(regex=r"\d"), atol=1e-3)


def test_single_frames_are_refused(blobs, trained, tmp_path):
    with pytest.raises(MedisentError, match="whole cines of at least 4 frames"):
        medisent.train("sequential_vae", blobs, tmp_path, None, SMALL)
    with pytest.raises(MedisentError, match="whole cines of at least 4 frames"):
        medisent.load(trained).encode(beating_heart(0).at(0))


def test_the_kl_from_the_learnt_prior():
    a, b, c, d = torch.randn(4, 5, 3)
    normals = distributions.Normal(a, (b / 2).exp()), distributions.Normal(c, (d / 2).exp())
    wanted = distributions.kl_divergence(*normals).sum(1).mean()
    torch.testing.assert_close(kl_between(Posterior(a, b, a), c, d), wanted)
