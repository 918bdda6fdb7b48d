"""Taking well-known secrets out of a text before it leaves the process."""

import re

from keepline.schemas.event_texts import MARK

# Every pattern starts at a literal and bounds what it scans before it commits, so the work is linear in the text.
# The first line has their first characters, and makes the search three times as fast.
_SECRETS = re.compile(
    r"""(?=[-:_AaPpSsegx]) (?:
      (?P<url>://[^\s:/@]{0,256}:) [^\s/]{1,256} (?=@)
    | -----BEGIN\ [A-Z ]{0,30}PRIVATE\ KEY----- (?:[\w\s+/=:,\\]|-(?!----))*+ (?:-----END\ [A-Z ]{0,30}KEY-----)?
    | (?P<header>(?i:authorization)["']?:\ ?["']?(?i:bearer|basic|token)\ ) [\w.~+/=-]++
    | (?P<quoted>(?i:password|passwd|secret|secret_?(?:access_?)?key|api[_-]?key|_token)["']?\ ?[:=]\ ?(?P<quote>["']))
      (?:\\.|(?!(?P=quote))[^\\\n]){1,1024}+ (?=(?P=quote))
    | (?P<variable>(?:PASSWORD|PASSWD|SECRET|SECRET_(?:ACCESS_)?KEY|API_KEY|_TOKEN)=) [^\s"'$\\][^\s"'\\]*+
    | \b (?: sk-[\w-]{20,}+ | gh[pousr]_\w{30,}+ | github_pat_\w{30,}+ | xox[abprs]-[\w-]{10,}+
           | (?:AKIA|ASIA)[A-Z0-9]{16}\b | AIza[\w-]{35} | SU[A-Z2-7]{56}\b )
    | (?<![\w-]) eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]++
    )""",
    re.VERBOSE,
)


def redact_secrets(text: str) -> str:
    """`text` without common secrets: passwords in URLs and assignments, private keys, and well-known API keys."""
    return _SECRETS.sub(lambda m: (m["url"] or m["header"] or m["quoted"] or m["variable"] or "") + MARK, text)
