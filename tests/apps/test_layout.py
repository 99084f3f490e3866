"""A bundle is its app's folder, its entry in `configs/methods`, and its rendered folder."""

import ast
import graphlib
import shutil
from pathlib import Path

import pytest

import medisent
from medisent import MedisentError
from medisent.bundle.render import rendered
from medisent.catalogue import bundles as catalogue
from medisent.io.atomic import write_text
from tests.apps import toy
from tests.bundle.test_bundles import _restore_logging, bundle_run  # noqa: F401


@pytest.fixture
def toy_bundle(tmp_path, monkeypatch):
    configs = shutil.copytree(catalogue.CONFIGS, tmp_path / "configs")
    (configs / "methods/toy.yaml").write_text(toy.ENTRY)
    monkeypatch.setattr(catalogue, "CONFIGS", configs)
    monkeypatch.setattr(catalogue, "BUNDLES", tmp_path / "bundles")
    bundle = catalogue.find_bundle("toy")
    for file, text in rendered("toy").items():
        write_text(bundle.folder / file, text)
    (bundle.folder / "LICENSE").write_text("Any terms")
    return bundle


def test_a_new_bundle_trains_infers_and_is_scored_with_no_change_to_the_package(
    toy_bundle, blobs, model, tmp_path
):
    settings = {"training.steps": 5, "data.patch_size": 16, "data.artefacts": {}}
    run = medisent.train("toy", blobs, tmp_path / "run", overrides=settings)
    options = {"bundle_root": str(run), "manifest": str(blobs), "output_dir": str(tmp_path)}
    bundle_run(run / "configs/inference.json", unit="lux", **options)
    scores = medisent.evaluate(blobs, run).scores["brightness"]
    assert list(scores.index) == ["s5", "s6", "s7"]
    lines = (tmp_path / "brightness.txt").read_text().splitlines()
    assert lines == [f"{case} {value:.2f} lux" for case, value in scores.items()]
    with pytest.raises(MedisentError, match=r"cannot measure brightness\. Give a run of toy\."):
        model.brightness(blobs)


def test_a_model_has_only_its_own_verbs(model):
    assert [verb for verb in ("segment", "translate", "nothing") if hasattr(model, verb)] == [
        "segment"
    ]
    with pytest.raises(MedisentError, match="Give a run of munit or registration"):
        model.translate("scan.nii")


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions, and those for type checking, count too."""
    root = Path(medisent.__file__).parent
    files = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in root.rglob("*.py")
        if path.name != "__init__.py"
    }
    imports = {}
    for name, path in files.items():
        nodes = [n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom)]
        named = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
        imports[name] = (named | {node.module for node in nodes}) & set(files)
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(files) > 100
