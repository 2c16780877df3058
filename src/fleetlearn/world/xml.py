"""Streaming users' XML files, with errors that name the cause."""

from collections.abc import Callable
from pathlib import Path
from xml.parsers import expat

from fleetlearn.content import CutShortError, encoding, head, pieces
from fleetlearn.errors import InputError

MAX_TOKEN_BYTES = 8_000_000
_CUT_SHORT = {
    expat.errors.codes[error]
    for error in (
        expat.errors.XML_ERROR_NO_ELEMENTS,
        expat.errors.XML_ERROR_UNCLOSED_TOKEN,
        expat.errors.XML_ERROR_PARTIAL_CHAR,
    )
}


class NotXmlError(InputError):
    """The file breaks XML's rules."""


class UnclosedError(NotXmlError, CutShortError):
    """It keeps them as far as it goes."""


class Document:
    """A parser that expands no entities and holds no huge tag. Set its handlers, and feed it the file's pieces."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Windows saves UTF-16 under a declaration that still says UTF-8.
        self.parser = expat.ParserCreate("UTF-16" if encoding(head(path)) == "utf-16" else None)
        self.parser.StartDoctypeDeclHandler = self._doctype
        self.fed_bytes = 0
        self.lines_elsewhere = 0
        """Those that were read without the parser."""

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.parser.CurrentLineNumber + self.lines_elsewhere}"

    def feed(self, piece: bytes, is_last: bool = False) -> None:
        if not self.fed_bytes:
            self.lines_elsewhere += piece.count(b"\n") - piece.lstrip().count(b"\n")
            piece = piece.lstrip()
        self.fed_bytes += len(piece)
        try:
            self.parser.Parse(piece, is_last)
        except expat.ExpatError as error:
            raise (UnclosedError if error.code in _CUT_SHORT else NotXmlError)(
                f"{self.place}: this is not complete XML ({expat.errors.messages[error.code]}). "
                "Give the file as it was first written."
            ) from error
        except (LookupError, ValueError) as error:
            raise NotXmlError(f"{self.path} declares an encoding that cannot be read. Save it as UTF-8.") from error
        if self.fed_bytes - self.parser.CurrentByteIndex > MAX_TOKEN_BYTES:
            raise InputError(f"{self.place}: a tag or comment is over {MAX_TOKEN_BYTES // 10**6} MB long. Remove it.")

    def _doctype(self, _name: str, _system: str | None, _public: str | None, has_declarations: int) -> None:
        if has_declarations:
            raise InputError(f"{self.path} declares XML entities or defaults, which are not read. Remove its DOCTYPE.")


def root_name(path: Path) -> str:
    return first_element(path)[0]


def first_element(path: Path, wanted: str | None = None) -> tuple[str, dict[str, str]]:
    """The name and attributes of the first element, or of the first so named. Both are empty if there is none."""
    found: list[tuple[str, dict[str, str]]] = []
    document = Document(path)

    def note(name: str, attributes: dict[str, str]) -> None:
        if wanted in (None, name):
            found.append((name, attributes))
            document.parser.StartElementHandler = None

    document.parser.StartElementHandler = note
    for piece in pieces(path):
        document.feed(piece)
        if found:
            return found[0]
    document.feed(b"", is_last=True)
    return found[0] if found else ("", {})


def check_whole(path: Path) -> None:
    visit_elements(path, None)


def visit_elements(path: Path, handler: Callable[[str, dict[str, str]], None] | None) -> None:
    """Parse the whole file, and call `handler` with each element's name and attributes."""
    document = Document(path)
    document.parser.StartElementHandler = handler
    for piece in pieces(path):
        document.feed(piece)
    document.feed(b"", is_last=True)
