import sys

import pytest

from tests.devices import Fleet


@pytest.fixture
def fleet():
    if sys.platform != "linux":
        pytest.skip("live nodes need Linux")
    made = Fleet("fleet")
    yield made
    made.close()
    for device in made.devices:
        if (device.folder / "output").exists():
            print(device.folder.name, device.output[-5000:], sep="\n")
