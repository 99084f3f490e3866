"""The options that commands share. This module imports little, so that `--help` is quick."""

import functools
import gc
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from medisent.engine.ranks import join, world_size
from medisent.errors import SettingsError

if TYPE_CHECKING:
    from medisent.inference.model import Model

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., None])

Manifests = Annotated[
    list[Path],
    Argument(
        metavar="MANIFEST...",
        show_default=False,
        help="Tables of scans, or folders of nnU-Net or Decathlon data sets.",
    ),
]
Output = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write into.")]
Device = Annotated[str, Option(help="The device to compute on: auto, cpu, mps, cuda or cuda:N.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]
Trust = Annotated[
    bool,
    Option(
        "--trust",
        help="Allow the run or the settings to name any Python class, which can run any code.",
    ),
]
Split = Annotated[
    str | None,
    Option(
        help="Which rows of the manifest to take: train, val, test or all. Default: test, "
        "or all if no row is marked test."
    ),
]
Series = Annotated[
    str | None,
    Option(
        help="Which scan of a DICOM folder to take, as `medisent check FOLDER` lists them; or all."
    ),
]
DatasetDir = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="The folder at which the manifest's relative paths start. Default: the "
        "manifest's folder.",
    ),
]
Set = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="SECTION.KEY=VALUE",
        help="Change a setting, such as training.minutes=5. Repeat the option for more.",
    ),
]
Inputs = Annotated[list[Path], Argument(metavar="INPUT...", help="Scans, folders or manifests.")]
Run = Annotated[Path, Option(metavar="RUN", help="The folder that training wrote.")]
Modality = Annotated[
    str | None,
    Option(
        help="The scans' modality; in a manifest, only rows of this modality are taken. "
        "Default: the run's target modality."
    ),
]
AnyModality = Annotated[
    str | None,
    Option(help="The scans' modality; in a manifest, only rows of this modality are taken."),
]


def under_torchrun(command: Function) -> Function:
    """Mark a command that shares its work out between the ranks of `torchrun`."""
    vars(command)["under_torchrun"] = True
    return command


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector during imports, where it takes a fifth of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # and back: this makes them all old, which are seldom searched
        gc.unfreeze()
        gc.enable()


@dataclass
class BatchOptions:
    """The arguments of every command that takes many scans and writes into a folder."""

    inputs: Inputs
    output: Output
    series: Series = None
    split: Split = None
    assignments: Set = None
    dataset_dir: DatasetDir = None
    device: Device = "auto"
    overwrite: Overwrite = False
    trust: Trust = False

    def load(self, run: Path | list[Path], verb: str) -> "Model":
        """Load a run, and refuse a run whose model lacks the method called `verb`."""
        with _without_collecting():
            from medisent.engine.memory import keep_freed_memory
            from medisent.inference.loading import load

            keep_freed_memory()
            overrides = parse_overrides(self.assignments)
            return load(run, self.device, overrides=overrides, trust=self.trust).needs_to(verb)

    def write(
        self, model: "Model", modality: str | None, writer: Any = None, **options: Any
    ) -> NoReturn:
        """Write the outputs with the given or the model's writer. Exit with 1 if scans failed."""
        from medisent.inference.batch import exit_code

        where = {"series": self.series, "split": self.split, "dataset_dir": self.dataset_dir}
        scans = model.find(self.inputs, modality, output_dir=self.output, **where)
        writer = writer or model.writer_class()
        batch = writer(model, scans, self.output, overwrite=self.overwrite, **options)
        gc.freeze()  # so that collecting after each scan passes over the modules' objects
        try:
            raise typer.Exit(exit_code(batch.run(join())))
        finally:
            gc.unfreeze()


def batch_command(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the arguments of `BatchOptions`, which it takes as its first parameter."""
    shared = inspect.signature(BatchOptions).parameters
    inputs, output, *options = shared.values()
    _, *particular = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def with_batch(**arguments: Any) -> None:
        batch = BatchOptions(**{name: arguments.pop(name) for name in shared})
        command(batch, **arguments)

    signature = inspect.Signature([inputs, output, *particular, *options])
    vars(with_batch)["__signature__"] = signature  # which is what typer reads
    return under_torchrun(with_batch)


class Command(TyperCommand):
    """Refuses an option that is given twice, and `torchrun` where all ranks would do the same."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Look at the options in the order in which they were typed, and then parse as usual."""
        if world_size() > 1 and not getattr(self.callback, "under_torchrun", False):
            raise SettingsError(
                f"`medisent {self.name}` is for one process. Run it without torchrun."
            )
        typed = self.make_parser(ctx).parse_args(list(args))[2]
        for option in typed:
            repeats = option.multiple or getattr(option, "is_flag", False)
            if typed.count(option) > 1 and not repeats:
                raise SettingsError(
                    f"{option.opts[0]} is given twice, but takes one value. Give it once, and run "
                    "the command again for the other."
                )
        return super().parse_args(ctx, args)


def parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Return the values of `--set`, by their dotted names."""
    from medisent.catalogue.bundles import parse_yaml

    overrides = {}
    for text in assignments or ():
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise SettingsError(f"--set {text}: give a value too, as in training.minutes=20.")
        if key in overrides:
            logger.warning("%s is set twice. The last one counts: %s", key, value)
        overrides[key] = parse_yaml(value, f"--set {text}") if value[:1] in ("[", "{") else value
    return overrides
