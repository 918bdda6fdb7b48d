"""Text in a legacy code page, read only where one reading alone makes sense."""

import re

from charset_normalizer import from_bytes

_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "gb18030", "big5", "cp932", "cp949"]
_UTF8_CHARACTER = re.compile("[^\x00-\x7f\ufffd]")


def decode_legacy(data: bytes) -> str | None:
    matches = list(from_bytes(data, cp_isolation=_CODE_PAGES))
    if not matches or _UTF8_CHARACTER.search(data.decode("utf-8", "ignore")):
        return None
    readings = {str(match) for match in matches if match.chaos == matches[0].chaos}
    return readings.pop() if len(readings) == 1 else None
