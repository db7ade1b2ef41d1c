"""The digests by which a checkpoint recognises its models, and their form in earlier formats.

A digest has two parts. The first is of a sample of the weights, and is all that formats 1 to 3 stored. The second,
after a `+`, is of every weight.
"""

import json
import re
from typing import Any

_FULL_PART = re.compile(r"(?<=[0-9a-f]{8})\+[0-9a-f]{16}")


def as_in_format_3(value: Any) -> Any:
    """Return a JSON value in which every digest has only its first part."""
    return json.loads(_FULL_PART.sub("", json.dumps(value)))
