"""The app's templates and static files. They extend the monitoring pages' environment and style sheet."""

from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

from calibd.daemon.crowd.charts import format_value
from calibd.daemon.render.html import rendering
from calibd.store.times import format_iso_time

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)

_DIRECTORY = Path(__file__).parent
_MEDIA_TYPES = frozendict({".js": "text/javascript", ".css": "text/css"})
_ENVIRONMENT = rendering.create_environment(_DIRECTORY / "templates")


def _format_short_date(iso_date: str) -> str:
    day = date.fromisoformat(iso_date)
    return f"{day.day} {day:%b}"


def render_page(template: str, **values: Any) -> str:
    helpers = {
        "page": template,
        "format_value": format_value,
        "format_short_date": _format_short_date,
        "format_iso_time": format_iso_time,
    }
    return _ENVIRONMENT.get_template(f"{template}.html").render(**helpers, **values).lstrip()


@cache
def load_static_files() -> dict[str, tuple[bytes, str]]:
    """Return each file's content and media type, by name."""
    paths = [Path(rendering.__file__).with_name("style.css"), *(_DIRECTORY / "static").iterdir()]
    return {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in paths
        if path.suffix in _MEDIA_TYPES
    }
