"""Find the answer in a reply."""

import re
from collections.abc import Collection


def final_answer(text: str) -> str:
    """What the last `<answer>` tags hold, or else the last line."""
    tagged = text.rpartition("</answer>")[0].rpartition("<answer>")
    return (tagged[2] if tagged[1] else text.strip().rpartition("\n")[2]).strip()


def chosen(text: str, choices: Collection[str]) -> str | None:
    """The one choice that the answer names, in any case. Naming several is choosing none."""
    answer = final_answer(text)
    named = [one for one in choices if re.search(rf"(?i)(?<!\w){re.escape(one)}(?!\w)", answer)]
    # "move left" also holds "left".
    named = [
        one for one in named if not any(one != other and one in other.split() for other in named)
    ]
    return named[0] if len(named) == 1 else None


def code_in(text: str) -> str:
    """The last fenced block, or else all of it."""
    pieces = re.split(r"(?m)^[ \t]*```[^`\n]*$\n?", text)
    return pieces[-2 if len(pieces) % 2 else -1] if len(pieces) > 1 else text
