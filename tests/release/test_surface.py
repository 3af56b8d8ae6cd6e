from release.surface import SNAPSHOT, lines


def test_the_public_surface_is_as_recorded():
    recorded, present = set(SNAPSHOT.read_text().splitlines()), set(lines())
    assert recorded - present == set(), "Released programs depend on these."
    assert present - recorded == set(), "If they are to stay for good, run release/surface.py."
