"""A run for other programs: its network as ONNX or TorchScript, or all of it as a zipped bundle."""

import io
import logging
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from medisent.catalogue.bundles import find_run
from medisent.catalogue.configs import config_files
from medisent.errors import SettingsError, require_extra, suggest
from medisent.inference.loading import load_run
from medisent.io.atomic import refuse_existing, write_bytes
from medisent.io.volume import PathLike
from medisent.networks import graphs
from medisent.runs import folder as runs
from medisent.settings import per_axis

logger = logging.getLogger(__name__)

FORMATS = ("onnx", "torchscript", "bundle")
#: What a zipped bundle takes from the run as it is. Nothing else can get into it.
COPIED = (
    runs.WEIGHTS, *runs.FITTED, "LICENSE", "docs/README.md", "docs/data_license.txt",
    "provenance.json", "history.csv",
)  # fmt: skip


def export(
    run: PathLike,
    output_dir: PathLike,
    formats: str | Sequence[str] | None = None,
    *,
    overwrite: bool = False,
    trust: bool = False,
) -> dict[str, Path]:
    """Export a run, and return each format's file. Every format is checked before any is written.

    Args:
        run: The folder that training wrote, or `cardiac_cine`.
        output_dir: Gets `model.onnx`, `model.ts` and `<run's name>.zip`.
        formats: Some of `onnx`, `torchscript` and `bundle`. By default all that suit the run.
        overwrite: Whether existing files may be replaced.
        trust: Whether the run may name any code, as for `load`.
    """
    folder, wanted = find_run(run), _chosen(FORMATS if formats is None else formats)
    model = load_run(folder, "cpu", {}, trust=trust)
    if not (traced := model.settings.model.TRACEABLE):
        if formats is not None and wanted != ["bundle"]:
            raise SettingsError(
                f"A {model.settings.bundle.name} run takes more than an image, so one graph cannot "
                "stand for it. Give --format bundle."
            )
        wanted = ["bundle"]
    name = re.sub(r"[^\w-]", "_", folder.resolve().name)
    files = dict(zip(FORMATS, ("model.onnx", "model.ts", f"{name}.zip"), strict=True))
    paths = {kind: Path(output_dir).expanduser() / files[kind] for kind in wanted}
    refuse_existing(*paths.values(), overwrite=overwrite)
    if "onnx" in wanted:
        require_extra("Export to ONNX", "onnx", "onnx", "onnxruntime")
    configs = config_files(runs.read_configs(folder))
    described = {
        f"{name}.json": configs[f"configs/{name}.json"] for name in ("metadata", "inference")
    }
    options, data, made, errors = model.settings.model, model.settings.data, {}, {}
    size = per_axis(data.patch_size or [64], options.spatial_dims)
    images = graphs.sample_images(options.channels(data), size, fixed=options.has_fixed_size)
    if "onnx" in wanted:
        made["onnx"], errors["ONNX"] = graphs.to_onnx(model.network, images, described)
    if traced and wanted != ["onnx"]:
        script = graphs.to_torchscript(model.network, images, described)
        made["torchscript"], errors["TorchScript"] = script
    if "bundle" in wanted:
        content = {
            file: (folder / file).read_bytes() for file in COPIED if (folder / file).exists()
        }
        content |= {file: text.encode() for file, text in configs.items()}
        content |= {"models/model.ts": made["torchscript"]} if traced else {}
        made["bundle"] = _zipped(name, content)
    for kind, path in paths.items():
        write_bytes(path, made[kind])
        logger.info("Wrote %s.", path)
    if differences := ", ".join(f"{kind} {error:.1e}" for kind, error in errors.items()):
        logger.info("Largest difference from torch, at three sizes: %s.", differences)
    return paths


def _chosen(formats: str | Sequence[str]) -> list[str]:
    texts = [formats] if isinstance(formats, str) else formats
    names = [name.strip().lower() for text in texts for name in text.split(",")]
    for name in names or [""]:
        if name not in FORMATS:
            raise SettingsError(f"There is no format {name!r}. {suggest(name, FORMATS)}")
    return [name for name in FORMATS if name in names]


def _zipped(name: str, files: Mapping[str, bytes]) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(files):
            archive.writestr(f"{name}/{path}", files[path])
    return stream.getvalue()
