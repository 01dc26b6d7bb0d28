"""The fakes that the contract suite runs over: a source kind, and its `Platform` as "module:Class"."""

FAKES = {
    "manifold": "tests.support.fakes.manifold:FakeManifold",
    "metaculus": "tests.support.fakes.metaculus:FakeMetaculus",
    "polymarket": "tests.support.fakes.polymarket:FakePolymarket",
    "kalshi": "tests.support.fakes.kalshi:FakeKalshi",
    "fatebook": "tests.support.fakes.fatebook:FakeFatebook",
}
