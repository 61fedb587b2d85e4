"""The planner's arithmetic."""

from dataclasses import replace

import pytest

from metriclab.errors import InputError
from metriclab.experiments.planner.clock import in_words, seconds_of
from metriclab.experiments.planner.costs import Costs, Workload
from metriclab.experiments.planner.recipes import REFERENCE, Conditions, best_recipe, learning_rate

GIVEN = Conditions(Workload(4000, 800, 1000, validations=2), 140, (56, 84, 112, 140, 168, 224), 4e9, {})
BASE = replace(REFERENCE, name="base", width=768, seconds=3.7 * REFERENCE.seconds, score=4)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5h", 5400), ("10 min", 600), (" 2M ", 120), (45, 45)],
)
def test_a_limit_is_read_as_people_write_it(text, seconds):
    assert seconds_of(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "0m", -5, "10x", "1m30", "00:10:00", "5ms", True, float("inf")])
def test_an_unclear_limit_is_refused(text):
    with pytest.raises(InputError, match="time_limit must be a length of time"):
        seconds_of(text)


@pytest.mark.parametrize("seconds", [0.2, 7, 59, 61, 121, 599, 601, 3600, 100_000])
def test_a_time_that_is_said_can_be_typed_and_is_no_less(seconds):
    assert seconds <= seconds_of(in_words(seconds)) <= 1.1 * seconds + 1


def test_the_steps_fill_the_time():
    costs, work = Costs(0.01, 0.02, 0.005, 0.01, 0.2, 1), GIVEN.work
    steps = costs.steps_within(work, 300)
    assert costs.total(work, steps) <= 300 < costs.total(work, steps + 1)


@pytest.mark.parametrize("middle_to_end", [0.2, 1.1])
def test_a_recipe_fits_and_more_time_is_never_worse(middle_to_end):
    given, gains, names = replace(GIVEN, middle_to_end=middle_to_end), [], []
    for seconds in (20, 60, 300, 3000):
        recipe, steps = best_recipe([REFERENCE, BASE], given, seconds)
        assert recipe.seconds(given, steps) <= seconds
        gains.append(recipe.gain(given, steps))
        names.append(recipe.backbone.name)
    assert gains == sorted(gains)
    assert (names[0], names[-1]) == (REFERENCE.name, "base")


def test_unfamiliar_photos_get_more_blocks_and_a_higher_rate():
    near, far = replace(GIVEN, middle_to_end=0.2), replace(GIVEN, middle_to_end=1.1)
    (few, steps), (many, _) = (best_recipe([REFERENCE], given, 120) for given in (near, far))
    assert few.blocks < many.blocks
    assert 2 * learning_rate(few, near, steps, 32) < learning_rate(few, far, steps, 32)


def test_what_is_fixed_stays():
    fixed = {"data.image_size": 98, "backbone.train_blocks": 3, "backbone.drop_tokens": 0.1}
    fixed |= {"data.train_size": None, "data.train_images": None, "backbone.freeze_mlp": False}
    recipe, steps = best_recipe([REFERENCE], replace(GIVEN, user_settings=fixed, steps=77), 600)
    assert (recipe.settings(GIVEN.work), steps) == (fixed | {"backbone.name": REFERENCE.name}, 77)


def test_tokens_that_must_be_cached_leave_blocks_fixed():
    given = replace(GIVEN, middle_to_end=1.1, user_settings={"data.cache_tokens": True})
    assert best_recipe([REFERENCE], given, 1e5)[0].blocks < REFERENCE.depth
