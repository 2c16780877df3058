"""A fleet's folder: its authority, what all its nodes share, and a folder for each node to copy to its machine."""

import copy
import re
import shutil
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from safetensors.torch import save

from fleetlearn import plugins
from fleetlearn.deployment.config import CONFIG, FILE_KEYS, checked
from fleetlearn.errors import InputError, suggestion
from fleetlearn.experiment.loading import Source
from fleetlearn.experiment.paths import input_files
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.files import digest, write_whole
from fleetlearn.live.authority import Authority
from fleetlearn.live.credentials import CLOUD, CLOUD_NUMBER, REVOKED, ROLES
from fleetlearn.live.settings import NodeConfig
from fleetlearn.neighbour_modules import code_files
from fleetlearn.progress import silent
from fleetlearn.tasks.classify.problem import create_problem
from fleetlearn.tasks.classify.task import read_dataset
from fleetlearn.tasks.settings import TaskSettings

AUTHORITY, TEMPLATE, START = "authority", "template", "start.safetensors"
MAX_DAYS, MAX_NAMES = 3650, 10_000
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,62}", re.ASCII)


def enrol(
    fleet: Path, names: Sequence[str], example: str | None, role: str, days: float, overrides: Mapping[str, Any]
) -> list[Path]:
    _check(names, role, days)
    is_new = not (fleet / AUTHORITY).exists()
    if is_new and fleet.exists() and (not fleet.is_dir() or any(fleet.iterdir())):
        raise InputError(f"{fleet} holds other things. Name a new folder for the fleet.")
    if is_new != bool(example):
        remedy = "Give --data, a .npz file or class folders like the nodes' own." if is_new else "Leave out --data."
        raise InputError(f"{fleet} is {'a new' if is_new else 'an existing'} fleet. {remedy}")
    if example:
        _found(fleet, example, overrides)
    authority = Authority(fleet / AUTHORITY)
    for_new_nodes = _portable(_values(fleet / TEMPLATE / CONFIG, {} if is_new else overrides))
    issued = {each.name: (each.number, each.role) for each in authority.issued()}
    if role == CLOUD and len({*names, *(name for name, (_, its) in issued.items() if its == CLOUD)}) > 1:
        raise InputError("--role: a fleet has one cloud. Enrol that one again to renew it.")
    for name in names:
        following = 1 + max((number for number, _ in issued.values() if number != CLOUD_NUMBER), default=-1)
        number, its_role = issued.setdefault(name, (CLOUD_NUMBER if role == CLOUD else following, role))
        folder = fleet / name
        if not (is_renewed := (folder / CONFIG).exists()):
            shutil.copytree(fleet / TEMPLATE, folder, dirs_exist_ok=True)
            (folder / "data").mkdir(exist_ok=True)
        if overrides or not is_renewed:
            _write(folder, *(_portable(_values(folder / CONFIG, overrides)) if is_renewed else for_new_nodes))
        authority.issue(name, number, its_role, days, folder)
    return [fleet / name for name in names]


def revoke(fleet: Path, names: Sequence[str]) -> Path:
    authority = Authority(fleet / AUTHORITY)
    issued = authority.issued()
    known = sorted({each.name for each in issued})
    for name in sorted(set(names) - set(known)):
        raise InputError(f"{name} is not a node of {fleet}. {suggestion(name, known)}")
    authority.revoke({each.serial for each in issued if each.name in names})
    for name in known:
        if (fleet / name).is_dir():
            authority.hand_out(fleet / name)
    return fleet / AUTHORITY / REVOKED


def _check(names: Sequence[str], role: str, days: float) -> None:
    for name in names:
        if not _NAME.fullmatch(name) or name in (AUTHORITY, TEMPLATE):
            raise InputError(f"{name} cannot name a node. Use up to 63 letters, digits and dashes, as in car-1.")
    if not 0 < len(set(names)) == len(names) <= MAX_NAMES:
        raise InputError(f"Name each node once, and at most {MAX_NAMES:,} at a time.")
    if role not in ROLES:
        raise InputError(f"--role cannot be {role}. {suggestion(role, ROLES)}")
    if not 0 < days <= MAX_DAYS:
        raise InputError(f"--days: give more than 0, and at most {MAX_DAYS}.")


def _found(fleet: Path, example: str, overrides: Mapping[str, Any]) -> None:
    values = Source("city", overrides).values  # the built-in scenario that sets no key
    config, _ = checked(values, lambda _key: "")
    task = TaskSettings(data=example, model=config.task.model, private=config.task.private, weights=config.task.weights)
    input_files(Scenario(task=task))
    data = read_dataset(example, config.task.shape[0] if len(config.task.shape) == 3 else task.image_size, silent)
    problem, data = create_problem(task, data, config.seed, {}, is_enrolment=True)
    shape = {"shape": list(data.x.shape[1:]), "pixels": data.x.dtype == np.uint8, "classes": data.class_names}
    values["task"] = (
        values.get("task", {}) | shape | {"weights": START, "data": str(overrides.get("task.data", "data"))}
    )
    portable = _portable({"method": NodeConfig().method, "share_samples": False} | values)
    template = fleet / TEMPLATE
    for folder in (fleet, template):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
    start = {name: tensor.contiguous().clone() for name, tensor in problem.model.state_dict().items()}
    write_whole(template / START, save(start))
    _write(template, *portable)
    Authority.found(fleet / AUTHORITY)


def _values(path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    source = Source(path, overrides)
    checked(source.values, source.origin)
    written = tomllib.loads(path.read_text("utf-8-sig")).get("task", {}).get("data")
    if data := overrides.get("task.data", written):  # a folder on the node's machine, not on this one
        source.values["task"]["data"] = str(data)
    return source.values


def _portable(values: dict[str, Any]) -> tuple[dict[str, Any], dict[Path, Path]]:
    """The config as it works on any machine, and the files that go with it, by their places in the node's folder."""
    values, files = copy.deepcopy(values), dict[Path, Path]()
    for *tables, name in (key.split(".") for key in ("method", *FILE_KEYS)):
        table = values.get(tables[0], {}) if tables else values
        if isinstance(given := table.get(name), str) and Path(given).is_absolute():
            code = plugins.source_file(given)
            for file in code_files(code) if code else [Path(given)]:
                other = files.setdefault(file.relative_to(Path(given).parent), file)
                if digest(other) != digest(file):
                    raise InputError(f"{other} and {file} would have one name in a node's folder. Rename one.")
            table[name] = Path(given).name
    return values, files


def _write(folder: Path, values: dict[str, Any], files: dict[Path, Path]) -> None:
    for place, file in files.items():
        if (folder / place).resolve() != file.resolve():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / place)
    write_whole(folder / CONFIG, f"# Every key is in fleetlearn's docs/devices.md.\n{tomli_w.dumps(values)}".encode())
