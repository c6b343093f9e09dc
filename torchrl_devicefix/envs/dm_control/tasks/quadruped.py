"""A quadruped that walks, escapes from a bowl or fetches a ball."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.dm_control.tasks.formulas import (
    ZZ,
    Arrays,
    Formulas,
    X,
    Z,
    into_frame,
    length,
    positive,
    ramp,
)


class _Quadruped(Formulas):
    helpers = ("_common_observations", "_upright_reward")

    def locate(self, arrays: Arrays) -> None:
        layout, torso = arrays.layout, arrays.body("torso")
        hinges = layout.jnt_type == int(self.domain.enums.mjtJoint.mjJNT_HINGE)
        self.angles, self.speeds = layout.jnt_qposadr[hinges], layout.jnt_dofadr[hinges]
        self.act, self.sensors = arrays.data("act"), arrays.data("sensordata")
        self.torso, self.frame = arrays.row("xpos", torso), arrays.row("xmat", torso, 9)
        self.velocity = arrays.sensor("velocimeter")
        self.imu = self._readings(arrays, "GYRO", "ACCELEROMETER")
        self.loads = self._readings(arrays, "FORCE", "TORQUE")

    def observe(self, task: Any) -> dict[str, Any]:
        return {
            "egocentric_state": np.concatenate((self.qpos[self.angles], self.qvel[self.speeds], self.act)),
            "torso_velocity": self.velocity,
            "torso_upright": self.frame[ZZ],
            "imu": self.sensors[self.imu],
            "force_torque": np.arcsinh(self.sensors[self.loads]),
        }

    def _upright(self, least_cosine: float = 1.0) -> Any:
        return ramp(positive(least_cosine - self.frame[ZZ]), 1 + least_cosine)

    def _readings(self, arrays: Arrays, *kinds: str) -> np.ndarray:
        types = [int(getattr(self.domain.enums.mjtSensor, f"mjSENS_{kind}")) for kind in kinds]
        return arrays.readings(*np.flatnonzero(np.isin(arrays.layout.sensor_type, types)).tolist())


class Move(_Quadruped):
    def reward(self, task: Any) -> Any:
        goal = task._desired_speed
        return self._upright() * ramp(positive(goal - self.velocity[X]), goal, at_margin=0.5)


class Escape(_Quadruped):
    _LEAST_COSINE = np.cos(np.deg2rad(20))

    def locate(self, arrays: Arrays) -> None:
        super().locate(arrays)
        self.ranges = self._readings(arrays, "RANGEFINDER")
        self.workspace = arrays.row("site_xpos", arrays.site("workspace"))
        self.terrain_sizes = arrays.model("hfield_size")

    def observe(self, task: Any) -> dict[str, Any]:
        ranges = self.sensors[self.ranges]
        return {
            **super().observe(task),
            "origin": -into_frame(self.torso, self.frame),
            "rangefinder": np.where(ranges == -1, 1.0, np.tanh(ranges)),  # -1 is a ray that hits nothing
        }

    def reward(self, task: Any) -> Any:
        radius = self.terrain_sizes[4 * self.domain._HEIGHTFIELD_ID]
        return self._upright(self._LEAST_COSINE) * ramp(positive(radius - length(self.workspace)), radius)


class Fetch(_Quadruped):
    def locate(self, arrays: Arrays) -> None:
        super().locate(arrays)
        sites = arrays.site("workspace"), arrays.site("target")
        self.workspace, self.target = (arrays.row("site_xpos", site) for site in sites)
        self.workspace_size, self.target_size = (arrays.size("site_size", site) for site in sites)
        self.floor_size, self.ball_size = (arrays.size("geom_size", arrays.geom(name)) for name in ("floor", "ball"))
        self.ball = arrays.row("xpos", arrays.body("ball"))
        ball, root = (arrays.layout.joint(name).dofadr[0] for name in ("ball_root", "root"))
        self.ball_velocity, self.ball_spin = self.qvel[ball : ball + 3], self.qvel[ball + 3 : ball + 6]
        self.root_velocity = self.qvel[root : root + 3]

    def observe(self, task: Any) -> dict[str, Any]:
        ball = np.array((self.ball - self.torso, self.ball_velocity - self.root_velocity, self.ball_spin))
        return {
            **super().observe(task),
            "ball_state": into_frame(ball, self.frame),
            "target_position": into_frame(self.target - self.torso, self.frame),
        }

    def reward(self, task: Any) -> Any:
        arena, reach = self.floor_size[0] * np.sqrt(2), self.workspace_size[0] + self.ball_size[0]
        near = ramp(positive(length((self.workspace - self.ball)[:Z]) - reach), arena)
        fetched = ramp(positive(length((self.target - self.ball)[:Z]) - self.target_size[0]), arena)
        return self._upright() * (near * (0.5 + 0.5 * fetched))
