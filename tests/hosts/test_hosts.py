"""Exports in MONAI Label's and MONAI Deploy's own classes. `make test-hosts` installs those."""

import shutil
import site
import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import monai
import numpy as np
import pytest

import medisent
from tests import dicom_files
from tests.bundle.test_bundles import _restore_logging  # noqa: F401
from tests.hearts import phantom_cine
from tests.helpers import provenance

UNUSED = (
    "torchvision", "torchvision.utils", "tritonclient", "tritonclient.grpc", "tritonclient.http",
    "tritonclient.grpc.model_config_pb2",
)  # fmt: skip
#: Both hosts compute in float32, also on a processor that has bfloat16.
AS_HOSTS = {"model.precision": "float32"}

pytestmark = [
    pytest.mark.skipif(not find_spec("monailabel"), reason="run `make test-hosts`"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    """Both import packages for what is not used here: debugging pictures, and a remote server."""
    for name in UNUSED:
        monkeypatch.setitem(sys.modules, name, MagicMock())
    monkeypatch.setattr(monai, "__path__", [*monai.__path__, f"{site.getsitepackages()[0]}/monai"])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    shutil.unpack_archive(
        medisent.export("cardiac_cine", folder, "bundle,torchscript")["bundle"], folder
    )
    return folder


def label_mask(bundle, scan):
    from monailabel.tasks.infer.bundle import BundleInferTask

    written, _ = BundleInferTask(str(bundle), {})({"image": str(scan), "device": "cpu"})
    return medisent.read_label(written, like=medisent.read_volume(scan)).array


def test_label_gives_medisents_mask(exported, tmp_path):
    scan = phantom_cine()[0].at(1).save(tmp_path / "a.nii.gz")
    wanted = medisent.load("cardiac_cine", overrides=AS_HOSTS).segment(scan).array
    assert np.unique(wanted).tolist() == [0, 1, 2, 3]
    np.testing.assert_array_equal(label_mask(exported / "cardiac_cine", scan), wanted)


def test_labels_train_button_tunes_the_bundle(exported, tmp_path):
    from monailabel.datastore.local import LocalDatastore
    from monailabel.tasks.train.bundle import BundleTrainTask

    bundle, studies = (
        shutil.copytree(exported / "cardiac_cine", tmp_path / "b"),
        tmp_path / "studies",
    )
    for seed in range(5):
        scan, label = (volume.at(1) for volume in phantom_cine(seed))
        path = scan.save(studies / f"{seed}.nii.gz")
        label.save(studies / f"labels/final/{seed}.nii.gz")
    request = {"model": "cardiac", "device": "cpu", "max_epochs": 1}
    BundleTrainTask(str(bundle), {})(request, LocalDatastore(str(studies)))
    found, before = provenance(bundle), medisent.load("cardiac_cine")
    assert (found["steps"], found["subjects"]["training"]) == (100, 4)
    assert found["started_from"]["weights_sha256"] == before.weights_sha256
    assert found["validation"]["dice"] > 0.9
    tuned = medisent.load(bundle, overrides=AS_HOSTS)
    assert (tuned.classes, tuned.weights_sha256 != before.weights_sha256) == (before.classes, True)
    np.testing.assert_array_equal(label_mask(bundle, path), tuned.segment(path).array)


@pytest.mark.parametrize("given", ["model.ts", "cardiac_cine"])
def test_deploy_gives_medisents_mask_of_a_dicom_series(exported, tmp_path, given):
    from monai.deploy import conditions, core, operators
    from monai.deploy.operators.monai_bundle_inference_operator import IOMapping

    scan, masks = phantom_cine()[0].at(1), []
    dicom_files.export(tmp_path, dicom_files.images(scan.array.astype(np.int16), scan.affine))

    class Keep(core.Operator):
        def setup(self, spec):
            spec.input("pred")

        def compute(self, op_input, op_output, context):
            masks.append(op_input.receive("pred"))

    class App(core.Application):
        def compose(self):
            once, in_memory = (
                conditions.CountCondition(self, 1),
                (core.Image, core.IOType.IN_MEMORY),
            )
            load = operators.DICOMDataLoaderOperator(self, once, input_folder=tmp_path)
            select = operators.DICOMSeriesSelectorOperator(self)
            stack = operators.DICOMSeriesToVolumeOperator(self)
            segment = operators.MonaiBundleInferenceOperator(
                self,
                app_context=core.AppContext({}),
                input_mapping=[IOMapping("image", *in_memory)],
                output_mapping=[IOMapping("pred", *in_memory)],
                bundle_path=exported / given,
            )
            self.add_flow(load, select, {("dicom_study_list",) * 2})
            self.add_flow(select, stack, {("study_selected_series_list",) * 2})
            self.add_flow(stack, segment, {("image",) * 2})
            self.add_flow(segment, Keep(self), {("pred",) * 2})

    App().run()
    wanted = medisent.load("cardiac_cine", overrides=AS_HOSTS).segment(tmp_path).array
    assert np.unique(wanted).tolist() == [0, 1, 2, 3]
    assert (wanted == masks[0].asnumpy().T).mean() > 0.9999
