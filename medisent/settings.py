"""The base of the `model`, `data` and `training` sections, and the types of their values."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from medisent.errors import SettingsError, suggest

#: What a config would take for syntax, and the full-width signs that stand in for it.
SYNTAX, STAND_INS = "$@%#", "\uff04\uff20\uff05\uff03"


def is_plain(text: str) -> bool:
    """Return whether a bundle config can hold the text as it is."""
    return bool(text) and text[0] not in "$@%" and "#" not in text


def to_config(name: str) -> str:
    """Return a name from a manifest, such as the site `#1`, in a form that a config can hold."""
    return name if is_plain(name) else name.translate(str.maketrans(SYNTAX, STAND_INS))


def from_config(name: str) -> str:
    """Undo `to_config`."""
    return name.translate(str.maketrans(STAND_INS, SYNTAX))


def _plain_text(text: str) -> str:
    if not is_plain(text):
        raise ValueError(
            "a bundle config cannot hold text that is empty, starts with $, @ or %, or contains #"
        )
    return text


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.strip("[]()").split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


Text = Annotated[str, AfterValidator(_plain_text)]
#: Of a manifest's column.
Name = Annotated[str, AfterValidator(lambda text: _plain_text(text.strip().lower()))]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
#: Lets a list be typed as `a,b`, or as its only item.
Listed = BeforeValidator(_as_list)


def per_axis(values: list[Any], dims: int) -> list[Any]:
    """Return a setting's value for each axis, where a single one stands for all."""
    return values * dims if len(values) == 1 else values


NULLS = ("null", "none", "~", "")


class Section(BaseModel):
    """Validated settings. Values may arrive as text, as they do from a command line."""

    #: Settings that are `null` until a plan chooses them. Their defaults stand in meanwhile.
    PLANNED: ClassVar[tuple[str, ...]] = ()

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_null(cls, value: Any, info: ValidationInfo) -> Any:
        # A flag typed without its value arrives as True, which would pass for the number 1.
        if value is True and "bool" not in str(cls.model_fields[info.field_name or ""].annotation):
            raise ValueError("give it a value")
        return None if is_null(value) else value

    @model_validator(mode="before")
    @classmethod
    def _leave_open(cls, values: Any) -> Any:
        return {k: v for k, v in values.items() if not (k in cls.PLANNED and is_null(v))}

    @model_serializer(mode="wrap")
    def _open_as_null(self, dump: Any) -> Any:
        return dump(self) | {key: None for key in self.PLANNED if self.is_open(key)}

    def is_open(self, key: str) -> bool:
        """Return whether the plan is still to choose this setting."""
        unset = key in self.PLANNED and key not in self.model_fields_set
        return unset or getattr(self, key) is None

    def settled(self, name: str, choices: Mapping[str, Any]) -> Self:
        """Return the section `name`, with the plan's choices for its open settings."""
        chosen = {
            key: choices[f"{name}.{key}"].value
            for key in type(self).model_fields
            if f"{name}.{key}" in choices and self.is_open(key)
        }
        return self.model_copy(update={key: getattr(self, key) for key in self.PLANNED} | chosen)

    @field_validator("*", mode="before")
    @classmethod
    def _choice_in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        choices = _choices(cls.model_fields[info.field_name or ""].annotation)

        def chosen(text: Any) -> Any:
            known = isinstance(text, str) and text.strip().lower() in choices
            return text.strip().lower() if known else text

        if choices and isinstance(value, str) and "," in value:
            value = _as_list(value)
        return list(map(chosen, value)) if choices and isinstance(value, list) else chosen(value)


def is_null(value: Any) -> bool:
    """Return whether a value is null, also as the text that a command line gives."""
    return value is None or (isinstance(value, str) and value.strip().lower() in NULLS)


def _choices(annotation: Any) -> list[Any]:
    """Return the values of every `Literal` in a type."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


AnySection = TypeVar("AnySection", bound=Section)


def check_section(
    kind: type[AnySection], name: str, values: Mapping[str, Any], further: Iterable[str] = ()
) -> AnySection:
    """Validate one section. A misspelt name is also compared with the `further` names."""
    known = [*kind.model_fields, *further]
    for key in values:
        if key not in kind.model_fields:
            raise SettingsError(f"Unknown setting {name}.{key}. {suggest(key, known)}")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise SettingsError(f"In the {name} section, {cause}.") from None
        key = str(fault["loc"][0])
        raise SettingsError(f"{name}.{key} cannot be {values[key]!r}: {cause}.") from None
