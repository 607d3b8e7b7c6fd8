import pytest

from tests.model.machine import Machine


@pytest.fixture
def machine():
    with Machine() as made:
        yield made
