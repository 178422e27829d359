import pytest

from experiments.partseg.pointnet2 import Scale, Sizes


@pytest.fixture
def small_ssg(monkeypatch):
    """Gives pointnet2-ssg small, narrow groups, since compiling takes most of a test's time."""
    sizes = Sizes((Scale(0.2, 8, (16, 16)),), (Scale(0.4, 8, (16, 16)),), last_propagation=(128,), offsets_first=True)
    monkeypatch.setattr("experiments.partseg.experiment.SSG", sizes)
