"""The state of the test cars, one for each course."""

import math

import numpy as np
from numba import njit

from fleetlearn.arrays import Array
from fleetlearn.closed_loop.car import LENGTH_M, WIDTH_M
from fleetlearn.closed_loop.course import SPACING_M, Course
from fleetlearn.world.scene import Scene

PAST_STEPS = 5
_SEARCH_BACK, _SEARCH_AHEAD = 2, 24  # in course points: farther than a step goes


class Cars:
    """Courses are laid end to end, and a car's `place` is the nearest of their points."""

    def __init__(self, courses: list[Course]) -> None:
        self.courses = courses
        self.points = np.concatenate([course.points for course in courses])
        self._sides = np.concatenate([course.sides for course in courses])
        self.commands = np.concatenate([course.commands for course in courses])
        self.limits_mps = np.concatenate([course.limits_mps for course in courses])
        counts = np.array([len(course.points) for course in courses])
        self.last = counts.cumsum() - 1
        self.first = self.last - counts + 1
        self.place = self.first.copy()
        east, north = (self.points[self.first + 1] - self.points[self.first]).T
        sizes = np.tile([LENGTH_M, WIDTH_M], (len(courses), 1))
        self._boxes = np.column_stack([self.points[self.first], np.arctan2(north, east), sizes])
        self.poses = self._boxes[:, :3]
        self.past = np.repeat(self.poses[None, :, :2], PAST_STEPS, axis=0)
        """Positions now and at each step before."""
        self.speeds_mps = np.zeros(len(courses))
        self.steps = np.zeros(len(courses), int)

    def added_to(self, scene: Scene, cars: Array) -> Scene:
        return scene._replace(vehicles=np.concatenate([scene.vehicles, self._boxes[cars]]))

    def command(self, cars: Array) -> Array:
        """As in training, navigation goes by the front bumper."""
        ahead = round(LENGTH_M / 2 / SPACING_M)
        return np.asarray(self.commands[np.minimum(self.place[cars] + ahead, self.last[cars])])

    def advance(self, cars: Array, poses: Array, speeds_mps: Array) -> Array:
        """Put the cars there, and say how far each is from the nearest lane of its course's road."""
        self.poses[cars], self.speeds_mps[cars] = poses, speeds_mps
        self.past[1:, cars] = self.past[:-1, cars]
        self.past[0, cars] = poses[:, :2]
        self.steps[cars] += 1
        return _follow(self.points, self._sides, self.first, self.last, self.place, cars, poses)


@njit(cache=True)
def _follow(points: Array, sides: Array, first: Array, last: Array, place: Array, cars: Array, poses: Array) -> Array:
    """Move each car's `place` to the nearest point around the last one, and give its distance from the lanes there."""
    off_m = np.full(len(cars), np.inf)
    for row, car in enumerate(cars):
        for point in range(max(first[car], place[car] - _SEARCH_BACK), min(last[car], place[car] + _SEARCH_AHEAD) + 1):
            apart_m = math.hypot(points[point, 0] - poses[row, 0], points[point, 1] - poses[row, 1])
            if apart_m < off_m[row]:
                off_m[row], place[car] = apart_m, point
        side = sides[place[car], 0]
        across, to_car = sides[place[car], 1] - side, complex(poses[row, 0], poses[row, 1]) - side
        if across != 0:
            off_m[row] = abs(to_car - across * min(max((to_car / across).real, 0.0), 1.0))
    return off_m
