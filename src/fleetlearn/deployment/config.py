"""Reading a node's config, and refusing what cannot work on a device before anything starts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fleetlearn.errors import InputError
from fleetlearn.experiment.entries import Entry, entries
from fleetlearn.experiment.loading import Source
from fleetlearn.experiment.paths import input_files
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.experiment.validation import validated
from fleetlearn.live.credentials import CLOUD, Credentials
from fleetlearn.live.device.run import run_device
from fleetlearn.live.node import NO_IDEAL_LINK, NO_SAMPLES
from fleetlearn.live.settings import NodeConfig
from fleetlearn.roles import has_cloud

CONFIG = "node.toml"
FILE_KEYS = ("task.model", "task.weights", "radio.loss", "radio.link_model", "radio.backhaul")


def start(path: Path) -> None:
    path = (path / CONFIG if path.is_dir() else path).absolute()
    config, entry = read_config(path)
    credentials = Credentials(path.parent, Path(config.folder))
    if credentials.own.role == CLOUD and not has_cloud(entry.method):
        raise InputError(f"{path}: method {entry.name} has no work for a cloud. Choose one that defines `cloud`.")
    try:
        run_device(config, entry.name, entry.method, credentials)
    except InputError as error:
        raise InputError(str(error) if str(error).startswith("/") else f"{path}: {error}") from error


def read_config(path: Path) -> tuple[NodeConfig, Entry]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. `fleetlearn enrol` writes a {CONFIG} for each node.")
    source = Source(path, {})
    values, defaults = source.values, NodeConfig()
    for table, key, usual in (
        (values, "folder", defaults.folder),
        (values.setdefault("task", {}), "data", defaults.task.data),
        (values.get("position"), "trace", None),
    ):
        if isinstance(table, dict) and isinstance(given := table.get(key, usual), str):
            table[key] = str(path.parent / Path(given).expanduser())
    config, entry = checked(values, source.origin)
    if not Path(config.task.data).is_dir():
        raise InputError(f"{source.origin('task.data')}task.data: {config.task.data} is not a folder. Make it.")
    if config.position.trace and not Path(config.position.trace).exists():
        raise InputError(
            f"{source.origin('position.trace')}position.trace: {config.position.trace} does not exist. Check the path."
        )
    return config, entry


def checked(values: dict[str, Any], origin: Callable[[str], str]) -> tuple[NodeConfig, Entry]:
    config = validated(NodeConfig, values, origin)
    try:
        config.position.check()
        input_files(config, FILE_KEYS)
    except InputError as error:
        raise InputError(f"{origin(str(error).split()[0].rstrip(':'))}{error}") from error
    (entry,) = entries([config.method], Scenario(methods=config.methods), origin)
    check_live(entry, origin("method"))
    if getattr(entry.method, "share_samples", False) and not config.share_samples:
        raise InputError(f"{origin('share_samples')}{entry.name}: {NO_SAMPLES}")
    return config, entry


def check_live(entry: Entry, origin: str = "") -> None:
    for each in (entry, *entry.of_groups.values()):
        if each.method.ideal or each.method.pools_data:
            raise InputError(f"{origin}{each.name}: {NO_IDEAL_LINK}")
