import pytest

from tests.support.native import publish
from tests.support.ranks import run_ranks


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    run_ranks(lambda: publish(folder), 1).assert_succeeded()
    return folder
