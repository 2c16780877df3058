import json
import subprocess
import sys
from pathlib import Path

import pytest

from fleetlearn import InputError, allocate, read_fleet

HEADER = "id,speed_mps,position_m,data_bits,cycles_per_bit,model_bits,link_state,max_cpu_hz\n"
CLEAN = HEADER + "007,12.125,2.5,800000,1000,1000000,4000000,2000000000\nb,5,7,640000,1250,1000000,3000000,1500000000\n"
SEMICOLONS = HEADER.replace(",", ";")
AS_PEOPLE_SAVE_IT = {
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "a total": CLEAN + "Total,17.125,9.5,1440000,2250,2000000,7000000,3500000000\n",
    "only three decimals": CLEAN.replace(",", ";").replace("2.5", "2.500"),
    "German thousands": SEMICOLONS + "007;12,125;2,5;800.000;1.000;1.000.000;4.000.000;2E+09\n"
    "b;5;7;640.000;1.250;1.000.000;3.000.000;1,5E+09\n",
    "English thousands": HEADER
    + '007,12.125,2.5,"800,000","1,000","1,000,000",4e6,2e9\nb,5,7,640 000,"1,250",1e6,3e6,1.5e9',
    "units": "Fleet on Monday\n\nVehicle,Speed (km/h),Position [m],Data (kB),"
    "Cycles per bit,Model (Mb),Link state,Max CPU (GHz)\n"
    "007,43.65,2.5,100,1000,1,4e6,2\n,,,,,,,\nb,18,7,80,1250,1,3e6,1.5\n",
}


def written(text):
    Path("fleet.csv").write_text(text)
    return "fleet.csv"


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_a_fleet_reads_the_same_however_it_was_saved(form):
    clean, other = (read_fleet(written(text)) for text in (CLEAN, AS_PEOPLE_SAVE_IT[form]))
    assert list(other.pop("id")) == ["007", "b"]
    assert other == {name: pytest.approx(clean[name]) for name in other}
    assert clean["speed_mps"][0] == 12.125


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",link_state", ",link", "no column for link_state"),
        (",1250,", ",,", 'row "b, .* cycles_per_bit is missing'),
        (",3000000,1500000000", "", "link_state is missing"),
        (",1250,", ",inf,", "not finite"),
        (",1250,", ",12%,", "not a number"),
        (",1250,", ',"1,250",', "decimals or thousands"),
        ("data_bits", "data (KIB)", "unit of data"),
        (",7,", ",-7,", "fleet.csv: Vehicle b: position_m is negative"),
        ("hz\n007,12.125,2.5,800000,1000,1000000,4000000,2000000000", "hz,note\na,8,5,20,8,1,1,4,2,", "more cells"),
        (CLEAN, SEMICOLONS + "a;8;20;800.000;1.200;1000000;4000000;2000000000", "decimals or thousands"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(old, new, message):
    with pytest.raises(InputError, match=message):
        read_fleet(written(CLEAN.replace(old, new)))


def test_another_encoding_is_named_as_the_cause():
    Path("fleet.csv").write_bytes(CLEAN.replace("007", "Straße").encode("cp1252"))
    with pytest.raises(InputError, match="not UTF-8"):
        read_fleet("fleet.csv")


def test_the_command_gives_the_functions_plan_without_loading_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fleetlearn", "allocate", written(CLEAN), "--coverage=10"]
    done = subprocess.run([*command, "--select=1", "--time-weight=0.9", "--json"], capture_output=True, text=True)
    assert json.loads(done.stdout) == allocate(read_fleet("fleet.csv"), 1, 10, time_weight=0.9).summary()
    assert "torch" not in done.stderr
    shown = subprocess.run([*command, "--select=1", "--max-blur=6"], capture_output=True, text=True).stdout
    assert "Left out 007, too blurred: 11.02 pixels, above the limit of 6." in shown
