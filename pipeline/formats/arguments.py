"""A call's arguments, which are any string in OpenAI's formats and an object in Anthropic's."""

import json
import math
from typing import NoReturn

from keepline.pipeline.formats.neutral import Json
from keepline.schemas import jsontext
from keepline.schemas.errors import KeeplineError
from keepline.schemas.limits import MAX_JSON_DEPTH

# The one parameter of a free-form tool once it is converted to a function.
FREE_FORM_KEY = "input"


def arguments_object(arguments: str) -> Json:
    """The arguments as an object. Anything else is wrapped whole, so that nothing the model wrote is lost."""
    if not arguments:
        return {}
    try:
        value = json.loads(arguments, parse_constant=_refuse, parse_float=_finite)
        if arguments.count("{") + arguments.count("[") > MAX_JSON_DEPTH:
            jsontext.loads(arguments)  # Refuses what is nested too deeply.
    except (ValueError, RecursionError, KeeplineError):
        value = None
    return value if isinstance(value, dict) else {FREE_FORM_KEY: arguments}


def _refuse(number: str) -> NoReturn:
    raise ValueError(f"{number} is not a JSON number")


def _finite(number: str) -> float:
    value = float(number)
    return value if math.isfinite(value) else _refuse(number)
