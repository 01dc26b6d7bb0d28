"""The registry of source kinds. Modules are imported on demand, to keep start-up fast."""

from importlib import import_module

from calibd.connectors.base import SourceSettings

CONNECTOR_MODULES = {
    "manifold": "calibd.connectors.manifold",
    "metaculus": "calibd.connectors.metaculus",
    "polymarket": "calibd.connectors.polymarket",
    "kalshi": "calibd.connectors.kalshi",
    "fatebook": "calibd.connectors.fatebook",
    "hub": "calibd.connectors.hub",
    "file": "calibd.connectors.files",
    "sql": "calibd.connectors.sql",
    "push": "calibd.connectors.push",
    "crowd": "calibd.connectors.crowd",
}


def load_settings_class(kind: str) -> type[SourceSettings]:
    settings: type[SourceSettings] = import_module(CONNECTOR_MODULES[kind]).Source
    return settings
