"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import logging
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import medisent
from medisent import apps
from medisent.cli import measure, sharing
from medisent.cli.groups import GroupedCommands
from medisent.errors import MedisentError, MedisentWarning, SettingsError
from medisent.inference.commands import (
    AnyModality,
    Command,
    DatasetDir,
    Device,
    Manifests,
    Modality,
    Output,
    Overwrite,
    Series,
    Set,
    Split,
    Trust,
    parse_overrides,
    under_torchrun,
)

app = typer.Typer(
    cls=GroupedCommands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"medisent {medisent.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Medical-image segmentation that separates anatomy from style. For research only."""


@app.command()
def demo(
    output: Output = Path("demo"),
    assignments: Set = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train on a synthetic cine and write a report; needs no data."""
    from medisent.cli.demo import run_demo

    run_demo(output, parse_overrides(assignments), device=device, overwrite=overwrite)


@app.command()
def phantom(
    kind: Annotated[
        Literal["cine", "factors", "growing", "beating", "sprites"],
        Argument(help="The kind of data set."),
    ],
    output: Output,
    overwrite: Overwrite = False,
) -> None:
    """Write a synthetic data set: one of four kinds of hearts, or sprites with known factors."""
    from medisent.apps.representation import phantoms
    from medisent.data.phantoms import factors as factor_phantom
    from medisent.data.phantoms.heart import write_phantoms
    from medisent.io.atomic import refuse_existing

    folder = output.expanduser()
    names = "manifest.csv", "hearts.nii.gz", "sprites.nii.gz", "cines/h000.nii.gz"
    refuse_existing(*(folder / name for name in names), overwrite=overwrite)
    writers: dict[str, Callable[[Path], Path]] = {
        "cine": lambda place: write_phantoms(place, subjects=6),
        "factors": factor_phantom.write_factor_phantom,
        "growing": factor_phantom.write_growing_phantom,
        "beating": phantoms.write_beating_phantom,
        "sprites": phantoms.write_sprites,
    }
    path = writers[kind](folder)
    typer.echo(f"Wrote {path}.", err=True)


@app.command()
def bundles(name: Annotated[str | None, Argument(metavar="[NAME]")] = None) -> None:
    """List the bundles and recipes, or print one bundle's folder."""
    from medisent.catalogue.bundles import TRAINED, bundle_names, find_bundle, recipe_names
    from medisent.resources import BUNDLES

    if name is not None:
        typer.echo(BUNDLES / name if name in TRAINED else find_bundle(name).folder)
        return
    for trained, about in TRAINED.items():
        typer.echo(f"{trained:16}{about['description']}")
    for bundle in map(find_bundle, bundle_names()):
        typer.echo(f"{bundle.name:16}{bundle.description}")
    typer.echo(f"\nRecipes: {', '.join(recipe_names())}")


@app.command()
def manifest(
    dataset: Annotated[
        str,
        Argument(
            help="The folder's layout: acdc, mnms, mnms2, mscmrseg, brats, decathlon, "
            "nnunet or folders; or results, for a folder that `segment` wrote."
        ),
    ],
    folder: Annotated[Path, Argument(help="The unpacked data set, or the results folder.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The CSV to write.")],
    classes: Annotated[str, Option(help="What label values mean, such as 'lv=1 myo=2'.")] = "",
    domain: Annotated[str, Option(help="The domain of every row.")] = "",
    modality: Annotated[str, Option(help="The modality of every row.")] = "",
    overwrite: Overwrite = False,
) -> None:
    """Write the manifest of a public data set, a folder of scans, or a results folder."""
    from medisent.data.manifests.importers.write import write_manifest

    given = {"classes": classes, "domain": domain, "modality": modality}
    columns = {name: text for name, text in given.items() if text}
    remarks = {}
    if dataset.lower() == "results":
        from medisent.results.training_manifest import write_results_manifest

        rows = write_results_manifest(folder.expanduser(), output, columns, overwrite=overwrite)
    else:
        rows, about = write_manifest(dataset, folder, output, columns=columns, overwrite=overwrite)
        remarks = {"Cite": about.citation, "Terms": about.terms, "Note": about.hint}
    subjects, labelled = {row["subject"] for row in rows}, sum(bool(row["label"]) for row in rows)
    typer.echo(
        f"Wrote {output}: {len(rows)} images of {len(subjects)} subjects, {labelled} labelled."
    )
    for title, text in remarks.items():
        if text:
            typer.echo(f"{title}: {text}.")


@app.command()
def check(
    paths: Annotated[list[Path], Argument(metavar="MANIFEST... | FOLDER | SCAN")],
    series: Series = None,
    dataset_dir: DatasetDir = None,
) -> None:
    """List every problem of a manifest, or the scans in a folder."""
    from medisent.cli.check import run_check

    raise typer.Exit(run_check(paths, series=series, dataset_dir=dataset_dir))


@app.command()
def plan(
    manifests: Manifests,
    bundle: Annotated[
        str, Option(metavar="NAME", help="A bundle, or a run to fine-tune.")
    ] = "unet",
    recipe: Annotated[
        str | None,
        Option(metavar="NAME_OR_FILE", help="A recipe's name, or a YAML file of settings."),
    ] = None,
    assignments: Set = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    trust: Trust = False,
) -> None:
    """Print the settings that training would choose, and why. Nothing is trained or written."""
    from medisent.runs.reasons import preview_plan

    overrides = parse_overrides(assignments)
    given = bundle, manifests, recipe, overrides, dataset_dir
    typer.echo(preview_plan(*given, device=device, trust=trust))


@app.command()
@under_torchrun
def train(
    bundle: Annotated[
        str,
        Argument(
            help="A bundle, such as unet or sdnet (see `medisent bundles`), or a run to fine-tune."
        ),
    ],
    manifests: Manifests,
    output: Output,
    recipe: Annotated[
        str | None,
        Option(metavar="NAME_OR_FILE", help="A recipe's name, or a YAML file of settings."),
    ] = None,
    assignments: Set = None,
    folds: Annotated[
        int | None,
        Option(help="Cross-validate over this many folds. The run is then the folds' ensemble."),
    ] = None,
    splits: Annotated[
        Path | None, Option(metavar="FILE", help="Take the folds from nnU-Net's splits_final.json.")
    ] = None,
    slurm: Annotated[
        bool, Option("--slurm", help="Submit the folds as a Slurm job array.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Train a model on a manifest, or on the folder of an nnU-Net or Decathlon data set."""
    medisent.train(
        bundle,
        manifests,
        output,
        recipe,
        parse_overrides(assignments),
        folds=folds,
        splits=splits,
        slurm=slurm,
        dataset_dir=dataset_dir,
        device=device,
        resume=resume,
        overwrite=overwrite,
        trust=trust,
    )


@app.command()
@under_torchrun
def evaluate(
    manifests: Manifests,
    output: Output,
    model: Annotated[
        list[Path] | None,
        Option(metavar="RUN", help="A run to score, or cardiac_cine. Repeat it for an ensemble."),
    ] = None,
    masks: Annotated[
        Path | None, Option(metavar="DIR", help="A folder of masks to score, in place of --model.")
    ] = None,
    classes: Annotated[
        str | None,
        Option(
            help="What the masks' values mean, such as 'lv=1 myo=2', if they differ from "
            "the labels' values."
        ),
    ] = None,
    tolerance_mm: Annotated[float, Option(help="The tolerance of the surface Dice, in mm.")] = 2.0,
    judge: Annotated[
        Path | None,
        Option(
            metavar="RUN",
            help="A separately trained segmentation model, which scores synthetic scans.",
        ),
    ] = None,
    modality: Modality = None,
    split: Split = None,
    assignments: Set = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Score a model, or a folder of masks, against the labels or attributes."""
    from medisent.inference.batch import exit_code

    if assignments and not model:
        raise SettingsError("--set changes a model's settings, so it needs --model.")
    overrides = parse_overrides(assignments)
    result = medisent.evaluate(
        manifests,
        medisent.load(model, device, overrides=overrides, trust=trust) if model else None,
        masks=masks,
        output_dir=output,
        split=split,
        judge=judge,
        device=device,
        modality=modality,
        classes=classes,
        tolerance_mm=tolerance_mm,
        dataset_dir=dataset_dir,
        overwrite=overwrite,
        trust=trust,
        distributed=True,
    )
    raise typer.Exit(exit_code(result.failures))


@app.command()
def compare(
    manifests: Manifests,
    output: Output,
    model: Annotated[
        list[Path] | None, Option(metavar="RUN", help="A run, or cardiac_cine. Repeat it for more.")
    ] = None,
    masks: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="A folder of masks, from any program. Repeat it for more."),
    ] = None,
    classes: Annotated[
        str | None,
        Option(
            help="What the masks' values mean, such as 'lv=1 myo=2', if they differ from "
            "the labels' values."
        ),
    ] = None,
    tolerance_mm: Annotated[float, Option(help="The tolerance of the surface Dice, in mm.")] = 2.0,
    modality: AnyModality = None,
    split: Split = None,
    assignments: Set = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Compare models and folders of masks on the same scans, paired by subject."""
    from medisent.inference.batch import exit_code

    if assignments and not model:
        raise SettingsError("--set changes the models' settings, so it needs --model.")
    how: dict[str, Any] = {"overrides": parse_overrides(assignments), "trust": trust}
    result = medisent.compare(
        manifests,
        [medisent.load(run, device, **how) if assignments else run for run in model or ()],
        masks=masks or [],
        output_dir=output,
        split=split,
        modality=modality,
        classes=classes,
        tolerance_mm=tolerance_mm,
        dataset_dir=dataset_dir,
        device=device,
        overwrite=overwrite,
        trust=trust,
    )
    raise typer.Exit(exit_code(result.failures))


@app.command()
def explain(
    run: Annotated[Path, Argument(help="A run of sdnet, munit, vae or infogan.")],
    manifests: Manifests,
    output: Output,
    split: Split = None,
    directions: Annotated[
        bool, Option("--directions", help="Also find and draw directions in the decoder's code.")
    ] = False,
    classifier: Annotated[
        Path | None,
        Option(
            metavar="RUN", help="A midnet run. Also find the direction that changes its answer."
        ),
    ] = None,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Draw and measure a run's anatomy and style, or its latent code."""
    medisent.explain(
        run,
        manifests,
        output,
        split=split,
        directions=directions,
        classifier=classifier,
        dataset_dir=dataset_dir,
        device=device,
        overwrite=overwrite,
        trust=trust,
    )


@app.command()
def study(
    design: Annotated[
        str,
        Argument(
            metavar="NAME_OR_FILE",
            help="A YAML file, or a ready study such as mnms, spinal, cine_to_lge or phantom.",
        ),
    ],
    output: Output,
    manifests: Annotated[list[Path] | None, Argument(metavar="MANIFEST...")] = None,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="Change the study, or a setting of every method."
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only print the study's runs and their cost.")
    ] = False,
    nnunet: Annotated[
        bool, Option("--export-nnunet", help="Only write the folds as nnU-Net data sets.")
    ] = False,
    slurm: Annotated[bool, Option("--slurm", help="Submit the runs as a Slurm job array.")] = False,
    dataset_dir: DatasetDir = None,
    device: Device = "auto",
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Train again the runs whose settings or scans have changed."),
    ] = False,
    trust: Trust = False,
) -> None:
    """Train and compare methods on held-out domains or folds. Repeat the command to resume."""
    from medisent.inference.batch import exit_code
    from medisent.studies import study as studies

    given = design, manifests or None, output.expanduser(), parse_overrides(assignments)
    if dry_run:
        typer.echo(studies.dry_run(*given, dataset_dir, slurm=slurm))
    elif nnunet:
        studies.export(*given, dataset_dir, overwrite=overwrite)
    else:
        result = studies.study(
            *given,
            dataset_dir=dataset_dir,
            device=device,
            overwrite=overwrite,
            slurm=slurm,
            trust=trust,
        )
        raise typer.Exit(exit_code(result.failures, "runs or their scans"))


def _commands_of_apps() -> Iterator[Callable[..., None]]:
    """Yield the `COMMANDS` of each app that has a `commands.py`, with segmentation's first."""
    names = [module.name for module in pkgutil.iter_modules(apps.__path__)]
    for name in sorted(names, key=lambda name: name != "segmentation"):
        if find_spec(module := f"medisent.apps.{name}.commands"):
            yield from import_module(module).COMMANDS


for command in _commands_of_apps():
    app.command()(command)
app.command()(measure.measure)
app.command()(sharing.federate)
app.command()(sharing.export)
app.command()(sharing.upgrade)
for registered in app.registered_commands:
    registered.cls = Command


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    kind = "Warning" if issubclass(category, MedisentWarning) else category.__name__
    typer.echo(f"{kind}: {message}", err=True)


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit with 0 if done, 1 if some scans gave no output, or 2 if refused."""
    atexit.register(gc.freeze)  # spares the last collection, which takes half a second with torch
    if arguments is None:  # imports make a million objects, and sweeping those frees nothing
        gc.set_threshold(100_000)
    logger, handler = logging.getLogger("medisent"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(action="default", category=MedisentWarning):
            warnings.showwarning = _show_warning
            app(arguments, prog_name="medisent")
    except (MedisentError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
    finally:
        logger.removeHandler(handler)
