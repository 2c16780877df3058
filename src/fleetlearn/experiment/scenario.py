"""A scenario: everything about an experiment but its methods and seeds."""

import logging
from typing import Any

import tomli_w
from pydantic import Field

from fleetlearn.errors import InputError, suggestion
from fleetlearn.experiment.groups import GroupSettings
from fleetlearn.learning.settings import TrainingSettings
from fleetlearn.radio.settings import RadioSettings
from fleetlearn.runtime.equipment import CameraSettings, HardwareSettings
from fleetlearn.settings import Settings
from fleetlearn.sim.settings import EvaluationSettings
from fleetlearn.tasks.settings import BUILT_IN_TASKS, FULL_SIZE_MODEL, TaskSettings
from fleetlearn.world.settings import WorldSettings

MAX_CURVE_POINTS = 10_000
PAPERS_MODEL_MB, PAPERS_SAMPLE_KB = 52.0, 4.0
_SMALL_MODELS_RATE = 0.004

BUILT_IN: dict[str, dict[str, Any]] = {
    "city": {},
    "demo": {
        "duration": 450,
        "task": {"drive_s": 180},
        "training": {"batch_size": 32},
        "evaluation": {"every_s": 30},
    },
    "edge": {
        "duration": 900,
        "method": "edge",
        "world": {"vehicles": 60, "pedestrians": 0},
        "radio": {"range_m": 250},
        "task": {"name": "classify", "data": "signs", "split": "dirichlet"},
        "training": {"batch_size": 32, "steps_per_second": 2, "optimizer": "sgd", "learning_rate": 0.15},
        "camera": {"image_scale": 0.25},
        "evaluation": {"samples": 64},
    },
    "roadside": {
        "duration": 301,
        "method": "good",
        "world": {"learners": "rsus", "rsus": 10, "corridor_share": 0.5, "cars": 200, "pedestrians": 0},
        "task": {"name": "manoeuvre", "drive_s": 1800},
        "training": {"batch_size": 32, "steps_per_second": 2, "learning_rate": 0.003},
        "evaluation": {"every_s": 10},
    },
}
"""How each built-in scenario differs from the defaults, which are LbChat's setting."""

log = logging.getLogger(__name__)


class Scenario(Settings):
    duration: float = Field(1200, gt=0, le=1e6, description="Simulated seconds")
    method: str = Field("lbchat", description="The method that `run` uses unless it is given another")
    world: WorldSettings = WorldSettings()
    radio: RadioSettings = RadioSettings()
    task: TaskSettings = TaskSettings()
    training: TrainingSettings = TrainingSettings()
    hardware: HardwareSettings = HardwareSettings()
    camera: CameraSettings = CameraSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    groups: dict[str, GroupSettings] = Field(default_factory=dict)
    methods: dict[str, dict[str, Any]] = Field(default_factory=dict)

    def resolved(self) -> Scenario:
        """With what depends on the model filled in. The small driving model is charged the paper's sizes."""
        stands_in = self.task.name == "driving" and self.task.model is None
        sizes = {"model_mb": PAPERS_MODEL_MB, "sample_kb": PAPERS_SAMPLE_KB}
        unset = {key: size * stands_in for key, size in sizes.items() if getattr(self.radio, key) is None}
        rate = self.training.learning_rate or (_SMALL_MODELS_RATE if stands_in else self.training.rate)
        training = self.training.model_copy(update={"learning_rate": rate})
        return self.model_copy(update={"radio": self.radio.model_copy(update=unset), "training": training})

    def check(self) -> None:
        """Refuse keys that are each valid but don't go together."""
        task = self.task
        if self.duration / self.evaluation.every_s > MAX_CURVE_POINTS:
            raise InputError(f"evaluation.every_s would give more than {MAX_CURVE_POINTS:,} points. Raise it.")
        if task.name == "classify" and task.data is None:
            raise InputError("task.data is missing. Give classify a .npz file, a folder of class folders, or signs.")
        if task.name == "classify" and self.world.trace and self.world.map != "town":
            log.warning("world.trace replaces world.map. To drive on the map instead, set world.trace=none.")
        if self.world.learners == "rsus" and (task.name == "driving" or self.world.rsus == 0):
            raise InputError('world.learners = "rsus" needs some world.rsus, and a task other than driving.')
        if task.name == "manoeuvre" and self.world.learners != "rsus":
            raise InputError("Roadside units learn manoeuvre. Start from the roadside scenario, or set world.learners.")
        if task.name != "driving" and task.model == FULL_SIZE_MODEL:
            raise InputError(
                f'task.model = "{task.model}" is for driving. To classify, use cnn or a model of your own.'
            )
        if task.name != "classify" and self.training.augment:
            raise InputError("training.augment is for classify. Leave it out, or give your own task an augment.")
        try:
            tomli_w.dumps(task.options)
        except TypeError as error:
            raise InputError(f"task.options holds numbers, text, lists and tables, to be stored. {error}.") from error
        if task.name not in BUILT_IN_TASKS:
            if task.model:
                raise InputError(
                    "task.model is set, but your own task brings its model. Leave it out, or set task.name to a "
                    f"built-in task. {suggestion(task.name, BUILT_IN_TASKS)}"
                )
        elif task.options:
            raise InputError(f"task.options are for your own task, and {task.name} has none. Leave them out.")
        elif task.name != "classify":
            misplaced = {
                "data": task.data is not None,
                "model": task.model == "cnn" or (task.model == "mlp" and task.name == "driving"),
                "split": task.split != "iid",
            }
            if self.camera.image_scale:
                raise InputError(f"camera.image_scale blurs photographs, and {task.name} has none. Set it to 0.")
            for key, is_misplaced in misplaced.items():
                if is_misplaced:
                    raise InputError(
                        f'task.{key} = "{getattr(task, key)}" is for classification, but task.name is "{task.name}". '
                        "Set task.name=classify, or leave it out."
                    )
