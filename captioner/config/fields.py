"""The value types, key roles and base classes from which the schema is built."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from enum import Enum, auto
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, model_validator
from pydantic.fields import FieldInfo

from captioner.errors import UserError
from captioner.registry import suggest_name


class Role(Enum):
    """How a key is treated, apart from its type. A section's roles apply to all of its keys."""

    PATH = auto()  # taken verbatim from the command line, and made absolute
    VERBATIM = auto()  # taken verbatim from the command line
    RUNTIME = auto()  # outside the run's identity; a resumed run takes it from the current command
    LENGTH = auto()  # outside the run's identity; a resumed run keeps it unless the command changes the length
    FINGERPRINTED = auto()  # represented in the run's identity by the fingerprint of the data
    INHERITED = auto()  # taken from the `init_from` run unless the command sets it
    DERIVED = auto()  # `auto` is replaced by a number in the config that a checkpoint stores
    COUNT_OR_FRACTION = auto()  # 1 and 1.0 are different values


PositiveInt = Annotated[int, Field(ge=1, lt=2**32, description="a whole number, 1 or more")]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**32, description="a whole number, 0 or more")]
Limit = Annotated[int, Field(ge=-1, lt=2**32, description="a whole number, -1 or more")]
Number = Annotated[float, Field(allow_inf_nan=False, description="a number")]
NonNegativeNumber = Annotated[float, Field(ge=0, description="a number, 0 or more")]
PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False, description="a number above 0")]
Probability = Annotated[float, Field(ge=0, le=1, description="a number from 0 to 1")]
Fraction = Annotated[float, Field(gt=0, le=1, description="a fraction above 0 and up to 1.0")]
OptionalPath = Annotated[str | None, Role.PATH]
MaxLength = Annotated[PositiveInt | Literal["auto"] | None, Role.DERIVED]


