import os

import pytest
from hypothesis import settings

from testbed import hosts
from testbed.ranks import run
from tests.support import first_sum

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def require(reason_against):
    if reason_against and os.environ.get("BPCM_TESTS_MUST_NOT_SKIP"):
        pytest.fail(reason_against)
    if reason_against:
        pytest.skip(reason_against)


@pytest.fixture(scope="session", autouse=True)
def _compiled():
    """A rank that compiles is seconds late, which would upset tests that have short timeouts."""
    run(first_sum, "aab")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker("root")


@pytest.fixture
def cluster():
    """cluster(hosts, rails) makes hosts in network namespaces, for the length of the test."""
    require(hosts.unavailable())
    made = []

    def make(*args, **options):
        made.append(hosts.Cluster(*args, **options).__enter__())
        return made[-1]

    yield make
    for each in made:
        each.__exit__()
