import pytest

pytest.register_assert_rewrite(
    "tests.cluster.jobs", "tests.experiments.shared.agreement", "tests.experiments.shared.commands", "tests.toy"
)
