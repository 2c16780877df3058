import json

import numpy as np
import pytest
from pyproj import Geod

from fleetlearn.live.position import Gpsd, projection_of
from fleetlearn.live.settings import PositionSettings
from fleetlearn.radio.beacon import PLAN_OFFSETS_S

WHOLE = {"speed": 10, "track": 90}


@pytest.mark.parametrize("reports", [[WHOLE], [{}], [{"speed": 10}], [{"track": 90}], [WHOLE, {}]], ids=str)
def test_a_car_heads_east_whatever_its_receiver_leaves_out(reports):
    gpsd = Gpsd("", projection_of(PositionSettings(origin=[48, 11])))
    for second in range(9):
        lon, lat, _ = Geod(ellps="WGS84").fwd(11, 48, 90, 10 * second)
        for report in reports:
            line = json.dumps({"class": "TPV", "mode": 3, "lat": lat, "lon": lon} | report)
            assert gpsd.hear(line.encode(), second)
    assert not gpsd.hear(b'{"class": "TPV", "mode": 1, "lat": 48, "lon": 11}', 8)
    np.testing.assert_allclose(gpsd.plan(8), np.outer(80 + 10 * PLAN_OFFSETS_S, [1, 0]), atol=0.1)
    assert gpsd.speed_mps(8) == pytest.approx(10, abs=0.01)
