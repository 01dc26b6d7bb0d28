"""The TOML loader. Unknown keys are errors, and `${NAME}` and `${file:PATH}` are expanded after parsing."""

import os
import re
import tomllib
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import (
    BaseModel,
    ValidationError,
)

from calibd.alerts.settings import AlertSettings, Destination
from calibd.connectors.base import SourceSettings
from calibd.connectors.registry import CONNECTOR_MODULES, load_settings_class
from calibd.daemon.config.models import Config, require_no_unset_variables
from calibd.daemon.config.monitors import MonitorSettings
from calibd.daemon.errors import UserError

SOURCE_NAME_PATTERN = re.compile(r"^\w[\w.-]{0,63}\Z")
SOURCE_NAME_REQUIREMENT = "a name has at most 64 letters, digits, dots, dashes and underscores"
MAX_BYTES = 1 << 20
MAX_SECRET_BYTES = 1 << 16

_VARIABLE_PATTERN = re.compile(r"\$\{(?:(?P<name>\w+)|file:(?P<path>[^}]+))\}")


def build_default_config() -> Config:
    """Return the config that `run` and `check` use when there is no config file."""
    return parse_config({"sources": {"manifold": {"kind": "manifold"}}}, Path())


def load_config(path: Path) -> Config:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError("it is over 1 MiB, too large for a config file")
        return parse_config(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. `calibd init` writes a config") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply for a config file") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def parse_config(document: dict[str, Any], directory: Path) -> Config:
    """Validate a parsed TOML document. Relative paths are resolved against `directory`."""
    unset: dict[str, str] = {}
    document = _expand_variables(document, (), unset, directory)
    try:
        for section in ("sources", "monitors", "ensembles", "notify"):
            _validate_tables(section, document.get(section, {}))
        sources = {
            name: _parse_source(name, table, directory) for name, table in document.get("sources", {}).items()
        }
        for name, settings in sources.items():
            try:
                settings.link_sources(sources)
            except ValueError as error:
                raise UserError(f"sources.{name}.{error}") from None
        config = _validate_model(
            Config,
            {"database": "calibd.db", **document, "sources": sources},
            "",
            {"config_directory": directory},
        )
    except UserError as error:
        require_no_unset_variables({key: name for key, name in unset.items() if key in str(error)})
        raise
    for name, monitor in config.monitors.items():
        if monitor.correction not in (None, "settled"):
            raise UserError(f'monitors.{name}.correction: alerts need "settled"; remove it, and use `report`')
    config._unset_variables = unset
    return config


def _expand_variables(value: Any, path: tuple[str, ...], unset: dict[str, str], directory: Path) -> Any:
    """Return `value` with its references expanded, and record each unresolved one in `unset`."""

    def resolve_reference(match: re.Match[str]) -> str:
        try:
            if match["path"]:
                return _read_secret_file(directory / match["path"])
            if variable := os.environ.get(match["name"]):
                return variable
            raise UserError(f"the environment variable {match['name']}: set it")
        except UserError as error:
            unset[".".join(path)] = str(error)
            return "${unset}".ljust(64, "_")  # satisfies the minimum length of a token

    if isinstance(value, dict):
        return {key: _expand_variables(item, (*path, key), unset, directory) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(item, path, unset, directory) for item in value]
    return _VARIABLE_PATTERN.sub(resolve_reference, value) if isinstance(value, str) else value


def _read_secret_file(path: Path) -> str:
    """Return the file's text without surrounding white space. An error never quotes the text."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_SECRET_BYTES:
            raise UserError(f"the file {path}: create it, as a regular file of at most 64 KiB")
        if secret := path.read_text(encoding="utf-8-sig").strip():
            return secret
    except OSError as error:
        raise UserError(f"the file {path}: make it readable ({error.strerror})") from None
    except UnicodeDecodeError:
        raise UserError(f"the file {path}: save it as UTF-8") from None
    raise UserError(f"the file {path}: it is empty, so write the value into it")


def _validate_tables(section: str, tables: object) -> None:
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise UserError(f"{section}: give each one a table of its own, [{section}.NAME]")
    for name in tables:
        if not SOURCE_NAME_PATTERN.match(name):
            raise UserError(f"{section}.{name!r}: {SOURCE_NAME_REQUIREMENT}")


def _parse_source(name: str, table: dict[str, Any], directory: Path) -> SourceSettings:
    kind = table.get("kind")
    if not isinstance(kind, str) or kind not in CONNECTOR_MODULES:
        raise UserError(f"sources.{name}.kind: expected one of {', '.join(CONNECTOR_MODULES)}")
    return _validate_model(
        load_settings_class(kind), table, f"sources.{name}.", {"config_directory": directory, "name": name}
    )


def _validate_model[Model: BaseModel](
    model: type[Model], table: dict[str, Any], prefix: str, context: dict[str, Any]
) -> Model:
    try:
        return model.model_validate(table, context=context)
    except ValidationError as error:
        raise UserError(format_validation_error(error, prefix, model)) from None


def format_validation_error(
    error: ValidationError, prefix: str = "", model: type[BaseModel] | None = None
) -> str:
    """Format each invalid key and its requirement. Values are omitted, since they may be secrets."""
    return "; ".join(_iter_error_messages(error, prefix, model))


def _iter_error_messages(error: ValidationError, prefix: str, model: type[BaseModel] | None) -> Iterator[str]:
    nested_models: dict[str, type[BaseModel]] = {
        "monitors": MonitorSettings,
        "alerts": AlertSettings,
        "notify": Destination,
    }
    for detail in error.errors(include_input=False):
        path = [str(part) for part in detail["loc"]]
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            parent_model = model if len(path) == 1 else nested_models.get(path[0])
            known_keys = list(parent_model.model_fields) if parent_model else []
            close_matches = get_close_matches(path[-1], known_keys, n=1)
            hint = (
                f"did you mean {close_matches[0]}?"
                if close_matches
                else f"expected one of {', '.join(known_keys)}"
            )
            message = f"unknown key; {hint if known_keys else 'remove it'}"
        elif detail["type"] == "missing":
            message = "required, but missing"
        key = (prefix + ".".join(path)).rstrip(".")
        yield f"{key}: {message}" if key else message
