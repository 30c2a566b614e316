"""The tracks' filtered positions and velocities."""

import numpy as np
import pytest

from jsk_dl_perception.tracking import adaptive_filter
from support.moving_camera import Robot, looking
from support.scenes import Lens
from support.tabletop import Box, Cylinder

LENS = Lens((320, 240), 250.0)
RATE = 15


def follow(speed, seed):
    """Return the velocity's errors and sigmas [frames, 3] from one second on, as a base drives and turns."""
    random = np.random.default_rng(seed)
    heading = random.uniform(-1.2, 1.2)
    velocity = speed * np.array([np.cos(heading), np.sin(heading), 0])
    start = np.array([random.uniform(2.5, 4), random.uniform(-0.5, 0.5), 0])
    robot = Robot(LENS, box_noise=0.5 + seed % 2, depth_noise=0.01, seed=seed)
    errors = []
    sigmas = []
    for seconds in np.arange(0, 2.5, 1 / RATE):
        person = start + velocity * seconds
        base = np.array([0.4 * seconds, 0.3 * np.sin(seconds), 1.1])
        yaw = np.arctan2(*(person - base)[1::-1]) + 0.3 * np.sin(2 * seconds + seed)
        ids, motions = robot.see(seconds, looking(base, yaw, 0.1), Cylinder(tuple(person), 0.22, 1.7))
        assert ids == {0: 1}
        if seconds >= 1:
            errors.append(motions.velocities[0] - velocity)
            sigmas.append(np.sqrt(motions.velocity_covariances[0].diagonal()))
    return errors, sigmas


@pytest.mark.parametrize(("speed", "max_error"), [(1, 0.15), (0, 0.1)], ids=["walking", "standing"])
def test_a_persons_velocity_from_a_base_that_drives_and_turns(speed, max_error):
    errors, sigmas = np.concatenate([follow(speed, seed) for seed in range(6)], axis=1)
    largest = np.linalg.norm(errors, axis=1).max()
    covered = (np.abs(errors) < 2 * sigmas).mean()
    print(f"measured: off by at most {largest:.3f} m/s, {covered:.1%} within two sigma")
    assert largest < max_error and 0.9 < covered < 0.99


@pytest.mark.parametrize(("noise", "acceleration"), [(0.003, 0.05), (0.05, 0.5), (0.02, 2)])
def test_the_covariances_follow_noise_that_the_filter_is_not_told(noise, acceleration):
    random = np.random.default_rng(0)
    positions = np.zeros((300, 3))
    velocities = random.normal(0, 0.6, (300, 3))
    ones = np.ones(300)
    filters = adaptive_filter.start(random.normal(positions, noise), 0, 0.03 * ones, 0.001 * ones)
    for step in range(1, 4 * RATE):
        change = random.normal(0, acceleration / RATE**0.5, (300, 3))
        positions += (velocities + change / 2) / RATE
        velocities += change
        adaptive_filter.predict(filters, step / RATE)
        adaptive_filter.correct(filters, random.normal(positions, noise), ones / RATE, 0.001 * ones)
    estimate = adaptive_filter.estimate(filters)
    assert 0.87 < ((estimate.positions - positions) ** 2 < 4 * estimate.position_variances).mean() < 0.98
    assert 0.87 < ((estimate.velocities - velocities) ** 2 < 4 * estimate.velocity_variances).mean() < 0.98


def test_a_walker_who_stops_is_known_to_stand_half_a_second_later():
    robot = Robot(LENS, box_noise=0.5, depth_noise=0.01)
    speeds = []
    for step in range(38):
        _, motions = robot.see(step / RATE, looking((0, 0, 1), 0), Cylinder((4, min(step, 30) / RATE - 1, 0), 0.2, 1.7))
        speeds.append(np.linalg.norm(motions.velocities[0]))
    assert speeds[30] == pytest.approx(1, abs=0.05) and speeds[-1] < 0.15


@pytest.mark.parametrize("direction", [1, -1], ids=["leaving", "entering"])
def test_a_thing_that_the_edge_of_the_image_cuts_does_not_seem_to_move(direction):
    robot = Robot(LENS)
    board = Box((3, 0, 0.5), (0.02, 0.8, 1))
    for step, yaw in enumerate(np.linspace(0.3, 0.62, 20)[::direction]):
        _, motions = robot.see(step / RATE, looking((0, 0, 1), yaw), board, ground=None)
        assert step < 5 or np.linalg.norm(motions.velocities[0]) < 0.1


def test_one_wrong_depth_changes_nothing_and_a_lasting_one_is_believed():
    robot = Robot(LENS)
    results = []
    for step, scale in enumerate([1] * 10 + [0.6] + [1] * 3 + [0.6] * 5):
        pole = Cylinder((3 * scale, 0, -0.5 * scale), 0.1 * scale, scale)
        results.append(robot.see(step / RATE, looking((0, 0, 0), 0), pole, ground=None)[1])
    assert all(abs(each.positions[0, 0] - 2.91) < 0.02 and abs(each.velocities).max() < 0.05 for each in results[5:16])
    assert results[-1].positions[0, 0] == pytest.approx(0.6 * 2.91, abs=0.02)
