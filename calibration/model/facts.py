"""One source's facts, converted from the store's DataFrames to the tables that scoring uses."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from calibd.calibration.arrays.hashing import hash_rows, hash_texts
from calibd.calibration.arrays.table import NEVER, Array, Runs, Table
from calibd.calibration.model.forecasters import mark_selected_forecasters

SCHEDULES = ("declared", "observed", "lost")
STATUSES = ("withdrawn", "resolved", "void", "withheld")


@dataclass(frozen=True)
class NameTables:
    """The names of the forecasters, targets and tag sets that rows refer to by index."""

    forecasters: pd.DataFrame  # key, style, name and version, indexed by the store's id
    targets: list[str]
    tag_sets: list[str]


@dataclass(frozen=True)
class Facts(NameTables):
    """Forecasts, question versions, resolutions and sweeps of one source.

    The `question` and `forecaster` columns are row indices into `questions` and `forecasters`. Text columns
    are dictionary-encoded, with −1 for null: `group` indexes `groups`, `tags` indexes `tag_sets`, and so on.
    """

    forecasts: Table  # sorted by question, forecaster and publication time
    versions: Table  # sorted by question and version
    resolutions: Table  # sorted by question and version
    sweeps: Table
    questions: pd.DataFrame  # source and key, indexed by the store's id
    identities: Array  # a hash of each question's source and key
    groups: list[str]
    segment_sets: list[str]  # JSON objects
    specs: list[dict[str, Any]]
    axes: Mapping[int, dict[str, Any]]
    # Crowd forecasts, if requested, keyed by the source that owns the questions.
    crowds: Mapping[str, Facts] = field(default_factory=dict)

    @classmethod
    def from_frames(
        cls,
        *,
        forecasts: pd.DataFrame,
        versions: pd.DataFrame,
        resolutions: pd.DataFrame,
        sweeps: pd.DataFrame,
        questions: pd.DataFrame,
        forecasters: pd.DataFrame,
        axes: Mapping[int, dict[str, Any]],
    ) -> Self:
        def build_table(frame: pd.DataFrame, *time_columns: str, **columns: Array) -> Table:
            question = _get_row_indices(questions, frame["question"])
            integer_columns = {
                name: _to_int64(frame[name], NEVER) for name in ("version", "published_at", *time_columns)
            }
            return Table(question=question, **integer_columns, **columns)

        encoded = {
            name: _factorize_texts(versions[name]) for name in ("group", "tags", "target", "spec", "segments")
        }
        if "version" not in forecasters:
            forecasters = forecasters.assign(name=forecasters["key"], version=None).astype("str")
        source_codes, sources = pd.factorize(questions["source"])
        withdrawn = np.isnan(forecasts["value"].to_numpy(dtype=float))
        withdrawn[withdrawn] = pd.isna(forecasts["vector"].to_numpy()[withdrawn])
        return cls(
            forecasts=build_table(
                forecasts,
                *("made_at", "due_at"),
                forecaster=_get_row_indices(forecasters, forecasts["forecaster"]),
                value=forecasts["value"].to_numpy(dtype=float),
                step=_to_int64(forecasts["step"], 0),
                axis=_to_int64(forecasts["axis"], 0),
                vector=forecasts["vector"].to_numpy(dtype=object),
                withdrawn=withdrawn,
            ).sorted_by("question", "forecaster", "published_at", "made_at", "version"),
            versions=build_table(
                versions,
                *("opened_at", "due_at", "closes_at"),
                schedule=_encode_choices(versions["schedule"], SCHEDULES),
                by_date=versions["by_date"].to_numpy(dtype=bool, na_value=False),
                **{name: codes for name, (codes, _) in encoded.items()},
            ).sorted_by("question", "version"),
            resolutions=build_table(
                resolutions,
                "happened_at",
                status=_encode_choices(resolutions["status"], STATUSES),
                outcome=resolutions["outcome"].to_numpy(dtype=float),
                label=_to_texts(resolutions["label"]),
                detail=_to_texts(resolutions["detail"]),
            ).sorted_by("question", "version"),
            sweeps=Table(
                **{name: _to_int64(sweeps[name], 0) for name in ("started_at", "published_at", "step")}
            ),
            questions=questions,
            identities=hash_rows(hash_texts(sources)[source_codes], hash_texts(questions["key"])),
            forecasters=forecasters,
            groups=encoded["group"][1],
            tag_sets=encoded["tags"][1],
            segment_sets=encoded["segments"][1],
            targets=encoded["target"][1],
            specs=[json.loads(spec) for spec in encoded["spec"][1]],
            axes=axes,
        )

    def as_of(self, time: int) -> Self:
        """Return the facts published by `time`. As in the store, this omits questions without forecasts."""
        visible = self._filter_rows(lambda table: table.published_at <= time)
        if visible.forecasts is not self.forecasts:
            visible = visible.select_questions(visible.mark_questions(visible.forecasts))
        crowds = {source: crowd.as_of(time) for source, crowd in self.crowds.items()}
        return replace(visible, sweeps=self.sweeps[self.sweeps.published_at <= time], crowds=crowds)

    def mark_questions(self, rows: Table) -> Array:
        """Return a mask of the questions that have at least one row in `rows`."""
        mask = np.zeros(len(self.questions), dtype=bool)
        mask[rows.question] = True
        return mask

    def has_style(self, style: str) -> Array:
        """Return a mask of the forecasters whose style is `style`."""
        return np.asarray(self.forecasters["style"].to_numpy() == style)

    def select_questions(self, question_mask: Array) -> Self:
        """Return the facts about the questions in `question_mask`."""
        return self._filter_rows(lambda table: question_mask[table.question])

    def select_forecasters(self, forecasters: Sequence[str]) -> Self:
        """Return these facts with only the forecasts of `forecasters`."""
        mask = mark_selected_forecasters(self.forecasters, forecasters)
        return replace(self, forecasts=self.forecasts[mask[self.forecasts.forecaster]])

    def get_horizons(self) -> Array:
        """Return each spec's hub horizon, or NaN. An extra last element serves index −1 (no spec)."""
        return np.array([spec.get("horizon") for spec in (*self.specs, {})], dtype=float)

    def build_axis_array(self) -> Array:
        """Return an object array in which each axis is at the index of its id."""
        axes_by_id = np.full(max(self.axes, default=0) + 1, None, dtype=object)
        axes_by_id[list(self.axes)] = list(self.axes.values())
        return axes_by_id

    def _filter_rows(self, get_mask: Callable[[Table], Array]) -> Self:
        return replace(
            self,
            forecasts=self.forecasts[get_mask(self.forecasts)],
            versions=self.versions[get_mask(self.versions)],
            resolutions=self.resolutions[get_mask(self.resolutions)],
        )


