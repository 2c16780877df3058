"""Making a fleet, and what its configs refuse."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

import fleetlearn
from fleetlearn.deployment.config import read_config
from fleetlearn.errors import InputError
from fleetlearn.live.credentials import Credentials
from fleetlearn.live.device import ports
from fleetlearn.live.settings import NodeConfig
from tests.fleets import save_blobs


@pytest.fixture
def car():
    return fleetlearn.enrol("fleet", ["car", "van"], data=save_blobs("example.npz"))[0]


def test_keys_are_private_and_a_nodes_folder_works_anywhere(car):
    assert {path.stat().st_mode & 0o077 for path in (car.parent, car, *car.parent.rglob("*.key"))} == {0}
    assert [path.name for path in car.rglob("*.key")] == ["node.key"]
    moved = Path(shutil.move(car, "elsewhere")).absolute()
    config, entry = read_config(moved / "node.toml")
    assert (entry.name, config.share_samples, config.task.shape) == ("gossip", False, [6])
    assert (config.task.weights, config.task.data) == (str(moved / "start.safetensors"), str(moved / "data"))
    (moved / "node.key").chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        Credentials(moved)


def test_by_default_a_node_listens_on_loopback_alone(monkeypatch):
    asked = []
    monkeypatch.setattr(ports, "bound", lambda where, *_: asked.append(where) or ExitStack())
    ports.listeners(NodeConfig().network, ExitStack())
    assert asked == [("127.0.0.1", 7420), ("127.0.0.1", 9420)]


def test_a_renewed_node_keeps_its_number_and_config_and_a_later_one_takes_the_next(car):
    before = Credentials(car).own
    with (car / "node.toml").open("a") as file:
        file.write("# mine\n")
    _, unit = fleetlearn.enrol("fleet", ["car", "unit"], role="roadside")
    renewed = Credentials(car).own
    assert (renewed.number, renewed.role) == (0, "vehicle") and renewed.serial != before.serial
    assert (car / "node.toml").read_text().endswith("# mine\n")
    assert (Credentials(unit).own.number, Credentials(unit).own.role) == (2, "roadside")
    fleetlearn.revoke("fleet", ["car"])
    assert not Credentials(unit).trusts(before) and not Credentials(unit).trusts(renewed)


def test_two_files_of_one_name_are_not_copied_over_each_other():
    for folder, text in (("a", "from fleetlearn.methods import Gossip"), ("b", "def link(*_): return 1e6, 0")):
        Path(folder).mkdir()
        Path(folder, "mine.py").write_text(text)
    settings = {"method": "a/mine.py:Gossip", "radio.link_model": "b/mine.py:link"}
    with pytest.raises(InputError, match="would have one name"):
        fleetlearn.enrol("fleet", ["bus"], data=save_blobs("example.npz"), set=settings)
    assert not Path("fleet").exists()


def test_a_list_that_the_authority_did_not_sign_changes_nothing(car, caplog):
    van = Credentials(car.parent / "van").own
    fleetlearn.revoke("fleet", ["van"])
    credentials = Credentials(car)
    (other,) = fleetlearn.enrol("other", ["car"], data="example.npz")
    (other / "revoked.pem").replace(car / "revoked.pem")
    credentials.refresh()
    assert not credentials.trusts(van) and "another fleet's" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('method = "lbchat"', r"node.toml: lbchat: The method sends raw samples.*share_samples = true"),
        ('method = "fedavg"', r"node.toml, line 1: fedavg: The method uses the ideal link"),
        ("[network]\npeer = []", r"line 2: network.peer is not a setting. Did you mean peers"),
        ('[network]\npeers = ["10.0.0.2"]', r'line 2: network.peers cannot be.*"host:port"'),
        ('[network]\ninterface = "nosuch0"', r"node.toml: network.interface: there is no nosuch0"),
        ('[position]\ngpsd = "127.0.0.1:2947"', r"line 2: position.gpsd needs position.origin"),
        ('[task]\ndata = "nowhere"', r"line 2: task.data: .*nowhere is not a folder"),
        ('[task]\nweights = "gone"', r"line 2: task.weights: .*gone does not exist"),
    ],
)
def test_a_bad_config_is_refused_by_its_file_and_key(car, text, message):
    (car / "node.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        fleetlearn.run_node(car)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fleetlearn.enrol("new", ["a"]), "Give --data"),
        (lambda: fleetlearn.enrol("fleet", ["../a"]), "cannot name a node"),
        (lambda: fleetlearn.enrol(".", ["a"], data="example.npz"), "holds other things"),
        (lambda: fleetlearn.enrol("fleet", ["a", "b"], role="cloud"), "one cloud"),
        (lambda: fleetlearn.revoke("fleet", ["cars"]), "Did you mean car"),
        (lambda: fleetlearn.revoke("fleet/car", ["car"]), "not a fleet's authority"),
    ],
)
def test_bad_arguments_are_refused(car, call, message):
    with pytest.raises(InputError, match=message):
        call()
