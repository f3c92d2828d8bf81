"""Text from a file or a model must not steer the terminal."""

import re

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With each control character but tabs and line breaks spelled out, in a form that JSON reads too."""
    return _CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", text)
