"""The `model` sections of the bundles that give vector codes."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from medisent.components import Entry
from medisent.data.manifests.attributes import attribute_names
from medisent.data.manifests.manifest import Row
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.data.views import Sampling
from medisent.engine import regularisers
from medisent.engine.model_settings import entry
from medisent.engine.view_method import ViewSettings
from medisent.errors import ManifestError, SettingsError
from medisent.settings import Count, Listed, Name, NonNegative, Positive

Structured = Literal[
    "joint", "ml", "rf", "pro_vlae", "causal", "lie", "groupified", "dear", "ip_irm"
]
SUPERVISED = "causal", "dear"
#: Of a cine.
FEWEST_FRAMES = 4


class CodeSettings(ViewSettings):
    """The `model` section of a bundle that gives each view a vector."""

    TASK = "encoding"
    OUTPUT = "vector"
    STUDY_SCORE: ClassVar[str | None] = "mig"
    USAGE = (
        "medisent encode MANIFEST -o out --model .",
        "medisent evaluate MANIFEST -o scores --model .",
    )


class VAESettings(CodeSettings):
    """The `model` section of the `vae` bundle."""

    objective: Literal[regularisers.Kind, Structured] = Field(
        "tc",
        description="The objective: `plain`, `beta`, `annealed`, `dip_i`, `dip_ii`, `factor`, "
        "`tc`, `joint`, `ml`, `rf`, `pro_vlae`, `causal`, `lie`, `groupified`, `dear` or "
        "`ip_irm`",
    )
    latents: int = Field(10, ge=2, le=512, description="The length of the latent code")
    deviation: Positive = Field(
        0.1, description="The standard deviation of each voxel's Gaussian likelihood"
    )
    capacity: NonNegative = Field(
        14.0,
        description="For `annealed` and `joint`: the KL capacity at the end of the run, in nats",
    )
    categories: int = Field(
        4, ge=2, le=256, description="For `joint`: the number of categories of the discrete code"
    )
    group: Name = Field(
        "subject", description="For `ml`: the attribute that a group of views shares"
    )
    group_size: int = Field(4, ge=2, le=64, description="For `ml`: the number of views in a group")
    group_latents: Count = Field(
        2, description="For `ml`: the number of latent dimensions that a group shares"
    )
    concepts: Annotated[list[Name], Listed] | None = Field(
        None,
        description="For `causal`, and in causal order for `dear`: the attributes. Default: all",
    )
    time: Name | None = Field(
        None, description="An attribute that orders each subject's scans, for latent projection"
    )
    population: Count | None = Field(
        None,
        description="For `tc`: the size of the data set in its estimator. Default: the number "
        "of training views",
    )

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.objective == "ml" and self.group_latents >= self.latents:
            raise ValueError("group_latents must be below latents")
        if self.objective == "ip_irm" and self.time:
            raise ValueError("ip_irm takes no time")
        if len(self.names()) > self.latents:
            raise ValueError("latents must be at least the number of concepts")
        return self

    def names(self) -> list[str]:
        """Return the attributes that a supervised objective reads."""
        return self.concepts or [] if self.objective in SUPERVISED else []

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the objective's network."""
        return entry(
            "apps.representation.vae.vae_network",
            *("objective", "latents", "categories"),
            concepts=len(self.names()) or 2,
            has_time=bool(self.time),
            **self.shape(data),
        )

    def sampling(self) -> Sampling:
        """Return how to sample batches: in groups for ML-VAE."""
        if self.objective == "ml":
            return Sampling(group=self.group, group_size=self.group_size, time=self.time)
        return Sampling(time=self.time)

    def outputs(self, data: DataSettings) -> list[str]:
        """Name the code's dimensions."""
        names = [*self.names(), *(f"z{n}" for n in range(len(self.names()), self.latents))]
        return names + ["category"] * (self.objective == "joint")

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """Return the plan, with the supervised concepts.

        The default concepts are part of what a run may be resumed on.
        """
        return ViewSettings.plan(self._with_concepts(rows), rows, data, seed)

    def resolved(self, plan: Plan) -> Self:
        """Fill in the defaults that depend on the data."""
        settled = ViewSettings.resolved(self._with_concepts(plan.training), plan)
        return settled.model_copy(update={"population": self.population or self.count(plan)})

    def _with_concepts(self, rows: Sequence[Row]) -> Self:
        if self.objective not in SUPERVISED or self.concepts:
            return self
        names = attribute_names([row for row in rows if row.split != "test"], varied=True)
        if not 2 <= len(names) <= self.latents:
            raise SettingsError(
                f"The objective {self.objective} needs from 2 to {self.latents} attributes, and "
                f"the manifest has {len(names)}. Add columns, or choose some with model.concepts."
            )
        return self.model_copy(update={"concepts": names})


