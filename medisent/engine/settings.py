"""The `training` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medisent.settings import Count, Listed, NonNegative, Positive, Section, Share, Text

Decay = Annotated[float, Field(ge=0, lt=1)]


class TrainingSettings(Section):
    """How long and how a method is trained."""

    PLANNED = ("averaging",)

    minutes: Positive | None = Field(
        20.0,
        description="The training budget in minutes of wall time, including caching and "
        "validation. Giving `steps` unsets it",
    )
    steps: Count | None = Field(
        None,
        description="The training budget in steps. If `minutes` is given too, training ends at "
        "whichever comes first",
    )
    start_from: str | None = Field(
        None, description="A run, or `cardiac_cine`, whose settings and weights to fine-tune"
    )
    seed: int = Field(
        0,
        ge=0,
        lt=2**32,
        description="The seed of the initial weights, the patches, and the labelled and "
        "validation subjects",
    )
    batch_size: Annotated[int, Field(ge=1, le=1024)] | None = Field(
        None, description="Labelled patches in each step of each rank. Default: 8 in 2D, 2 in 3D"
    )
    clip: Positive = Field(2.0, description="The largest gradient norm of an update")
    averaging: Decay = Field(
        0.99,
        description="Decay of the weights' moving average, which spans no more than about a tenth "
        "of the steps so far; 0 for none. Default: 0.99, or 0.997 in a long run of `unet` "
        "or `sdnet`",
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="The precision of training. `auto` is `bfloat16` where the hardware has it "
        "natively; on a CPU, only for `unet` and `sdnet`",
    )
    compile: bool = Field(False, description="Use `torch.compile`; meant for GPUs")
    weights: dict[Text, NonNegative] = Field({}, description="The weight of each loss, by its name")
    ramped: Annotated[list[Text], Listed] = Field(
        [], description="The losses whose weight rises from 0 during `ramp`"
    )
    ramp: Annotated[tuple[Share, Share], Listed] = Field(
        (0.1, 0.4),
        description="When the `ramped` losses start to rise and reach their full weight, as "
        "shares of the run",
    )
    validations: Count = Field(
        5,
        description="How many times to validate, evenly over the run. Some validations are "
        "skipped if they would take over a tenth of `minutes`",
    )
    keep: Literal["best", "last"] = Field(
        "best", description="Which weights to keep: the `best` in validation, or the `last`"
    )
    checkpoint_seconds: NonNegative = Field(
        30.0, description="The time between checkpoints, in seconds"
    )
    tracking: Annotated[list[Literal["tensorboard", "mlflow"]], Listed] = Field(
        [], description="Also log the history to `tensorboard`, `mlflow` or both"
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.minutes is None and self.steps is None:
            raise ValueError("give minutes or steps")
        if self.ramp[0] > self.ramp[1]:
            raise ValueError("ramp must not end before it starts")
        return self

    def weight(self, term: str, progress: float) -> float:
        """Return a loss's weight at a progress from 0 to 1."""
        start, end = self.ramp
        if term not in self.ramped or progress >= end:
            return self.weights[term]
        return self.weights[term] * max(progress - start, 0) / (end - start or 1)
