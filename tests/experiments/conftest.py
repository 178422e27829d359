import pytest

from jaxpar.steps._review import Reviewer


@pytest.fixture(autouse=True)
def no_experiment_crosses_rows(monkeypatch):
    """It would compile again for each short batch, and be refused under `--exact` and `--accumulate`."""
    found, survey = [], Reviewer.survey

    def noting(*arguments):
        result = survey(*arguments)
        found.extend([str(result.crossing)] if result.crossing and not result.error else [])
        return result

    monkeypatch.setattr(Reviewer, "survey", noting)
    yield
    assert not found