class InfoGANSettings(CodeSettings):
    """The `model` section of the `infogan` bundle."""

    latents: int = Field(
        5, ge=2, le=512, description="The number of continuous codes, each from -1 to 1"
    )
    categories: int = Field(
        0,
        ge=0,
        le=256,
        description="The categories of one further, discrete code; 0 for no such code",
    )
    noise_dims: int = Field(
        2,
        ge=0,
        le=512,
        description="The number of noise inputs, which need not be recoverable from the image",
    )
    contrastive: bool = Field(
        False,
        description="Add InfoGAN-CR's contrastive loss: a network must tell which code two "
        "images share",
    )
    orojar: bool = Field(
        False,
        description="Add OroJaR's penalty: the codes change each layer in orthogonal directions",
    )
    generator: Literal["plain", "style", "constricted", "fine"] = Field(
        "plain",
        description="The generator: `plain`; `style`-based; `constricted` to a box for each "
        "code; or `fine`, which draws a background, a shape and its appearance",
    )
    simple: bool = Field(
        False,
        description="Add PS-SC's simplicity loss: the change of a single code must be easy to "
        "detect",
    )
    bottleneck: bool = Field(
        False, description="Put an information bottleneck before the generator, as IB-GAN does"
    )

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.generator == "fine" and not self.noise_dims:
            raise ValueError("the `fine` generator draws its background from noise_dims, not 0")
        if self.bottleneck and (self.contrastive or self.simple or self.generator == "fine"):
            raise ValueError("a bottleneck excludes contrastive, simple and the `fine` generator")
        return self

    def outputs(self, data: DataSettings) -> list[str]:
        """Name the code's dimensions."""
        return [f"z{n}" for n in range(self.latents)] + ["category"] * bool(self.categories)

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the generator with its critic."""
        settings = "generator", "latents", "categories", "noise_dims", "bottleneck"
        return entry("apps.representation.infogan.infogan_network", *settings, **self.shape(data))


class SequentialSettings(CodeSettings):
    """The `model` section of the `sequential_vae` bundle."""

    STUDY_SCORE = None

    static: int = Field(12, ge=1, le=512, description="The length of a slice's static code")
    dynamic: int = Field(3, ge=1, le=512, description="The length of each frame's dynamic code")
    clip: int = Field(
        8,
        ge=FEWEST_FRAMES,
        le=256,
        description="The number of frames of a cycle that training takes",
    )
    deviation: Positive = Field(
        0.1, description="The standard deviation of each voxel's Gaussian likelihood"
    )

    def outputs(self, data: DataSettings) -> list[str]:
        """Name the code's dimensions."""
        counts = {"static": self.static, "dynamic": self.dynamic}
        return [f"{name}{n}" for name, count in counts.items() for n in range(count)]

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the sequential VAE."""
        target = "apps.representation.sequential.SequentialVAE"
        return entry(target, "static", "dynamic", **self.shape(data))

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """Return the plan, and refuse a row that is no whole cine."""
        plan = super().plan(rows, data, seed)
        for row in (*plan.training, *plan.validation):
            if (frames := plan.facts[row.case].frames) < FEWEST_FRAMES:
                raise ManifestError(
                    f"{row.place}: sequential_vae needs whole cines of at least {FEWEST_FRAMES} "
                    f"frames, and this has {frames}. Name the 4D scan, and leave `frame` empty."
                )
        return plan
