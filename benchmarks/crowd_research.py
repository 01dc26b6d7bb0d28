"""False positives and power of the crowd's research page, on simulated crowds.

Run `python -m benchmarks.crowd_research [RUNS]`.
"""

import sys
from dataclasses import dataclass, replace

import numpy as np

from calibd.calibration.analyses import participants
from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.scoring.quantile import compute_wis
from calibd.connectors.median_width import HUB_LEVELS, STANDARD_QUANTILES

HORIZON_COUNT = 4


@dataclass(frozen=True)
class CrowdModel:
    """Series are random walks in the logarithm, of sizes 10 to 100,000, with partly foreseeable steps."""

    participant_count: int = 20
    round_count: int = 20
    location_count: int = 4
    share: int = 4  # locations of each participant, the same in every round
    attendance: tuple[float, float] = (0.5, 1)  # the range of participants' probabilities
    late_share: float = 0.4  # of participants, who join in a random round
    skill_spread: float = 0  # the standard deviation of the logarithm of participants' noise
    expert_noise: float = 1  # factors of an expert's noise and width
    expert_width: float = 1
    group_noise: float = 0  # of an opinion that all experts, or all non-experts, share
    anchoring: float = 0
    learning: float = 0  # noise is proportional to (rounds of experience) ** -learning
    difficulty_growth: float = 1  # the last round's volatility, relative to the first's

    def simulate(self, seed: int) -> Table:
        rng = np.random.default_rng(seed)
        count, week_count = self.participant_count, self.round_count + HORIZON_COUNT
        first_round = rng.integers(0, self.round_count - 2, count) * (rng.random(count) < self.late_share)
        attends = rng.random((count, self.round_count)) < rng.uniform(*self.attendance, (count, 1))
        attends &= np.arange(self.round_count) >= first_round[:, None]
        shape = (count, self.round_count, self.share, HORIZON_COUNT)
        person, week, slot, horizon = np.indices(shape)[:, attends].reshape(4, -1)
        location, end = (person * self.share + slot) % self.location_count, week + horizon + 1
        volatility = 0.1 * np.geomspace(1, self.difficulty_growth, week_count)

        def draw_paths(*leading: int) -> Array:
            """Return cumulative steps, half of whose variance is shared between locations."""
            steps = rng.normal(size=(*leading, self.location_count, week_count))
            steps = (steps + rng.normal(size=(*leading, 1, week_count))) / np.sqrt(2)
            return np.asarray((steps * volatility).cumsum(axis=-1))

        def draw_errors(owner: Array, owner_count: int) -> Array:
            """An opinion of a week's step persists through the rounds that forecast it."""
            paths = draw_paths(owner_count)
            return np.asarray(paths[owner, location, end] - paths[owner, location, week])

        foreseeable = draw_paths()
        level = foreseeable + draw_paths() + np.log(np.geomspace(10, 1e5, self.location_count))[:, None]
        is_expert = rng.permutation(count) < 0.4 * count
        noise = np.exp(rng.normal(0, self.skill_spread, count)) * np.where(is_expert, self.expert_noise, 1)
        experience = attends.cumsum(axis=1)[person, week]
        noise = 1.2 * noise[person] * (experience / 4) ** -self.learning
        flat = level[location, week]
        opinion = flat + foreseeable[location, end] - foreseeable[location, week]
        opinion += noise * draw_errors(person, count)
        opinion += self.group_noise * draw_errors(is_expert[person].astype(int), 2)
        slope = flat - level[location, np.maximum(week - 1, 0)]
        baselines = np.exp([flat, flat + slope * np.sqrt(horizon + 1)])
        shown = baselines[rng.integers(0, 2, attends.shape)[person, week], np.arange(len(person))]
        median = (1 - self.anchoring) * np.exp(opinion) + self.anchoring * shown
        width = volatility[week] * np.sqrt((horizon + 1) * (1 + noise**2 + self.group_noise**2))
        width *= np.where(is_expert[person], self.expert_width, 1)
        quantiles = median[:, None] * np.exp(np.outer(width, STANDARD_QUANTILES["lognormal"]))
        outcome, levels = np.exp(level[location, end]), np.array(HUB_LEVELS)
        is_scored = np.where(end <= self.round_count, 1, np.nan)
        return Table(
            participant=person,
            question=(week * self.location_count + location) * HORIZON_COUNT + horizon,
            round=7 * week,
            date=7 * end,
            is_expert=is_expert[person],
            median=median,
            dispersion=compute_wis(quantiles - median[:, None], levels),
            wis=compute_wis(quantiles - outcome[:, None], levels) * is_scored,
            reference_error=np.abs(baselines[0] - outcome) * is_scored,
            shown_median=shown,
            expected_median=baselines.mean(axis=0),
            baseline_range=np.ptp(baselines, axis=0),
        )


DESIGNS = frozendict(
    {
        "20 people, 20 rounds": CrowdModel(),
        "8 people, 8 rounds": CrowdModel(8, 8, attendance=(0.8, 1), late_share=0),
        "everyone, always": CrowdModel(attendance=(1, 1), late_share=0),
        "pairs share 2 of 20 locations": CrowdModel(location_count=20, share=2, attendance=(0.8, 1)),
    }
)
# For each analysis: the effects that it must ignore, the effect that it must find, and the expected sign.
CASES = (
    (participants.compare_experts, {"skill_spread": 0.3, "group_noise": 0.5}, {"expert_noise": 0.5}, -1),
    (participants.estimate_anchoring, {"skill_spread": 0.3, "group_noise": 0.5}, {"anchoring": 0.3}, 1),
    (participants.estimate_consistency, {"anchoring": 0.3}, {"skill_spread": 0.5}, 1),
    (participants.estimate_learning, {"skill_spread": 0.3, "difficulty_growth": 0.4}, {"learning": 0.8}, -1),
)


def main() -> None:
    run_count = int(sys.argv[1]) if sys.argv[1:] else 400
    print("| analysis | crowd | not enough data | false positives | power |\n| --- | --- | --- | --- | --- |")
    for analyse, nuisance, effect, sign in CASES:
        for name, design in DESIGNS.items():
            null = replace(design, **nuisance)
            null_signs = [analyse(null.simulate(seed)).sign for seed in range(run_count)]
            signs = [analyse(replace(null, **effect).simulate(seed)).sign for seed in range(run_count // 4)]
            shares = null_signs.count(None) / run_count, sum(map(bool, null_signs)) / run_count
            cells = " | ".join(f"{share:.1%}" for share in (*shares, signs.count(sign) / len(signs)))
            print(f"| {analyse.__name__} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
