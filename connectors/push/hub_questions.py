"""Find the id of a hub's question from its target, location, round and horizon."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from calibd.connectors.hub.tables import format_day
from calibd.connectors.hub.tasks import Task, build_key_prefix
from calibd.connectors.push.models import PushedForecast
from calibd.store.times import DAY

# Takes a source name and a prefix, and returns the keys of the source's questions that start with it.
type KeyLookup = Callable[[str, str], Sequence[str]]


class HubQuestionFinder:
    def __init__(self, list_keys: KeyLookup) -> None:
        self._list_keys = list_keys
        self._keys: dict[tuple[str, str], dict[str, list[str]]] = {}  # by source and target, then by prefix

    def find_key(self, record: PushedForecast) -> str:
        """Return the key of the stored question, or the key that a coming round will have."""
        source, target, round_ = record.question_source or "", record.target or "", (record.round or 0) // DAY
        keys = self._load_keys(source, target).get(build_key_prefix(target, record.location or ""), ())
        tasks = [task for task in map(Task.from_key, keys) if task and task.horizon == record.horizon]
        outputs = ["pmf"] if record.kind == "categorical" else [record.kind, "quantile", "sample", "cdf"]
        output = next((name for name in outputs if any(task.output == name for task in tasks)), None)
        if output is None or record.kind == "binary":
            raise ValueError(
                f"{source} has no question for a {record.kind} forecast with the target {target!r}, location "
                f"{record.location!r} and horizon {record.horizon}. Spell them as in the hub's files"
            )
        tasks = [task for task in tasks if task.output == output]
        matches = {task for task in tasks if task.round == round_} or _predict_tasks(tasks, round_)
        if len(matches) > 1:
            raise ValueError("target, location, round and horizon match several questions. Give question")
        return matches.pop().key

    def _load_keys(self, source: str, target: str) -> dict[str, list[str]]:
        if (source, target) not in self._keys:
            self._keys[source, target] = keys_by_prefix = defaultdict[str, list[str]](list)
            for key in self._list_keys(source, build_key_prefix(target)):
                keys_by_prefix["|".join([*key.split("|", 2)[:2], ""])].append(key)
        return self._keys[source, target]


def _predict_tasks(tasks: Sequence[Task], round_: int) -> set[Task]:
    """Return the tasks that the last three rounds imply for `round_`."""
    rounds = sorted({task.round for task in tasks})[-3:]
    is_weekly = len({day % 7 for day in rounds}) == 1
    if is_weekly and (round_ - rounds[-1]) % 7:
        raise ValueError(f"round: expected a date on the weekday of the hub's round {format_day(rounds[-1])}")
    return {task.shift_to_round(round_) for task in tasks if task.round in rounds}
