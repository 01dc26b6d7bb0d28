"""Pure functions on frames: select, score, correct, weigh evidence, simulate."""
