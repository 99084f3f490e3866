import pytest


@pytest.fixture
def segment(cli, run, tmp_path):
    """Segments into `out`, with a model that is not taken for one of hearts."""
    options = "-o", tmp_path / "out", "--model", run, "--set", "model.cardiac=false"
    return lambda *arguments: cli("segment", *arguments, *options)
