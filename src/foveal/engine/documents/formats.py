"""The text of PDF, HTML and DOCX files, through the libraries of the `documents` extra."""

import codecs
import io
import re
import textwrap
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, BinaryIO

from foveal.engine.documents.limits import MAX_TEXT, NoTextError, TooLargeError
from foveal.errors import FovealError

_SCANNED = "it is probably scanned; run OCR on it first, for example with ocrmypdf"
_UNSEEN = ("script", "style", "template", "svg", "noscript")


@contextmanager
def _reading(label: str, kind: str) -> Iterator[None]:
    try:
        yield
    except FovealError:
        raise
    except ImportError as error:
        raise FovealError(
            f"reading {label} as {kind} needs {error.name}: pip install 'foveal[documents]'"
        ) from None
    except Exception as error:  # The parsers' errors share no base.
        detail = textwrap.shorten(str(error), 200) or type(error).__name__
        raise FovealError(f"{label} is a damaged {kind} file: {detail}") from error


def pdf_text(label: str, file: BinaryIO) -> str:
    with _reading(label, "PDF"):
        import pypdfium2 as pdfium

        try:
            document = pdfium.PdfDocument(file)
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise FovealError(f"{label} is encrypted; save a copy without a password") from None
            raise
        pages, pictures, size = [], [], 0
        with closing(document):
            for number, page in enumerate(document, 1):
                with closing(page), closing(page.get_textpage()) as content:
                    text = content.get_text_bounded().strip()
                    if not text and any(page.get_objects()):
                        pictures.append(str(number))
                # PDFium puts these where a hyphen ends a line.
                pages.append(re.sub("[\x02\ufffe]", "-", text))
                if (size := size + len(text)) > MAX_TEXT:
                    raise TooLargeError(label)
    if pictures and not size:
        raise FovealError(f"{label} has pictures but no text, so {_SCANNED}")
    if pictures:
        which = textwrap.shorten(", ".join(pictures), 60, placeholder=" ...")
        warnings.warn(f"{label} has pages with pictures but no text: {which}", stacklevel=1)
    return "\n\n".join(filter(None, pages))


def docx_text(label: str, file: BinaryIO) -> str:
    with _reading(label, "DOCX or ZIP"), zipfile.ZipFile(file) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
        if not any(part.filename.startswith("word/") for part in parts):
            raise NoTextError(
                f"{label} is a ZIP archive, or an Office file other than DOCX; "
                f"unpack it, or export it as PDF or text"
            )
        if sum(part.file_size for part in parts) > MAX_TEXT:
            raise TooLargeError(label)
    with _reading(label, "DOCX"):
        import mammoth

        unread = mammoth.images.img_element(lambda image: {})
        html = mammoth.convert_to_html(
            file, convert_image=unread, include_embedded_style_map=False
        ).value
    text = html_text(label, html)
    if "<img" in html and not text:
        raise FovealError(f"{label} has pictures but no text, so {_SCANNED}")
    return text


def old_office_error(label: str, file: BinaryIO) -> FovealError:
    """For Microsoft's compound files, which also wrap an encrypted DOCX."""
    name, before = "EncryptedPackage".encode("utf-16-le"), b""
    while block := file.read(io.DEFAULT_BUFFER_SIZE << 7):
        if name in before + block:
            return FovealError(f"{label} is encrypted; save a copy without a password")
        before = block[-len(name) :]
    return FovealError(f"{label} is in an old Office format; save it as DOCX or PDF")


def declared_encoding(data: bytes) -> str | None:
    """That of a page's <meta> tag, as browsers take it."""
    match = re.search(rb"<meta[^>]{0,200}charset\s*=\s*[\"']?([\w-]+)", data[:8192], re.IGNORECASE)
    with suppress(LookupError, ValueError):
        name = codecs.lookup(match[1].decode() if match else "").name
        b"    ".decode(name)
        wider = {
            "iso8859-1": "cp1252",
            "ascii": "cp1252",
            "gb2312": "gb18030",
            "shift_jis": "cp932",
        }
        return None if name.startswith("utf") else wider.get(name, name)
    return None


def html_text(label: str, html: str) -> str:
    """As Markdown, which keeps headings, lists and tables in few tokens."""
    with _reading(label, "HTML"), warnings.catch_warnings():
        import lxml  # noqa: F401 (so that its absence is named)
        from bs4 import BeautifulSoup, UnusualUsageWarning
        from markdownify import MarkdownConverter

        warnings.simplefilter("ignore", UnusualUsageWarning)
        soup: Any = BeautifulSoup(html, "lxml")
        for tag in soup(_UNSEEN):
            tag.extract()
        for tag in soup("img"):
            tag.replace_with(tag.get("alt", ""))
        if soup.title:
            soup.title.name = "p"
        converter = MarkdownConverter(
            heading_style="atx",
            strip=["a"],
            escape_asterisks=False,
            escape_underscores=False,
            table_infer_header=True,
        )
        try:
            return converter.convert_soup(soup).strip()
        except RecursionError:  # Unclosed tags can nest thousands deep.
            return str(soup.get_text("\n", strip=True))