def _get_row_indices(frame: pd.DataFrame, ids: pd.Series[Any]) -> Array:
    """Return the row index in `frame` of each of `ids`. A run of equal ids needs only one lookup."""
    id_values = ids.to_numpy(dtype=np.int64)
    if np.array_equal(id_values, frame.index):
        return np.arange(len(id_values))
    runs = Runs(id_values)
    return runs.repeat_per_row(frame.index.get_indexer(pd.Index(id_values[runs.starts])))


def _factorize_texts(column: pd.Series[Any]) -> tuple[Array, list[str]]:
    """Return each value's index among the sorted distinct values, or −1 for null, and those values."""
    if column.isna().all():
        return np.full(len(column), -1), []
    codes, values = pd.factorize(column, sort=True)
    return codes, values.tolist()


def _encode_choices(column: pd.Series[Any], choices: Sequence[str]) -> Array:
    codes, values = _factorize_texts(column)
    return np.asarray(np.array([*map(choices.index, values), -1])[codes])


def _to_texts(column: pd.Series[Any]) -> Array:
    """Return an object array, with "" for null."""
    if column.isna().all():
        return np.full(len(column), "", dtype=object)
    return column.to_numpy(dtype=object, na_value="")


def _to_int64(column: pd.Series[Any], missing: int) -> Array:
    return column.to_numpy(dtype=np.int64, na_value=missing)
