"""Call one function of these programs, and print its result as JSON.

The programs run under the release and under today's code, so they use released names only, and import
nothing from the other tests.
"""

import json
import os
import pkgutil
import sys

function = pkgutil.resolve_name(f"{__package__}.{sys.argv[1]}")
print(json.dumps(function(**json.loads(sys.argv[2]))), flush=True)
# Like a killed job: consumers that are still open stay as they are.
os._exit(0)
