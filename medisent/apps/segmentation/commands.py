"""The commands of the runs that segment."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import medisent
from medisent.errors import SettingsError
from medisent.inference.commands import (
    BatchOptions,
    DatasetDir,
    Device,
    Modality,
    Output,
    Overwrite,
    Run,
    Series,
    Split,
    Trust,
    batch_command,
)


@batch_command
def segment(
    batch: BatchOptions,
    model: Annotated[
        list[Path] | None,
        Option(
            metavar="RUN",
            help="A trained run; repeat the option for an ensemble. Default: cardiac_cine.",
        ),
    ] = None,
    probabilities: Annotated[
        bool,
        Option(
            "--probabilities", help="Also write each class's probabilities, and an uncertainty map."
        ),
    ] = False,
    report: Annotated[bool, Option(help="Write index.html, and a page for each case.")] = True,
    dicom_seg: Annotated[bool, Option("--dicom-seg", help="Also write DICOM-SEG.")] = False,
    rtstruct: Annotated[bool, Option("--rtstruct", help="Also write RTSTRUCT.")] = False,
    seg_nrrd: Annotated[bool, Option("--seg-nrrd", help="Also write Slicer's .seg.nrrd.")] = False,
    phases: Annotated[
        str | None,
        Option(
            help="Which frames of a cine to export as DICOM-SEG, RTSTRUCT or .seg.nrrd: "
            "ed-es or all. Default: ed-es for a heart."
        ),
    ] = None,
    papillary: Annotated[
        Literal["blood", "muscle"] | None,
        Option(help="Whether a heart's papillary muscles count as blood or as muscle."),
    ] = None,
    modality: Modality = None,
) -> None:
    """Write masks, volumes and pages to review. A rerun keeps finished and corrected masks."""
    from medisent.apps.segmentation.model import Segmenter
    from medisent.catalogue.bundles import DEFAULT_MODEL

    segmenter = batch.load(model or DEFAULT_MODEL, "segment")
    if modality and segmenter.modalities:
        segmenter.side(modality)  # refuses one that it does not know
    if papillary and not segmenter.needs(Segmenter).options.cardiac:
        raise SettingsError("--papillary needs a model of hearts. Leave it out.")
    further: dict[str, Any] = {"papillary": papillary} if papillary else {}
    further |= {"dicom_seg": dicom_seg, "rtstruct": rtstruct, "seg_nrrd": seg_nrrd}
    further["probabilities"] = probabilities
    batch.write(segmenter, modality, None, **further, phases=phases, report=report)


def adapt(
    run: Annotated[Path, Argument(help="The folder that training wrote.")],
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", help="Scans, folders or manifests of one site.")
    ],
    output: Output,
    series: Series = None,
    split: Split = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Re-estimate a run's batch norms on a new site's unlabelled scans."""
    from medisent.apps.segmentation.adaptation import adapt_run
    from medisent.apps.segmentation.model import Segmenter
    from medisent.catalogue.bundles import find_run
    from medisent.inference.loading import load_run

    model = load_run(find_run(run), device, {}, trust=trust).needs(Segmenter)
    found = model.find(inputs, series=series, split=split, dataset_dir=dataset_dir)
    adapt_run(find_run(run), model, found, output.expanduser(), overwrite=overwrite)


def mix(
    recipient: Annotated[Path, Argument(help="The scan whose style and surroundings are kept.")],
    donor: Annotated[Path, Argument(help="The scan that gives the structures.")],
    output: Output,
    model: Run,
    classes: Annotated[str, Option(help="The classes to take from the donor, such as myo,lv.")],
    labels: Annotated[
        tuple[Path, Path] | None,
        Option(
            help="The labels of the recipient and of the donor. Default: the model segments "
            "both scans."
        ),
    ] = None,
    label_classes: Annotated[
        str | None, Option(help="What the labels' values mean, such as 'rv=1 myo=2 lv=3'.")
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Render a new labelled scan from two, with an sdnet run; marked as synthetic."""
    from medisent.inference.inputs import files_of, refuse_replacing
    from medisent.io.atomic import refuse_existing
    from medisent.reports.changes import write_mix_report

    names = "mixed.nii.gz", "mixed_gt.nii.gz", "report.html"
    paths = [output.expanduser() / name for name in names]
    refuse_replacing(paths, files_of([], recipient, donor, *labels or ()))
    refuse_existing(*paths, overwrite=overwrite)
    loaded = medisent.load(model, device, trust=trust)
    scans = [medisent.read_volume(path) for path in (recipient, donor)]
    made = medisent.mix(
        loaded, scans[0], scans[1], classes, labels=labels, label_classes=label_classes
    )
    for volume, path in zip(made, paths, strict=False):
        volume.save(path, overwrite=overwrite)
    write_mix_report(paths[2], scans[0], scans[1], *made)
    typer.echo(f"Wrote {', '.join(names)} to {output}.", err=True)


COMMANDS = [segment, adapt, mix]
