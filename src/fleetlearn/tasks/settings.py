"""The `[task]` table of a scenario."""

from typing import Any, Literal

from pydantic import Field, field_validator

from fleetlearn.settings import Settings

FULL_SIZE_MODEL, DRAWN_SIGNS = "resnet18", "signs"
BUILT_IN_TASKS = ("driving", "manoeuvre", "classify")


class TaskSettings(Settings):
    name: str = Field("driving", description='"driving", "manoeuvre", "classify", or "file.py:factory" for your own')
    data: str | None = Field(
        None,
        description='classify: a .npz file, a CSV or Parquet table, a directory of class directories, or "signs" '
        "(drawn speed limits, built in). Your own task gets it as a path",
    )
    model: str | None = Field(
        None,
        description='"mlp" or "cnn" to classify, "resnet18" to drive at the LbChat paper\'s size, or "file.py:build". '
        "Unset, it is the small waypoint model for driving, "
        "cnn for images and mlp for features",
    )
    weights: str | None = Field(None, description="A .safetensors file of the weights that every node starts from")
    options: dict[str, Any] = Field({}, description="Any values for your own task")
    split: Literal["iid", "dirichlet", "region", "given"] = Field(
        "iid", description="classify, or your own: how the samples are dealt to the nodes"
    )
    dirichlet_alpha: float = Field(
        0.3, ge=0.001, le=1e6, description="dirichlet: the smaller, the fewer classes each node has"
    )
    region_m: float = Field(100, ge=1, description="region: how far from its home a class is still common")
    image_size: int = Field(32, ge=4, le=1024, description="Side in pixels to which class folders' images are scaled")
    drive_s: int = Field(
        600, ge=5, le=86_400, description="driving, manoeuvre: seconds of traffic that each node logged before the run"
    )
    sight_m: float = Field(60, gt=0, le=1e5, description="manoeuvre: how far a roadside unit sees vehicles")
    initial_share: float = Field(
        1, ge=0, le=1, description="Share of its samples that a node starts with. The rest arrive evenly as it drives"
    )
    storage: int | None = Field(None, ge=1, description="The most samples that a node holds. The oldest make way")
    private: list[str] = Field([], description='Patterns of tensors that are never sent, such as ["head.*"]')

    @field_validator("private", mode="before")
    @classmethod
    def _one_pattern_needs_no_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value
