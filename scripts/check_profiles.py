"""Compares the profiles' windows with LiteLLM's table, and exits with 1 if one is larger than its maker or Azure takes.

    python scripts/check_profiles.py model_prices_and_context_window_backup.json

The table is a file in the `litellm` wheel. Resellers set limits of their own, which are counted but are no fault.
"""

import json
import sys
from pathlib import Path

from keepline.pipeline.formats.profiles import find_profile

MAKERS = ("openai", "anthropic", "gemini", "azure", "azure_ai")
# Fine-tuned models, deployments for one government, and the first version of GPT-3.5, which Azure still lists.
SPECIAL = ("ft:", "us-gov", "azure/gpt-3.5")


def main(table: Path) -> int:
    models = json.loads(table.read_bytes())
    compared, resold, faults = 0, 0, []
    for name, row in models.items():
        window, limit = find_profile(name, "openai-chat")[0].window, row.get("max_input_tokens")
        if row.get("mode") not in ("chat", "responses") or not window or not isinstance(limit, int):
            continue
        compared += 1
        if window > limit and row["litellm_provider"] in MAKERS and not any(word in name for word in SPECIAL):
            faults.append(f"{name}: the profile has {window:,}, and the table {limit:,}")
        elif window > limit:
            resold += 1
    print(
        *faults, f"{compared} models compared; {resold} have a smaller window at a reseller or special host", sep="\n"
    )
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
