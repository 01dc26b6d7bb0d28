"""The Jinja environment. Every value is escaped, and a page has no scripts or external resources."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from calibd.calibration.scoring.registry import FORECAST_KINDS
from calibd.daemon import VERSION
from calibd.daemon.queries.monitors.snapshot import build_report_parameters
from calibd.daemon.queries.responses import Document, is_all_clear
from calibd.daemon.render import actions, curves, formatting, headlines, recalibration
from calibd.daemon.render.html import charts, comparison, distribution_charts, distributions, labels, question
from calibd.daemon.render.html.changes import plot_change
from calibd.daemon.text import format_brief_time, format_count, sanitize_text

_DIRECTORY = Path(__file__).parent
_STYLE = (_DIRECTORY / "style.css").read_text(encoding="utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; "
    "form-action 'self'; base-uri 'none'"
)

_VIEW_PARAMETERS = ("as_of", "recorded_by")


class UrlBuilder:
    """Builds URLs that preserve the request's view. They are relative, so a proxy may add a path prefix."""

    def __init__(self, parameters: Mapping[str, Sequence[str]], root: str) -> None:
        self.parameters, self.root = parameters, root

    def build_url(self, page: str, **overrides: Any) -> str:
        """Return the URL of `page` with the request's view and `overrides`. A value of None is omitted."""
        view = {name: self.parameters.get(name) for name in _VIEW_PARAMETERS}
        query = {name: value for name, value in (view | overrides).items() if value is not None}
        return f"{self.root}{page}?{urlencode(query, doseq=True)}".removesuffix("?")

    def modify_url(self, page: str, **changes: Any) -> str:
        """Return the URL of `page` with all the request's parameters, updated by `changes`."""
        return self.build_url(page, **{**self.parameters, **changes})

    def build_report_url(self, subject: Document) -> str:
        """Return the report URL for `subject`, a monitor's result or an alert."""
        return self.build_url("report", **build_report_parameters(subject))

    @staticmethod
    def get_subject_parameters(subject: Document) -> dict[str, str | None]:
        is_pooled = subject["forecaster"] is None and subject["kind"] is not None
        return {
            **{name: subject[name] for name in ("forecaster", "target", "kind")},
            "pool": "true" if is_pooled else None,
        }


def _sanitize_value(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return sanitize_text(re.sub(r"[\t\r\n]", " ", value))
    return "" if value is None else value


_ENVIRONMENT = Environment(
    loader=FileSystemLoader(_DIRECTORY / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_sanitize_value,
    extensions=["jinja2.ext.do"],
    auto_reload=False,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals.update(
    actions=actions,
    charts=charts,
    plot_change=plot_change,
    distribution_charts=distribution_charts,
    get_adaptive_curve=curves.get_adaptive_curve,
    describe_fit=recalibration.describe_fit,
    format_forecast_pair=recalibration.format_forecast_pair,
    labels=labels,
    headlines=headlines,
    is_all_clear=is_all_clear,
    distributions_view=distributions,
    question_view=question,
    comparison_view=comparison,
    format_count=format_count,
    format_counts=formatting.format_counts,
    use_unicode_minus=labels.use_unicode_minus,
    format_score=labels.format_score_value,
    format_interval=labels.format_score_interval,
    format_provisional=lambda provisional: formatting.format_provisional_lines(
        {**provisional, "held_by": []}
    ),
    get_subject_key=labels.get_subject_key,
    get_diagnostics=formatting.get_diagnostics,
    DIAGNOSTIC_HINTS=formatting.DIAGNOSTIC_HINTS,
    FORECAST_KINDS=FORECAST_KINDS,
    STYLE=Markup(_STYLE),
    POLICY=CONTENT_SECURITY_POLICY,
    VERSION=VERSION,
)
_ENVIRONMENT.filters.update(
    time=format_brief_time,
    day=lambda iso: iso[:10],
    share=curves.format_share,
    thousands="{:,}".format,
    format_number=lambda value, spec: labels.use_unicode_minus(format(value, spec)),
    capitalize_first=lambda text: text[:1].upper() + text[1:],
)
_ENVIRONMENT.tests["shared"] = headlines.is_shared
_ENVIRONMENT.tests["http_url"] = lambda link: bool(re.match(r"https?://", link or "", re.IGNORECASE))


def create_environment(directory: Path) -> Environment:
    """Return an environment with the same escaping and helpers, for the templates in `directory`."""
    return _ENVIRONMENT.overlay(loader=FileSystemLoader(directory))


def render_template(
    template: str, parameters: Mapping[str, Sequence[str]] | None, root: str = "./", **values: Any
) -> str:
    """Render `template` with `values`. `root` is the relative URL of the overview.

    `parameters` are the request's query parameters, or None for a standalone file, which has no links.
    """
    links = None if parameters is None else UrlBuilder(parameters, root)
    return _ENVIRONMENT.get_template(f"{template}.html").render(page=template, links=links, **values).lstrip()
