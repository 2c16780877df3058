import numpy as np
import pytest

from fleetlearn.errors import InputError
from fleetlearn.radio.loss import loss_table
from fleetlearn.radio.model import Radio
from fleetlearn.radio.settings import RadioSettings


def losses_at(setting, *distances_m):
    places = np.array([(distance_m, 0.0) for distance_m in distances_m])
    return Radio.of(RadioSettings(loss=setting, range_m=1000)).quality(places, 0 * places, places[:, 1], 1)[1].tolist()


AS_PEOPLE_SAVE_IT = {
    "clean": "distance_m,loss\n100,0.01\n500,0.25\n",
    "windows": "\ufeffdistance_m,loss\r\n100,0.01\r\n500,0.25\r\n",
    "semicolons": "distance_m;loss\n100;0,01\n500;0,25\n",
    "tabs": "Distance (m)\tPacket Loss\n100\t0.01\n500\t0.25",
    "title and blanks": "Field test, May\n\n,,\nnote, distance_m , loss\n\na,500,0.25\n,,\nb,100,0.01\n",
    "quoted": '"distance_m","loss"\n"100","0,01"\n"500","0,25"\n',
    "other units": "id,distance [km],loss (percent)\n# measured in May\n#1,0.1,1\n#2,0.5,25\n",
    "percent": "distance_m,loss (%)\n100,1\n500,25%\n",
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_a_table_reads_the_same_however_it_was_saved(form, tmp_path):
    path = tmp_path / "loss [1].csv"
    path.write_bytes(AS_PEOPLE_SAVE_IT[form].encode())
    np.testing.assert_allclose(losses_at(str(path), 0, 300, 900), [0.01, 0.13, 0.25])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("100,0.01\n500,0.25\n", "no row names the columns distance_m and loss"),
        ("distance_m,loss\n", "no rows"),
        ("distance_m,loss\n100,\n", "loss is missing"),
        ("distance_m,loss\n100,nan\n", 'loss is "nan"'),
        ("distance_m,loss\n100,0,01\n", "more cells"),
        ("distance_m;loss\n1,000;0.5\n", "decimals or thousands"),
        ("distance_m;loss\n500;0,1\n1.000;0,5\n", "decimals or thousands"),
        ("distance (miles),loss\n1,0.5\n", "unit of distance"),
        ("distance_m,loss (urban),loss (highway)\n1,0.5,0.6\n", "several columns"),
        ("distance_m,loss\n#N/A,0.5\n1,0.5\n", "#N/A"),
        ('distance_m,loss,note\n100,0.1,"a\n200,0.2,b\n', "Close its quote"),
        ("distance_m,loss\n100,25\n", "shares from 0 to 1"),
        ("distance_m,loss\n100,0.1\n100,0.2\n", "two losses at 100 m"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "loss.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        loss_table(str(tmp_path / "loss.csv"))


def test_a_table_may_be_listed_in_the_scenario():
    assert losses_at([[0, 0], [200, 0.5]], 50) == [0.125]
