"""Follow a simple Dockerfile in bubblewrap, with the host's programs in place of its base image."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from callgrove.envs.worlds.terminal import copy_in
from callgrove.errors import InputError
from callgrove.util.sandbox import is_inside
from callgrove.util.shell import Shell

_SECONDS = 600.0
_WITH_NO_EFFECT = ("FROM", "CMD", "ENTRYPOINT", "EXPOSE", "LABEL", "VOLUME", "HEALTHCHECK")
INSTEAD = "Install Docker or Podman, or give the built files in rollout.prepared."


async def follow(file: Path, shell: Shell, *, is_built: bool) -> None:
    """If its files are there already, only its folder and its variables are taken from it."""
    await shell.set({}, "/")
    if not is_built:
        stages = sum(word == "FROM" for word, _ in _instructions(file))
        if stages > 1 or file.with_name(".dockerignore").exists():
            raise InputError(f"{file} has several stages, or a .dockerignore. {INSTEAD}")
        await copy_in(shell, file.parent, context := f"{shell.scratch}/context")
    for word, rest in _instructions(file):
        if word == "WORKDIR":
            await shell.set({}, (await _expanded(shell, rest))[0])
        elif word in ("ENV", "ARG"):
            is_old_form = word == "ENV" and "=" not in rest.split()[0]
            name, value = (*rest.split(maxsplit=1), "")[:2]
            pairs = await _expanded(shell, f'{name}="{value}"' if is_old_form else rest)
            await shell.set(dict(pair.split("=", 1) for pair in pairs if "=" in pair))
        elif not is_built and word not in _WITH_NO_EFFECT:
            ran = await shell.run(await _command(word, rest, context, shell), _SECONDS)
            if ran.status != 0:
                raise InputError(
                    f"In {file}, `{word} {rest:.200}` failed without Docker. {INSTEAD} "
                    f"{ran.output[-1000:]}"
                )
    await shell.run(f"rm -rf {shell.scratch}/context", _SECONDS)


def _instructions(file: Path) -> Iterator[tuple[str, str]]:
    text = re.sub(r"(?m)^\s*#.*\n?", "", file.read_text(encoding="utf-8-sig"))
    for line in re.sub(r"\\[ \t]*\n", "", text).splitlines():
        if len(words := line.split(maxsplit=1)) == 2:
            yield words[0].upper(), words[1].strip()


async def _expanded(shell: Shell, words: str) -> list[str]:
    """Docker quotes words and expands variables as a shell does."""
    return (await shell.run(f"set -f; printf '%s\\0' {words}", _SECONDS)).output.split("\0")[:-1]


async def _command(word: str, rest: str, context: str, shell: Shell) -> str:
    """`false` for whatever would not be done just as Docker does it."""
    listed = json.loads(rest) if re.fullmatch(r'\[\s*".*"\s*\]', rest) else None
    if word == "RUN" and "<<" not in rest:
        return shlex.join(listed) if listed else rest
    if word == "USER" and rest == "root":
        return "true"
    is_copy = word == "COPY" or (word == "ADD" and not re.search(r"\.t(ar|[gbx]z)|://|\*", rest))
    if not is_copy or "<<" in rest:
        return "false"
    words = await _expanded(shell, " ".join(map(json.dumps, listed)) if listed else rest)
    if len(words) < 2 or any(one.startswith("--") for one in words):
        return "false"
    *sources, target = words
    sources = [source.lstrip("/") or "." for source in sources]
    if not all(map(is_inside, sources)):
        return "false"
    globs = (re.sub(r"[^\w*?/.-]", lambda found: f"\\{found[0]}", one) for one in sources)
    patterns = " ".join(f"{context}/{one}" for one in globs)
    place = shlex.quote(target)
    folder = place if target.endswith("/") else f'"$(dirname {place})"'
    return (
        f'set -e; for one in {patterns}; do if [ -d "$one" ]; then mkdir -p {place}; '
        f'cp -a "$one"/. {place}; else mkdir -p {folder}; cp -a "$one" {place}; fi; done'
    )
