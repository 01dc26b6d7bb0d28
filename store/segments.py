"""The bounds on a question's segments: named dimensions, such as {"country": "de"}."""

import json
import re

MAX_SEGMENTS = 20
MAX_SEGMENT_NAME_LENGTH = 64
MAX_SEGMENT_VALUE_LENGTH = 200

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def find_segments_error(text: str) -> str | None:
    """Return why the JSON `text` is not a valid `Question.segments`, as a fixed phrase, or None."""
    try:
        segments = json.loads(text)
    except ValueError, RecursionError:
        segments = None
    if not isinstance(segments, dict) or not all(isinstance(value, str) for value in segments.values()):
        return "segments not an object of text values"
    if len(segments) > MAX_SEGMENTS:
        return f"more than {MAX_SEGMENTS} segments"
    for name, value in segments.items():
        if not 0 < len(name) <= MAX_SEGMENT_NAME_LENGTH:
            return f"segment name empty or longer than {MAX_SEGMENT_NAME_LENGTH} characters"
        if "=" in name:  # the separator in `--where NAME=VALUE`
            return 'segment name contains "="'
        if not 0 < len(value) <= MAX_SEGMENT_VALUE_LENGTH:
            return f"segment value empty or longer than {MAX_SEGMENT_VALUE_LENGTH} characters"
        if _UNSTORABLE.search(name + value):
            return "segment contains a NUL or an unpaired surrogate"
    return None
