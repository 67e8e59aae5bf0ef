"""Text for a terminal or a log, parts of which come from a checkpoint or an argument."""

import os
import shlex
from collections.abc import Iterable


def printable(*lines: str) -> str:
    """One line for each. Controls, line breaks and invisible characters are spelled out."""
    return "\n".join(
        "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
        for line in lines
    )


class PrintableError(Exception):
    """Each argument is one line of the message, whatever it holds. In a traceback too."""

    def __str__(self) -> str:
        return printable(*map(str, self.args))


def shell_line(words: Iterable[str]) -> str:
    """A printable command from which bash or zsh takes exactly these words."""
    return " ".join(shlex.quote(w) if w.isprintable() else _ansi_c_quoted(w) for w in words)


def _ansi_c_quoted(word: str) -> str:
    plain = set(range(0x20, 0x7F)) - set(b"'\\!")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"
