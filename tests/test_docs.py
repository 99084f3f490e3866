import re
import runpy
from pathlib import Path

import pytest

import medisent
from medisent.data.manifests.manifest import read_manifest

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("bundles/*/docs/*.md")])


def test_the_settings_page_is_current():
    script = runpy.run_path(ROOT / "docs/make_settings.py")
    assert script["PAGE"].read_text() == script["page"](), "run `make bundles`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_named_settings_exist(page):
    text, settings = page.read_text(), (ROOT / "docs/reference/settings.md").read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for name in re.findall(r"(?<![\w/.])(?:model|data|training)(?:\.|::)(\w+)(?=[`=\" ])", text):
        no_settings = "md", "py", "pt", "ts", "onnx", "classes"
        assert f"| `{name}` |" in settings or name in no_settings, name


@pytest.mark.parametrize("module", ["", "networks", "losses", "transforms", "metrics"])
def test_the_api_page_lists_every_public_name(module):
    page = (ROOT / "docs/reference/api.md").read_text()
    names = getattr(medisent, module, medisent).__all__
    assert not [
        name for name in names if f"`{name}`" not in page and f"medisent.{name}" not in page
    ]


def test_the_benchmarks_page_lists_every_benchmark():
    page = (ROOT / "benchmarks/README.md").read_text()
    scripts = [path.stem for path in ROOT.glob("benchmarks/[a-z]*.py")]
    assert not [name for name in scripts if not re.search(rf"`{name}\b", page)]


def test_the_example_manifest_reads():
    assert len(read_manifest(ROOT / "data_manifests/example.csv")) == 4
