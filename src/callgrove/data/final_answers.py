"""Final answers inside worked solutions."""

import re


def boxed(text: str) -> list[str]:
    """What each `\\boxed{...}` holds. One that is never closed holds nothing."""
    found, position = [], 0
    opening = re.compile(r"\\(?:boxed|fbox)\s*\{|\\boxed ([^\s${]+)")
    while start := opening.search(text, position):
        position, depth = start.end(), 1
        if start[1]:
            found.append(start[1])
            continue
        for brace in re.compile(r"\\.|[{}]", re.DOTALL).finditer(text, position):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                found.append(text[position : brace.start()].strip())
                position = brace.end()
                break
        else:
            break
    return found


def gsm8k_answer(solution: object) -> str | None:
    """The number on a solution's last line, after `####` or `A:`, without its commas."""
    last = re.search(r"(?:####|^A:)\s*(-?[\d,.]+)\s*\Z", str(solution), re.MULTILINE)
    return last[1].replace(",", "") if last else None
