"""The `training` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medisent.settings import Count, Listed, NonNegative, Positive, Section, Share, Text

Decay = Annotated[float, Field(ge=0, lt=1)]


class TrainingSettings(Section):
    """How long and how a method is trained."""

    minutes: Positive | None = Field(
        20.0, description="Wall time, caching and validation included. Giving `steps` unsets it"
    )
    steps: Count | None = Field(None, description="With both given, whichever ends first")
    start_from: str | None = Field(
        None, description="A run, or `cardiac_cine`, whose settings and weights to fine-tune"
    )
    seed: int = Field(0, ge=0, lt=2**32, description="For weights, patches and drawn subjects")
    batch_size: Annotated[int, Field(ge=1, le=1024)] | None = Field(
        None, description="Labelled patches in each step of each rank. Default: 8 in 2D, 2 in 3D"
    )
    clip: Positive = Field(2.0, description="Largest norm of a group's gradient")
    averaging: Decay = Field(0.99, description="Decay of the weights' moving average; 0 for none")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="`auto` is `bfloat16` where the hardware has it natively; on a CPU, only for "
        "`unet` and `sdnet`",
    )
    compile: bool = Field(False, description="Use `torch.compile`; meant for GPUs")
    weights: dict[Text, NonNegative] = Field({}, description="The weight of each loss term")
    ramped: Annotated[list[Text], Listed] = Field(
        [], description="Terms whose weight rises from 0 during `ramp`"
    )
    ramp: Annotated[tuple[Share, Share], Listed] = Field(
        (0.1, 0.4), description="Its start and end, as shares of the run"
    )
    validations: Count = Field(
        5,
        description="How many times to validate, evenly over the run. Fewer, where they would "
        "take over a tenth of `minutes`",
    )
    keep: Literal["best", "last"] = Field(
        "best", description="Keep the weights that validate `best`, or the `last`"
    )
    checkpoint_seconds: NonNegative = Field(30.0, description="The most work that a kill can lose")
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
        """Return a term's weight at this point of the run."""
        start, end = self.ramp
        if term not in self.ramped or progress >= end:
            return self.weights[term]
        return self.weights[term] * max(progress - start, 0) / (end - start or 1)
