"""Read the `ADDED_OUTPUTS` rows of files that were stored when only quantiles and `pmf` rows were read."""

from calibd.connectors.hub.file_sources import FileChange, FileSource
from calibd.connectors.hub.layout import Layout
from calibd.connectors.hub.manifest import Manifest

ADDED_OUTPUTS = ("cdf", "sample", "mean", "median")


def list_stored_changes(
    layout: Layout, file_source: FileSource, commit_count: int, manifest: Manifest
) -> list[FileChange]:
    """Return the versions in the first `commit_count` commits, then the other versions in `manifest`.

    The latter keep their stored publication times, so that no row is backdated.
    """
    changes = [
        change
        for commit in file_source.commits[:commit_count]
        for change in sorted(commit.changes, key=lambda change: not change.version)
        if layout.is_forecast(change.path)
    ]
    last_versions = {change.path: change.version for change in changes}
    return changes + [
        FileChange(path, version, manifest.get_time(path), True)
        for path, version in sorted(file_source.files.items())
        if manifest.has_version(path, version) and last_versions.get(path) != version
    ]
