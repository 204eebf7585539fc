"""What the user is told about a slow enumeration, or about a guess that had to be made."""

import logging
from functools import cache


@cache
def say_once(message: str) -> None:
    logging.getLogger("cilref").warning("cilref: %s", message)
