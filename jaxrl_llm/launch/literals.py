"""Values that a config gives as text."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from jaxrl_llm.errors import UserError

_STRING = re.compile(r"""(\w*)('''|\"\"\"|'|")((?:\\.|[^\\])*?)\2""", re.DOTALL)
# After a backslash, these letters make an escape that no one means in a prompt, or one of LaTeX's commands.
_LATEX = re.compile(
    r"\\\\|\\(?=[^\W\d_nrtuUxN]|u(?![0-9a-fA-F]{4})|U(?![0-9a-fA-F]{8})|x(?![0-9a-fA-F]{2})|N(?!\{)|[][(){}%$,;! ]"
    r"|(?:nabla|neq|not|notin|rho|right\w*|r(?:angle|ceil|floor)|t(?:anh?|au|frac|heta|ilde|imes|o|riangle)|text\w*)\b)"
)


def keeping_latex(source: str) -> str:
    """Python source in whose strings `\\boxed` and `\\frac` keep their backslash. `\\n` and `\\t` stay escapes."""

    def kept(string: re.Match) -> str:
        prefix, quote, content = string.groups()
        return string[0] if "r" in prefix.lower() else prefix + quote + _LATEX.sub(r"\\\\", content) + quote

    return _STRING.sub(kept, source)


def variables(key: str, value: Any) -> dict[str, Any]:
    """Names with their values, from a dictionary or from text such as `{enable_thinking: false}`."""
    try:
        parsed = yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        parsed = value
    parsed = parsed.to_dict() if hasattr(parsed, "to_dict") else parsed or {}
    if not (isinstance(parsed, Mapping) and all(str(name).isidentifier() for name in parsed)):
        raise UserError(f"The config key '{key}' must be like {{enable_thinking: false}}, but it is '{value}'.")
    return json.loads(json.dumps(parsed, default=str))