class Section(BaseModel):
    """A config section with a fixed set of keys.

    The defaults of new runs are in `configs/`. A default here is the value of a key that a stored config lacks, so a
    new key's default must reproduce the behaviour from before the key existed, and must never change.
    """

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)
    # Validation converts 1 to 1.0 and reorders the keys, which would change digests and the order of the objectives.
    _raw_values: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _record_raw_values(cls, value: Any, validate: Callable[[Any], Self]) -> Self:
        section = validate(value)
        if isinstance(value, Mapping):
            section._raw_values = _to_plain(value)
        return section

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        """Validate the plain `config`. Raise `UserError`, naming the key and the value, if it is invalid."""
        try:
            return cls.model_validate(_to_plain(config))
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(_format_error(cls, config, first["loc"], first["msg"])) from error

    @classmethod
    def from_saved(cls, config: Mapping[str, Any]) -> Self:
        """Validate the `config` of a checkpoint that this or any earlier release wrote."""
        return cls.from_dict(cls.upgrade_dict(config))

    @classmethod
    def upgrade_dict(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of `config` with the keys added since it was stored, and without the keys that were ignored."""
        upgraded = {}
        for name, value in config.items():
            section = get_section_class(cls.model_fields[name].annotation) if name in cls.model_fields else None
            if section is not None and isinstance(value, Mapping):
                upgraded[name] = section.upgrade_dict(value)
            elif name in cls.model_fields or cls.model_config["extra"] == "allow":
                upgraded[name] = deepcopy(value)
        for name, field in cls.model_fields.items():
            if not field.is_required() and field.default is not None:
                upgraded.setdefault(name, field.default)
        return upgraded

    def to_dict(self) -> dict[str, Any]:
        """Return the plain dictionary that this section was validated from, with its keys in the same order."""
        return _to_plain(self._raw_values)

    def get_option(self, name: str, default: Any = None) -> Any:
        """Return the plain value of the key `name`, declared or not, or `default` if this section lacks the key."""
        return _to_plain(self._raw_values.get(name, default))

    def replace(self, /, **changes: Any) -> Self:
        """Return a validated copy in which each key of `changes` has that value, which is plain or a section."""
        return self.from_dict(self._raw_values | changes)

    @classmethod
    def get_fields(cls, key: str) -> list[FieldInfo]:
        """Return the fields of the sections along the dotted `key`, ending with its own if the schema declares it."""
        name, _, remainder = key.partition(".")
        if name not in cls.model_fields:
            return []
        field = cls.model_fields[name]
        section = get_section_class(field.annotation)
        return [field, *(section.get_fields(remainder) if section and remainder else [])]

    @classmethod
    @cache
    def get_roles(cls, key: str) -> frozenset[Role]:
        """Return the roles of the dotted `key`, with those of the sections that contain it."""
        return frozenset(item for field in cls.get_fields(key) for item in field.metadata if isinstance(item, Role))

    @classmethod
    def iterate_keys(cls) -> Iterator[str]:
        """Yield the dotted key of every declared section and setting."""
        for name, field in cls.model_fields.items():
            yield name
            if section := get_section_class(field.annotation):
                yield from (f"{name}.{key}" for key in section.iterate_keys())


class OpenSection(Section):
    """A config section that also takes keys that the schema does not declare."""

    model_config = ConfigDict(extra="allow")


class Component(OpenSection):
    """A `kind` with its constructor's options, which `captioner.registry.build_component` validates."""

    kind: str

    def get_options(self) -> dict[str, Any]:
        """Return the constructor's options, which are `to_dict()` without `kind`."""
        return {name: value for name, value in self.to_dict().items() if name != "kind"}


def get_section_class(annotation: Any) -> type[Section] | None:
    """Return the section class that `annotation` is, or is an optional of."""
    candidates = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return next((item for item in candidates if isinstance(item, type) and issubclass(item, Section)), None)


def _to_plain(value: Any) -> Any:
    """Return a deep copy of `value` in which every section and mapping is a dictionary."""
    if isinstance(value, Section):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: _to_plain(item) for key, item in value.items()}
    return [_to_plain(item) for item in value] if isinstance(value, list) else value


def _format_error(
    section: type[Section], config: Mapping[str, Any], location: tuple[Any, ...], reason: str, prefix: str = ""
) -> str:
    """Return the message for the validation error at `location` in `config`, whose keys start with `prefix`."""
    if not location:
        return f"{prefix}{reason.removeprefix('Value error, ')}"
    name, key = location[0], f"{prefix}{location[0]}"
    field = section.model_fields.get(name)
    if field is None and (section.model_config["extra"] == "forbid" or not isinstance(name, str)):
        suggestion = suggest_name(key, [prefix + known for known in section.iterate_keys()])
        return f"There is no setting '{key}'; got {key}={config.get(name)!r}.{suggestion}"
    extra_annotation = get_type_hints(section).get("__pydantic_extra__")
    annotation = field.annotation if field else get_args(extra_annotation)[1]
    expected = (field and field.description) or _describe_type(annotation)
    if name not in config:
        return f"{key} is missing. It must be {expected}."
    subsection = get_section_class(annotation)
    if subsection is not None and isinstance(config[name], Mapping):
        return _format_error(subsection, config[name], location[1:], reason, f"{key}.")
    return f"{key} must be {expected}; got {config[name]!r}."


def _describe_type(annotation: Any) -> str:
    """Return the description of `annotation` that follows "must be" in an error message."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return next((item.description for item in arguments if isinstance(item, FieldInfo)), None) or ""
    if origin in (Union, UnionType):
        return ", or ".join(map(_describe_type, arguments))
    if origin is Literal:
        return "one of " * (len(arguments) > 1) + ", ".join(dict.fromkeys(map(str, arguments)))
    descriptions: dict[Any, str] = {NoneType: "null", bool: "true or false", str: "text"}
    return descriptions.get(annotation, "a mapping of settings")
