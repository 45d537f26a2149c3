"""These run under the releases too, so they import nothing from the other tests."""

from tests.upgrade.stories import since_0_1, since_0_2

STORIES = {
    "0.1.0": {story.name: story for story in since_0_1.STORIES},
    "0.2.0": {story.name: story for story in since_0_1.STORIES + since_0_2.STORIES},
}
