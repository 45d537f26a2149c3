"""A release's part in freezing: `before` or `after`, with the release's version, a URL and a folder."""

import contextlib
import json
import os
import sys

import rollq
from tests.upgrade.stories import STORIES

part, version, url, folder = sys.argv[1:]
stories = STORIES[version].values()
if part == "after":
    print(json.dumps({story.name: story.go_on(url, folder) for story in stories}))
    sys.exit()

left_open = contextlib.ExitStack()
for story in stories:
    left_open.enter_context(story.connected(url, folder))
    story.admin.create_buffer(rollq.BufferConfig(name=story.name, **story.config))
    story.before()
input("Stop the worker.\n")
for story in stories:
    story.while_down()
# Like a killed job: consumers and slots stay open.
os._exit(0)
