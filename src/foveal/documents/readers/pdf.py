"""PDF files: the characters of each page, from PDFium, and the pages that cannot be read."""

import re
import statistics
from contextlib import closing
from itertools import islice
from typing import IO, Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from foveal.documents.limits import MAX_TEXT, TooLargeError
from foveal.documents.readers.errors import encrypted, scanned, warn_of
from foveal.documents.readers.pdf_layout import Piece, Rectangle, join_hyphenated, lay_out
from foveal.documents.readers.pdf_text import UNKNOWN, PageText, quarter_turns
from foveal.documents.readers.symbols import CHECK_BOXES
from foveal.errors import FovealError
from foveal.progress import Step

_STAMP = 120  # A page that is a picture with fewer characters than this is a stamped scan.
_BOXES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)


def read_pdf(label: str, file: IO[bytes]) -> list[str]:
    """Returns each page's text."""
    try:
        document = pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise encrypted(label) from None
        raise
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:  # Its pages hold only a plea to upgrade.
        raise FovealError(f"{label} is an XFA form; print it to a PDF from Adobe's reader")
    if document.get_formtype():
        document.init_forms()
    pages, pictures, size = list[str](), [], 0
    with Step(f"Reading {label}", len(document), "pages") as step:
        for index in range(len(document)):
            fields, boxes = _flatten(document, index)
            with closing(document[index]) as page:
                _turn_upright(page)
                with closing(page.get_textpage()) as characters:
                    text = lay_out([*PageText(characters).pieces(), *boxes], fields)
                if len(text) < _STAMP and _is_picture(page, text):
                    pictures.append(index + 1)
            pages.append(text)
            if (size := size + len(text)) > MAX_TEXT:
                raise TooLargeError(label)
            step.advance()
    _check_legible(label, pages, pictures)
    return join_hyphenated(pages)


def _flatten(document: Any, index: int) -> tuple[list[Rectangle], list[Piece]]:
    """Draws what was typed onto a page into its text. Returns the places, and the check boxes."""
    fields, boxes = [], []
    with closing(document[index]) as page:
        for number in range(raw.FPDFPage_GetAnnotCount(page)):
            annotation, rect = raw.FPDFPage_GetAnnot(page, number), raw.FS_RECTF()
            kind, flags = raw.FPDFAnnot_GetSubtype(annotation), raw.FPDFAnnot_GetFlags(annotation)
            typed = kind in (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT)
            if typed and not flags & raw.FPDF_ANNOT_FLAG_HIDDEN:
                raw.FPDFAnnot_GetRect(annotation, rect)
                low, high = sorted((rect.bottom, rect.top))
                fields.append((rect.left, low, rect.right, high))
                form = document.formenv
                if form and raw.FPDFAnnot_GetFormFieldType(form, annotation) in _BOXES:
                    box = CHECK_BOXES[bool(raw.FPDFAnnot_IsChecked(form, annotation))]
                    size = max(high - low, 1)
                    boxes.append(Piece(box, "\n", rect.left, rect.right, low + size / 5, size))
                    raw.FPDFAnnot_SetFlags(annotation, raw.FPDF_ANNOT_FLAG_HIDDEN)
            raw.FPDFPage_CloseAnnot(annotation)
        if fields:
            raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
    return fields, boxes


def _turn_upright(page: Any) -> None:
    """Rotates a page so that its text is upright.

    PDFium orders the text of a line as it is shown.
    """
    texts = islice(page.get_objects([raw.FPDF_PAGEOBJ_TEXT], max_depth=1), 200)
    if turns := [quarter_turns(text.get_matrix()) for text in texts]:
        page.set_rotation(90 * statistics.mode(turns))


def _is_picture(page: Any, text: str) -> bool:
    if not text:
        return any(page.get_objects())
    area = 0.0
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        matrix, holder = image.get_matrix(), image
        while (holder := holder.container) is not None:
            matrix = matrix.multiply(holder.get_matrix())
        area += abs(matrix.a * matrix.d - matrix.b * matrix.c)
    return bool(area > 0.6 * page.get_width() * page.get_height())


def _check_legible(label: str, pages: list[str], pictures: list[int]) -> None:
    damaged = [number for number, text in enumerate(pages, 1) if UNKNOWN in text]
    garbled = {
        n for n in damaged if 2 * pages[n - 1].count(UNKNOWN) > len("".join(pages[n - 1].split()))
    }
    legible = {number for number, text in enumerate(pages, 1) if text} - garbled
    if garbled and not legible - set(pictures):
        raise FovealError(
            f"{label} has fonts that do not say which characters they draw, so it has no text to "
            f"read; run OCR on it first, for example with ocrmypdf --force-ocr"
        )
    # A stamp is alike on every page, as the titles of slides are not.
    stamps = {re.sub(r"\d", "", pages[number - 1]) for number in legible}
    if pictures and legible <= set(pictures) and len(stamps) <= 2:
        raise scanned(label)
    warn_of(label, "pages that are pictures, whose text is not read", pictures)
    warn_of(
        label, f"pages with characters that their fonts do not name, read as {UNKNOWN}", damaged
    )
