"""Find what a shell command needs of the host: the programs it runs, and the files it names."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from callgrove.errors import InputError

_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".jar")
_ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)
_BEFORE_A_PROGRAM = ("exec", "env", "time", "nohup", "then", "do", "else", "if", "!", "{")


@dataclass
class Needs:
    paths: set[str] = field(default_factory=set)
    """What must be readable."""
    programs: dict[str, str] = field(default_factory=dict)
    """Where each name leads on the host's PATH."""
    called: set[str] = field(default_factory=set)
    """The programs that it runs, apart from those in its own folder."""

    def add_program(self, name: str) -> None:
        if name in self.programs or not (file := _located(name)):
            return
        # A virtual environment's `python` is a link, and is in that environment only by this path.
        file = file if _is_environment(file.parent.parent) else file.resolve()
        if file.is_relative_to("/usr") and "node_modules" not in file.parts:
            return  # Every sandbox has a system.
        self.programs[name] = str(file)
        self.paths |= {str(_installation(one)) for one in (file, file.resolve())}
        self.paths |= {name} if os.path.isabs(name) else set()
        self.paths = {path for path in self.paths if not _is_system(path)}
        with file.open("rb") as script:
            first = script.readline(256).decode(errors="replace")
        if first.startswith("#!"):
            words = [word for word in first[2:].split() if not word.startswith("-")]
            for interpreter in words[:2] if words and words[0].endswith("/env") else words[:1]:
                self.add_program(interpreter)


def needs_of(command: str, *, data: bool) -> Needs:
    """Its programs and its scripts. With `data`, also every other file or folder that it names."""
    needs = Needs()
    for word, is_program in _words(command):
        word = os.path.expanduser(re.sub(r"\$ORIGIN\b|\$\{ORIGIN\}", lambda _: os.getcwd(), word))
        if is_program and (os.path.isabs(word) or "/" not in word):
            needs.called.add(word)
            needs.add_program(word)
        path = re.sub(r"\A[-\w]+=|::.*", "", word)  # As in --config=PATH, and in pytest's ids.
        is_wanted = data or (path.endswith(_SCRIPTS) and os.path.isfile(path))
        if is_wanted and os.path.isabs(path) and os.path.exists(path) and not _is_system(path):
            needs.paths.add(os.path.normpath(path))
    return needs


def _words(command: str) -> Iterator[tuple[str, bool]]:
    """Each word, and whether it stands where a program does."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace_split, lexer.whitespace, lexer.commenters = True, " \t\r", ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise InputError(f"`{command}` cannot be read: {error}. Put it in a script.") from None
    is_first, previous = True, ""
    for word in words:
        if word and not word.strip("();|&\n"):
            is_first = True
        elif ">" not in previous:  # What it writes to is its own.
            stays_first = is_first and (word in _BEFORE_A_PROGRAM or _ASSIGNMENT.fullmatch(word))
            yield word, is_first and not stays_first
            is_first = bool(stays_first)
        previous = word


def _located(name: str) -> Path | None:
    """The file that a name runs. A shim of pyenv, asdf or mise works only beside its manager."""
    if not (found := shutil.which(name)):
        return None
    file = Path(found).absolute()
    home = file.parent.parent
    places = os.pathsep.join([str(home / "bin"), *os.get_exec_path()])
    if file.parent.name == "shims" and (
        manager := shutil.which(home.name.lstrip("."), path=places)
    ):
        asked = subprocess.run([manager, "which", file.name], capture_output=True, text=True)
        return Path(asked.stdout.strip()) if asked.returncode == 0 else None
    return file


def _installation(file: Path) -> Path:
    """The npm tree or the Python environment that a program is part of, or else its own file."""
    if "node_modules" in file.parts:
        return Path(*file.parts[: file.parts.index("node_modules") + 1])
    prefix = file.parent.parent
    is_python = file.name.startswith("python") and any(prefix.glob("lib/python3*/os.py"))
    if (is_python or _is_environment(prefix)) and not Path.cwd().is_relative_to(prefix):
        return prefix
    return file


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir()


def _is_system(path: str) -> bool:
    """Whether the sandbox has its own, which the host's must not replace."""
    parts = Path(os.path.normpath(path)).parts[1:]
    own = ("usr", "bin", "sbin", "lib", "etc", "dev", "proc", "sys")
    return parts in ((), ("tmp",)) or (parts[0] in own and "node_modules" not in parts)
