"""The ant and the humanoids."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_devicefix.envs.gym.batch.formulas import (
    Formulas,
    Info,
    Score,
    between,
    bonus_v4,
    falls,
    joined,
    length,
    sum_of_squares,
)

_OF_THE_BODIES = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}  # with the rows that version 5 drops


def _place(xy: np.ndarray) -> Info:
    return {"x_position": xy[:, 0].copy(), "y_position": xy[:, 1].copy(), "distance_from_origin": length(xy)}


class _Traveller(Formulas):
    def centre(self) -> np.ndarray:
        """A copy of the point in the plane whose speed is rewarded."""
        raise NotImplementedError

    def before(self) -> np.ndarray:
        return self.centre()

    def speeds(self, now: np.ndarray, before: np.ndarray) -> Info:
        return {"x_velocity": self.speed(now[:, 0], before[:, 0]), "y_velocity": self.speed(now[:, 1], before[:, 1])}


class AntV5(_Traveller):
    reads_forces = True

    def centre(self) -> np.ndarray:
        return self.body(self.env._main_body)[:, :2].copy()

    def forces(self) -> np.ndarray:
        return self.pool.field("cfrc_ext").clip(*self.env._contact_force_range)

    def is_healthy(self) -> np.ndarray:
        (low, high), height = self.env._healthy_z_range, self.qpos[:, 2]
        return np.isfinite(joined(self.qpos, self.qvel)).all(1) & (low <= height) & (height <= high)

    def observe(self) -> np.ndarray:
        forces = [self.forces()[:, 1:]] if self.env._include_cfrc_ext_in_observation else []
        return joined(self.pose(2), self.qvel, *forces)

    def whereabouts(self) -> Info:
        return _place(self.qpos[:, :2])

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        env, speeds, is_healthy = self.env, self.speeds(self.centre(), before), self.is_healthy()
        forward, bonus = speeds["x_velocity"] * env._forward_reward_weight, is_healthy * env._healthy_reward
        effort = env._ctrl_cost_weight * sum_of_squares(action)
        impact = env._contact_cost_weight * sum_of_squares(self.forces())
        parts = {"reward_forward": forward, "reward_ctrl": -effort, "reward_contact": -impact, "reward_survive": bonus}
        return Score((forward + bonus) - (effort + impact), speeds | parts, falls(env, is_healthy))


class AntV4(AntV5):
    @property
    def reads_forces(self) -> bool:  # type: ignore[override]
        return bool(self.env._use_contact_forces)

    def centre(self) -> np.ndarray:
        return self.body("torso")[:, :2].copy()

    def observe(self) -> np.ndarray:
        return joined(self.pose(2), self.qvel, *([self.forces()] if self.reads_forces else []))

    def whereabouts(self) -> Info:
        return {}

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        env, now, is_healthy = self.env, self.centre(), self.is_healthy()
        speeds, bonus = self.speeds(now, before), bonus_v4(env, is_healthy)
        forward = speeds["x_velocity"]
        cost = reported = env._ctrl_cost_weight * sum_of_squares(action)
        if self.reads_forces:
            reported = env._contact_cost_weight * sum_of_squares(self.forces())
            cost = cost + reported
        parts = {"reward_forward": forward.copy(), "reward_ctrl": -reported, "reward_survive": bonus}
        info = parts | _place(now) | speeds | {"forward_reward": forward.copy()}
        return Score(forward + bonus - cost, info, falls(env, is_healthy))


class HumanoidV4(_Traveller):
    reads_forces = True

    def centre(self) -> np.ndarray:
        masses = np.ascontiguousarray(self.pool.model_rows("body_mass"))
        moments = np.einsum("nb,nbj->nj", masses, self.pool.field("xipos"))
        return moments[:, :2] / np.add.reduce(masses, axis=1, keepdims=True)

    def observe(self) -> np.ndarray:
        return joined(self.pose(2), self.qvel, *map(self.pool.field, _OF_THE_BODIES))

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        env, now, is_healthy = self.env, self.centre(), between(self.qpos[:, 2], self.env._healthy_z_range)
        speeds, bonus = self.speeds(now, before), bonus_v4(env, is_healthy)
        forward = env._forward_reward_weight * speeds["x_velocity"]
        effort = env._ctrl_cost_weight * sum_of_squares(self.pool.field("ctrl"))
        parts = {"reward_linvel": forward, "reward_quadctrl": -effort, "reward_alive": bonus}
        info = parts | _place(now) | speeds | {"forward_reward": forward.copy()}
        return Score(forward + bonus - effort, info, falls(env, is_healthy))


class HumanoidV5(HumanoidV4):
    def observe(self) -> np.ndarray:
        wanted = [name for name in _OF_THE_BODIES if getattr(self.env, f"_include_{name}_in_observation") is True]
        return joined(self.pose(2), self.qvel, *(self.pool.field(name)[:, _OF_THE_BODIES[name] :] for name in wanted))

    def tendons(self) -> Info:
        field = self.pool.field
        return {"tendon_length": field("ten_length").copy(), "tendon_velocity": field("ten_velocity").copy()}

    def whereabouts(self) -> Info:
        distance = (place := _place(self.qpos[:, :2])).pop("distance_from_origin")
        return place | self.tendons() | {"distance_from_origin": distance}

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        env, field = self.env, self.pool.field
        speeds, is_healthy = self.speeds(self.centre(), before), between(self.qpos[:, 2], env._healthy_z_range)
        forward, bonus = env._forward_reward_weight * speeds["x_velocity"], is_healthy * env._healthy_reward
        effort = env._ctrl_cost_weight * sum_of_squares(field("ctrl"))
        impact = (env._contact_cost_weight * sum_of_squares(field("cfrc_ext"))).clip(*env._contact_cost_range)
        parts = {"reward_survive": bonus, "reward_forward": forward, "reward_ctrl": -effort, "reward_contact": -impact}
        return Score((forward + bonus) - (effort + impact), speeds | parts, falls(env, is_healthy))


class HumanoidStandupV5(HumanoidV5):
    def before(self) -> Any:
        return None

    def whereabouts(self) -> Info:
        x, y, z = self.qpos[:, :3].T.copy()
        return {"x_position": x, "y_position": y, "z_distance_from_origin": z - self.env.init_qpos[2], **self.tendons()}

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        env, field = self.env, self.pool.field
        impact = (env._impact_cost_weight * sum_of_squares(field("cfrc_ext"))).clip(*env._impact_cost_range)
        return self.rising(env._ctrl_cost_weight * sum_of_squares(field("ctrl")), impact)

    def rising(self, effort: np.ndarray, impact: np.ndarray) -> Score:
        height = self.qpos[:, 2] / self.dt
        info = {"reward_linup": height, "reward_quadctrl": -effort, "reward_impact": -impact}
        return Score(height - effort - impact + 1, info)


class HumanoidStandupV4(HumanoidStandupV5):
    def observe(self) -> np.ndarray:
        return joined(self.qpos[:, 2:], self.qvel, *map(self.pool.field, _OF_THE_BODIES))

    def whereabouts(self) -> Info:
        return {}

    def score(self, before: Any, action: np.ndarray, first: int) -> Score:
        impact = 0.5e-6 * sum_of_squares(self.pool.field("cfrc_ext"))
        score = self.rising(0.1 * sum_of_squares(self.pool.field("ctrl")), np.minimum(impact, 10))
        if impact[first] > 10:  # its cost is then the integer 10
            score.info["reward_impact"] = score.info["reward_impact"].astype(np.int64)
        return score
