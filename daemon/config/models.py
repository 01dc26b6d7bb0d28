"""The top-level config model, and the checks that depend on several of its keys."""

import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    SecretStr,
    ValidationInfo,
    field_validator,
)

from calibd.alerts.settings import AlertSettings, Destination
from calibd.connectors.base import ConfigPath, SourceSettings, get_cache_directory, resolve_config_path
from calibd.daemon.config.monitors import ForecasterGroups, MonitorSettings
from calibd.daemon.errors import UserError


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: object) -> Address:
    host, _, port = str(text).rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError('expected HOST:PORT, such as "127.0.0.1:29417"')
    return Address(host.strip("[]"), int(port))


def _parse_cache_setting(value: object) -> object:
    if value is True:
        with suppress(RuntimeError):  # no home directory
            return get_cache_directory().absolute() / "rows"
    if not isinstance(value, bool | str) or value == "":
        raise ValueError("expected a directory, true or false")
    return None if isinstance(value, bool) else value


class Config(ForecasterGroups):
    database: str = Field(default="calibd.db", min_length=1, repr=False)
    listen: Annotated[Address, PlainValidator(parse_address)] = Address("127.0.0.1", 29417)
    external_url: str | None = Field(default=None, pattern=r"^https?://[^/\s@?#]+(/[^\s?#]*)?$")
    token: Annotated[SecretStr, Field(min_length=16)] | None = None
    write_token: Annotated[SecretStr, Field(min_length=16)] | None = None  # for actions on alerts over HTTP
    public: bool = False  # serve any address without a token
    cache: Annotated[ConfigPath | None, BeforeValidator(_parse_cache_setting)] = Field(
        default=True, validate_default=True
    )
    sources: dict[str, SourceSettings] = Field(default_factory=dict)
    monitors: dict[str, MonitorSettings] = Field(default_factory=dict)
    alerts: AlertSettings = AlertSettings()
    notify: dict[str, Destination] = Field(default_factory=dict)

    _unset_variables: dict[str, str] = PrivateAttr(
        default_factory=dict
    )  # config key -> missing variable or file

    @field_validator("database")
    @classmethod
    def _resolve_database_location(cls, location: str, info: ValidationInfo) -> str:
        return location if "://" in location else str(resolve_config_path(Path(location), info))

    @field_validator("write_token")
    @classmethod
    def _require_distinct_token(cls, token: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if token and token == info.data.get("token") and not token.get_secret_value().startswith("${unset}"):
            raise ValueError("it equals `token`, which would give every reader write access; use another")
        return token

    def is_alert_enabled(self, name: str, source: str, monitor: str | None) -> bool:
        """An alert without a `monitor` label belongs to the default monitor of `source`."""
        settings = self.monitors.get(monitor or source)
        return name not in self.alerts.disabled and not (settings and name in settings.disabled)

    @property
    def base_url(self) -> str:
        """The URL of the web pages, without a trailing slash, for links in alerts."""
        is_wildcard = self.listen.host in ("0.0.0.0", "::")
        address = self.listen._replace(host=socket.gethostname()) if is_wildcard else self.listen
        return (self.external_url or f"http://{address}").rstrip("/")

    def require_variables(self, only_key: str | None = None) -> None:
        """Raise `UserError` if `only_key`, or by default any key, refers to an unset variable.

        Loading does not raise, because reports need no secrets.
        """
        require_no_unset_variables(
            {key: name for key, name in self._unset_variables.items() if only_key in (None, key)}
        )

    def get_monitors(self, source: str) -> dict[str, MonitorSettings]:
        """Return the monitors of `source` by name. The default monitor has the name of the source."""
        named = {
            name: settings for name, settings in self.monitors.items() if (settings.source or name) == source
        }
        return {source: MonitorSettings(), **named}


def require_no_unset_variables(unset: dict[str, str]) -> None:
    if unset:
        raise UserError("; ".join(f"{key} needs {requirement}" for key, requirement in unset.items()))


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_protection(config: Config) -> None:
    """Raise `UserError` if `listen` is not a loopback address and neither `token` nor `public` is set."""
    if not (config.token or config.public or is_loopback(config.listen.host)):
        raise UserError(
            f"other machines can reach {config.listen}. Set `token` in the config to a secret of 16 or more "
            "characters, or `public = true` to let anyone read, or listen on 127.0.0.1"
        )
