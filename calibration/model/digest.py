"""A digest of an evaluation's inputs.

It hashes natural keys and values, so it depends neither on row order nor on the database.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd

from calibd.calibration.arrays.hashing import hash_rows, hash_texts
from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.model.facts import Facts


def compute_digest(checksums: Iterable[tuple[str, int]]) -> str:
    """Return the digest of (source name, checksum) pairs.

    Checksums of the same source are summed, so a source can be hashed by partition. Empty sources are
    ignored.
    """
    totals: Counter[str] = Counter()
    for source, checksum in checksums:
        totals[source] += checksum
    entries = sorted((source, total % 2**64) for source, total in totals.items() if total % 2**64)
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:16]


def compute_sweep_checksum(sweeps: pd.DataFrame) -> int:
    return int(hash_rows(*(sweeps[name].to_numpy() for name in ("started_at", "published_at", "step"))).sum())


def compute_question_checksums(facts: Facts) -> Table:
    """Return the sum of the hashes of each question's facts. Sweeps have a separate checksum."""
    forecasts, versions, resolutions = facts.forecasts, facts.versions, facts.resolutions
    question_hashes = facts.identities
    forecaster_hashes = hash_rows(
        hash_texts(facts.forecasters["key"]), hash_texts(facts.forecasters["style"])
    )
    content_hashes = hash_texts([json.dumps(axis) for axis in facts.build_axis_array()])[forecasts.axis]
    has_vector = (forecasts.axis > 0) & ~forecasts.withdrawn
    content_hashes[has_vector] ^= hash_texts(forecasts.vector[has_vector])
    has_label, with_detail = resolutions.label != "", resolutions[resolutions.detail != ""]
    label_hashes = np.zeros(len(resolutions), dtype=np.int64)
    label_hashes[has_label] = hash_texts(resolutions.label[has_label])
    encoded_columns = (
        (facts.groups, versions.group),
        (facts.tag_sets, versions.tags),
        (facts.targets, versions.target),
        ([json.dumps(spec) for spec in facts.specs], versions.spec),
    )
    hashes = [
        hash_rows(
            *(
                question_hashes[forecasts.question],
                forecaster_hashes[forecasts.forecaster],
                content_hashes,
                _get_float_bits(forecasts.value),
            ),
            *(forecasts.made_at, forecasts.published_at, forecasts.due_at, forecasts.step),
        ),
        hash_rows(
            *(question_hashes[versions.question], versions.published_at, versions.opened_at, versions.due_at),
            *(versions.closes_at, versions.schedule, versions.by_date),
            *(hash_texts([*names, ""])[codes] for names, codes in encoded_columns),
        ),
        hash_rows(
            *(question_hashes[resolutions.question], resolutions.published_at, resolutions.happened_at),
            *(resolutions.status, _get_float_bits(resolutions.outcome), label_hashes),
        ),
        hash_rows(
            question_hashes[with_detail.question], with_detail.published_at, hash_texts(with_detail.detail)
        ),
    ]
    if facts.segment_sets:  # versions without segments keep their hash
        segment_hashes = hash_rows(hashes[1], hash_texts(facts.segment_sets)[versions.segments])
        hashes[1] = np.where(versions.segments < 0, hashes[1], segment_hashes)
    sums = np.zeros(len(question_hashes), dtype=np.int64)
    for table, row_hashes in zip((forecasts, versions, resolutions, with_detail), hashes, strict=True):
        runs = table.runs("question")
        sums[table.question[runs.starts]] += runs.sum(row_hashes)
    return Table(question=np.arange(len(sums)), checksum=sums)


def _get_float_bits(numbers: Array) -> Array:
    """Return the bit patterns of `numbers`, normalized so that all NaNs are equal and −0.0 equals 0.0."""
    return np.asarray(np.where(np.isnan(numbers), np.nan, numbers + 0.0).view(np.int64))
