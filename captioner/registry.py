"""Builds the components that a config names.

A component's config is `{"kind": NAME, **constructor_options}`. A built-in component is identified by its registered
name and never by a module path, so a checkpoint survives its class moving between modules, and can name no built-in
code other than a component. A `kind` with a dot is the import path of a custom class, and requires `trust_code`.
"""

import difflib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any, Protocol

from captioner.errors import UserError


class SupportsToDict(Protocol):
    """A typed config section. It is a protocol so that this module does not import pydantic."""

    def to_dict(self) -> dict[str, Any]:
        """Return the section as a plain dictionary."""


Spec = Mapping[str, Any]
ComponentSpec = Spec | SupportsToDict

# The subpackage whose modules register the components of each config group.
_GROUP_PACKAGES = {
    "data": "data",
    "regions": "vision",
    "backbone": "vision",
    "projection": "projections",
    "boltzmann": "boltzmann",
    "encoder": "alignment",
    "alignment": "alignment",
    "ranking_loss": "alignment",
    "generator": "generators",
    "decode": "decoding",
    "rerank": "decoding",
    "objective": "training",
    "optimizer": "training",
}
# For each scalar annotation, the types that it accepts and its description in error messages.
_SCALAR_TYPES: dict[type, tuple[tuple[type, ...], str]] = {
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    bool: ((bool,), "true or false"),
    str: ((str,), "text"),
}
_factories: dict[str, dict[str, Callable[..., Any]]] = defaultdict(dict)


def as_dict(spec: ComponentSpec) -> dict[str, Any]:
    """Return a new plain dictionary with the keys of `spec`, which is a typed section or a mapping."""
    return dict(spec) if isinstance(spec, Mapping) else spec.to_dict()


def flatten_config(config: ComponentSpec, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key, preceded by `prefix`, and the value of each setting in the nested `config`."""
    for key, value in as_dict(config).items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the known name nearest to `name`, if any is near."""
    matches = difflib.get_close_matches(name, sorted(set(known_names) - {name}), n=1, cutoff=0.7)
    return f" Did you mean {matches[0]}?" if matches else ""


def register[Factory: Callable[..., Any]](group: str, kind: str) -> Callable[[Factory], Factory]:
    """Return a decorator that registers a class or function as the component `kind` of the config group `group`."""

    def register_factory(factory: Factory) -> Factory:
        _factories[group][kind] = factory
        return factory

    return register_factory


def get_factories(group: str) -> dict[str, Callable[..., Any]]:
    """Return the registered factories of `group` by kind, after importing every module of the group's package."""
    package = import_module(f"captioner.{_GROUP_PACKAGES[group]}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    return _factories[group]


def find_factory(group: str, kind: str, trust_code: bool) -> Callable[..., Any]:
    """Return the factory that is registered as `kind` in `group`, or, with `trust_code`, the one at that import path.

    Raises `UserError` if `kind` is unknown, untrusted or cannot be imported.
    """
    if "." not in kind:
        factories = get_factories(group)
        if kind not in factories:
            raise UserError(f"There is no {group} of kind '{kind}'. Choose from: {', '.join(sorted(factories))}.")
        return factories[kind]
    if not trust_code:
        raise UserError(
            f"This model's {group} is '{kind}', which is code from outside captioner. "
            "If you trust it, pass --trust-code (in Python, trust_code=True)."
        )
    try:
        return pkgutil.resolve_name(kind)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the {group} '{kind}': {error}. Install its package.") from error


def build_component(group: str, spec: ComponentSpec, *, trust_code: bool = False, **injected_arguments: Any) -> Any:
    """Return the component of `group` that `spec` describes.

    Its factory receives the options of `spec` and `injected_arguments`, which are the objects that a config cannot
    hold. `trust_code` allows a `kind` that is an import path. Raises `UserError` if an option is unknown, missing or
    of the wrong type.
    """
    options = as_dict(spec)
    kind = str(options.pop("kind", None))
    factory = find_factory(group, kind, trust_code)
    parameters = _get_parameters(factory)
    try:
        inspect.Signature(list(parameters.values())).bind(**options, **injected_arguments)
    except TypeError as error:
        unknown = next((name for name in options if name not in parameters), None)
        detail = f" Got {unknown}={options[unknown]!r}.{suggest_name(unknown, parameters)}" if unknown else ""
        raise UserError(f"Wrong options for the {group} '{kind}': {str(error).partition('. ')[0]}.{detail}") from error
    for name, value in options.items():
        if name in parameters:
            check_type(f"{group}.{name}", value, parameters[name].annotation)
    return factory(**options, **injected_arguments)


def check_type(key: str, value: object, annotation: object) -> None:
    """Raise `UserError` if `annotation` is a scalar type, or an optional one, that the `value` of `key` lacks.

    Such a value would otherwise fail far from the override that set it.
    """
    for scalar_type, (accepted_types, description) in _SCALAR_TYPES.items():
        is_required = annotation is scalar_type or (annotation == scalar_type | None and value is not None)
        if is_required and type(value) not in accepted_types:
            raise UserError(f"{key} must be {description}, not {value!r}.")


def _get_parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of `factory` by name. A class's `**options` stands for its base class's parameters."""
    parameters: dict[str, inspect.Parameter] = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            inherited = _get_parameters(factory.__mro__[1]) if inspect.isclass(factory) else {}
            return parameters | {
                key: item for key, item in (inherited or {name: parameter}).items() if key not in parameters
            }
        if parameter.kind is not parameter.VAR_POSITIONAL:
            parameters[name] = parameter.replace(kind=parameter.KEYWORD_ONLY)
    return parameters
