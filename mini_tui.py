"""The view: a curses presentation. The screen is a function of the replica and of local state (draft, scroll, dialog).

Nothing down to `Screen` touches the terminal: text goes in, and rows come out.
To follow a prompt, start at `App._read_keys`.

Sections, each using only those above it:
    Cells, Pieces, Markdown, Transcript, Keys, Editor, Dialogs, Screen, Terminal, App, main
"""

from __future__ import annotations

import codecs
import curses
import functools
import itertools
import locale
import os
import re
import signal
import sys
import unicodedata
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from mini_proto import (
    THINKING_LEVELS,
    Disconnected,
    Failure,
    Future,
    Observer,
    Throttle,
    calls_of,
    checked,
    context_tokens,
    decode_text,
    is_stalled,
    messages_of,
    new_id,
    now_ms,
    open_private,
    printable,
    state_path,
    text_of,
)

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator

    from mini_proto import (
        Client,
        Entry,
        Event,
        InputKind,
        Json,
        LaneState,
        Loop,
        Message,
        ModelRef,
        ModelsEvent,
        Operation,
        Outcome,
        Snapshot,
        Task,
        Timer,
    )

    Span = tuple[str, int]  # Text and its style.
    Row = list[Span]
    Position = tuple[int, int, int]  # In the transcript: an item, one of its pieces, one of that piece's rows.
    Choice = tuple[str, str, Any]  # In a dialog: a label, a note, and the value that is chosen.

# --- Cells ---

# A style is at most one colour, and any attributes.
PLAIN, RED, GREEN, YELLOW, BLUE, MAGENTA, CYAN = range(7)
COLOUR, BOLD, DIM, ITALIC, UNDERLINE = 7, 8, 16, 32, 64
TAB = "    "


def visible(text: str) -> str:
    """One line that is safe to draw. All text from outside passes through here."""
    if text.isprintable():
        return text
    text = printable(text).expandtabs(len(TAB)).encode(errors="replace").decode()
    return text.replace("\n", " ").replace("\u2028", " ").replace("\u2029", " ")


@functools.lru_cache(4096)
def cells(character: str) -> int:
    if character == "\t":
        return len(TAB)
    if (
        unicodedata.category(character) in ("Mn", "Me", "Cf") and character != "\xad"
    ) or "\u1160" <= character <= "\u11ff":
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


@functools.lru_cache(1024)
def width_of(text: str) -> int:
    return len(text) if text.isascii() and "\t" not in text else sum(map(cells, text))


def row_width(row: Row) -> int:
    return sum(width_of(text) for text, _ in row)


def fit(text: str, start: int, width: int) -> int:
    """Where the longest run from `start` that fits in `width` cells ends."""
    ahead = text[start : start + width + 1]
    if ahead.isascii() and "\t" not in ahead:
        return min(len(text), start + width)
    for at in range(start, len(text)):
        if (width := width - cells(text[at])) < 0:
            return at
    return len(text)


def row_bounds(text: str, width: int, at_spaces: bool = True) -> list[tuple[int, int]]:
    """Cut a line into rows. The space at a break stays with the row before, and may hang over its edge."""
    bounds, start = [], 0
    while (end := max(fit(text, start, max(1, width)), start + 1)) < len(text):
        if at_spaces and cells(text[end]) < 2 and (space := text.rfind(" ", start, end + 1)) > start:
            end = space + 1
        if end == len(text):
            break
        bounds.append((start, end))
        start = end
    return [*bounds, (start, len(text))]


def wrap(spans: Row, width: int, at_spaces: bool = True) -> list[Row]:
    rows: list[Row] = []
    pending = spans[::-1]
    for start, end in row_bounds("".join(text for text, _ in spans), width, at_spaces):
        rows.append(row := [])
        while start < end:
            text, style = pending.pop()
            if len(text) > end - start:
                pending.append((text[end - start :], style))
            row.append((text[: end - start], style))
            start += len(text)
    return rows


def clip(row: Row, width: int) -> Row:
    if row_width(row) <= width:
        return row
    clipped = []
    for text, style in row:
        clipped.append((kept := text[: fit(text, 0, max(0, width))], style))
        if len(kept) < len(text):
            break
        width -= width_of(kept)
    return clipped


def shorten(text: str, width: int) -> str:
    return text if fit(text, 0, max(0, width)) == len(text) else text[: fit(text, 0, max(0, width - 1))] + "…"


# --- Pieces ---

PIECE_CHARACTERS = 3000  # A longer line becomes several pieces, so that no layout depends on the size of the whole.


class Piece(NamedTuple):
    """The unit of layout: about one line of source. Making one is cheap; it is laid out only when it is in view."""

    draw: Callable[[Piece, int], list[Row]]
    text: str = ""
    style: int = PLAIN
    lead: str = ""  # Before the first row; later rows are indented to match.
    lead_style: int = PLAIN
    note: str = ""  # For the `draw` function: a remark on the right, or a language.


@functools.lru_cache(1024)
def layout(piece: Piece, width: int) -> list[Row]:
    lead = piece.lead[: width // 2]
    indent = lead if lead.strip() == "│" else " " * width_of(lead)
    rows = piece.draw(piece, max(1, width - width_of(lead) - 2))
    return [clip([(" " + (indent if n else lead), piece.lead_style), *row], width) for n, row in enumerate(rows)]


def wrapped(piece: Piece, width: int) -> list[Row]:
    return wrap([(visible(piece.text), piece.style)], width)


def one_row(piece: Piece, width: int) -> list[Row]:
    note = shorten(visible(piece.note), width // 2)
    text = shorten(visible(piece.text[: 4 * width + 100]), width - width_of(note) - 2 if note else width)
    padding = " " * (width - width_of(text) - width_of(note))
    return [[(text, piece.style), (padding, PLAIN), (note, DIM)] if note else [(text, piece.style)]]


def no_rows(piece: Piece, width: int) -> list[Row]:
    return []


BLANK = Piece(wrapped)


def line_at(text: str, start: int) -> tuple[str, int]:
    """The line at `start`, or as much of it as a piece holds, and where the next begins."""
    limit = start + PIECE_CHARACTERS
    if (end := text.find("\n", start, limit)) >= 0:
        return text[start:end].removesuffix("\r"), end + 1
    end = len(text) if len(text) <= limit else text.rfind(" ", limit - 200, limit) + 1 or limit
    return text[start:end], end


def plain_pieces(text: str, style: int = PLAIN, lead: str = "", lead_style: int = PLAIN) -> Iterator[Piece]:
    start = 0
    while start < len(text):
        line, start = line_at(text, start)
        yield Piece(wrapped, line, style, lead, lead_style)
        lead = " " * len(lead)


# --- Markdown ---

INLINE = (
    r"\\(?P<escaped>[\\`*_|\[\]#~])"
    r"|(?P<ticks>`+)(?P<code>[^`].*?)(?P=ticks)(?!`)"
    r"|(?<![A-Za-z0-9/])\*\*(?P<bold>(?![\s*])(?:`[^`]*`|[^`])+?(?<![\s(])|\*[^\s*].*?\*)\*\*(?!\*)"
    r"|(?<![\w*/])\*(?P<italic>[^\s*](?:.*?[^\s*])??)\*(?![\w*])"
    r"|(?<!\w)__(?P<low_bold>[^\s_]+ [^_]*)__(?!\w)"  # One word in double underscores is likelier to be Python.
    r"|(?<!\w)_(?P<low_italic>[^\s_](?:[^_]*[^\s_])?)_(?!\w)"
    r"|~~(?P<struck>[^~]+)~~"
    r"|!?\[(?P<label>[^\[\]]+)]\((?P<url>[^\s)]+)\)"
)
EMPHASIS = {"bold": BOLD, "low_bold": BOLD, "italic": ITALIC, "low_italic": ITALIC, "struck": DIM}
KEYWORDS = (
    "and as async await break case catch class const continue def defer do done elif else enum except export extends "
    "false False fi finally fn for from func function if impl import in interface let match mut new nil None not null "
    "or package pub raise return static struct switch then throw true True try type use var void while with yield"
)
CODE_TOKEN = r"""(?P<comment>(?<!\S)(?:MARK)(?: .*|$))|(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\w+"""
COMMENT_MARKS = {"python": "#", "py": "#", "sql": "--", "lua": "--", "haskell": "--"}
FENCE = r"(?:[-*+] |\d+[.)] )?(```+|~~~+)\s*([^`]*)"  # It may open on a list marker's line.
TABLE_RULE = r"[ |:]*-[- |:]*"


def tinted(style: int, colour: int) -> int:
    return style if style & DIM else style & ~COLOUR | colour


def inline(text: str, style: int, depth: int = 0) -> Row:
    if depth > 3 or not any(mark in text for mark in "*_`[\\~"):
        return [(text, style)]
    spans: Row = []
    at = 0
    for found in re.finditer(INLINE, text):
        spans.append((text[at : found.start()], style))
        at, kind = found.end(), found.lastgroup or ""
        if kind in EMPHASIS:
            spans += inline(found[kind], style | EMPHASIS[kind], depth + 1)
        elif kind == "url":
            spans += inline(found["label"], tinted(style, BLUE) | UNDERLINE, depth + 1)
            if found["url"] != found["label"]:
                spans.append((f" ({found['url']})", DIM))
        else:
            spans.append((found[kind], tinted(style, CYAN) if kind == "code" else style))
    return [*spans, (text[at:], style)]


def prose(piece: Piece, width: int) -> list[Row]:
    return wrap(inline(visible(piece.text), piece.style), width)


def code(piece: Piece, width: int) -> list[Row]:
    """One rough rule colours every language: comments, strings, numbers and common keywords."""
    text, language, spans, at = visible(piece.text), piece.note, [], 0
    if language == "diff":
        return wrap([(text, tinted(piece.style, {"+": GREEN, "-": RED}.get(text[:1], PLAIN)))], width, at_spaces=False)
    token = CODE_TOKEN.replace("MARK", COMMENT_MARKS.get(language, "#|//"))
    for found in re.finditer(token, text) if language not in ("", "text", "markdown", "md") else ():
        word = YELLOW if found[0].isdigit() else MAGENTA if f" {found[0]} " in f" {KEYWORDS} " else PLAIN
        if style := {"comment": DIM, "string": GREEN}.get(found.lastgroup or "", word):
            spans += [(text[at : found.start()], piece.style), (found[0], tinted(piece.style, style))]
            at = found.end()
    return wrap([*spans, (text[at:], piece.style)], width, at_spaces=False)


def ruler(piece: Piece, width: int) -> list[Row]:
    return [[("─" * min(width, 40), DIM)]]


def table_cells(line: str, style: int) -> list[Row]:
    cells = re.split(r"(?<!\\)\|", line.removeprefix("|").removesuffix("|"))
    return [inline(cell.strip().replace("\\|", "|"), style) for cell in cells]


def table(piece: Piece, width: int) -> list[Row]:
    """The widest columns give way first, and their cells wrap."""
    lines = [visible(line).strip() for line in piece.text.split("\n")]
    rules = lines.pop(1).strip("|").split("|") if len(lines) > 1 and re.fullmatch(TABLE_RULE, lines[1]) else []
    to_right = {column for column, rule in enumerate(rules) if re.fullmatch(r" *-+: *", rule)}
    grid = [table_cells(line, piece.style | BOLD if rules and not n else piece.style) for n, line in enumerate(lines)]
    widths = [max(map(row_width, column)) for column in itertools.zip_longest(*grid, fillvalue=[])]
    if (room := width - 3 * (len(widths) - 1)) < 4 * len(widths):
        return [row for line in lines for row in wrap(inline(line, piece.style), width)]
    cap = next(cap for cap in range(room, 0, -1) if sum(min(cap, each) for each in widths) <= room)
    widths = [max(1, min(cap, each)) for each in widths]
    rows: list[Row] = []
    for n, line in enumerate(grid):
        for parts in itertools.zip_longest(*map(wrap, line, widths), fillvalue=[]):
            row: Row = []
            for column, part in enumerate(map(clip, parts, widths)):
                padding = (" " * (widths[column] - row_width(part)), PLAIN)
                row += [(" │ ", DIM), padding, *part] if column in to_right else [(" │ ", DIM), *part, padding]
            rows.append(row[1:])
        if rules and not n:
            rows.append([("─┼─".join("─" * each for each in widths), DIM)])
    return rows


def prose_piece(line: str, style: int) -> Piece:
    """Outside fences and tables, a line's start says what it is."""
    body = line.lstrip(" \t")
    indent = line[: len(line) - len(body)].expandtabs(len(TAB))
    marker, _, rest = body.partition(" ")
    if len(body) >= 3 and body[0] in "-*_" and body.count(body[0]) >= 3 and not body.strip(f"{body[0]} "):
        return Piece(ruler)
    if 0 < len(marker) <= 6 and not marker.strip("#"):
        return Piece(prose, rest, tinted(style, MAGENTA if len(marker) < 3 else PLAIN) | BOLD)
    if marker in ("-", "*", "+"):
        return Piece(prose, rest, style, f"{indent}• ", tinted(style, CYAN))
    if marker[-1:] in (".", ")") and marker[:-1].isdecimal() and len(marker) < 6:
        return Piece(prose, rest, style, f"{indent}{marker} ", tinted(style, CYAN))
    if body.startswith(">"):
        return Piece(prose, body.lstrip("> "), style | ITALIC, f"{indent}│ ", DIM)
    return Piece(prose, body, style, indent)


class Markdown:
    """The pieces of a text that only grows. Each update redoes the last two, and none before them."""

    def __init__(self, style: int = PLAIN) -> None:
        self._style = style
        self._pieces: list[Piece] = []
        self._states: list[tuple[int, str, str]] = [(0, "", "")]  # Before each piece: offset, open fence, language.

    def update(self, text: str) -> list[Piece]:
        del self._pieces[-2:]
        del self._states[len(self._pieces) + 1 :]
        while self._states[-1][0] < len(text):
            piece, state = self._next(text, *self._states[-1])
            blank = not piece.text and not piece.lead and piece.draw is prose
            repeated = blank and (not self._pieces or text[max(0, state[0] - 3) : state[0]] == "\n\n\n")
            self._pieces.append(Piece(no_rows) if repeated else piece)
            self._states.append(state)
        return self._pieces

    def _next(self, text: str, start: int, fence: str, language: str) -> tuple[Piece, tuple[int, str, str]]:
        line, end = line_at(text, start)
        body = line.strip() if not start or text[start - 1] == "\n" else ""  # The rest of a long line starts nothing.
        if fence and body.startswith(fence) and not body.strip(fence[0]):
            return Piece(no_rows), (end, "", "")
        if fence:
            return Piece(code, line, self._style, "  ", note=language), (end, fence, language)
        if ("```" in body or "~~~" in body) and (opening := re.fullmatch(FENCE, body)):
            follows_code = text.endswith(("```\n", "~~~\n"), 0, start)
            return BLANK if follows_code else Piece(no_rows), (end, opening[1], opening[2].lower())
        if body.startswith("|") or ("|" in body and re.fullmatch(TABLE_RULE, line_at(text, end)[0])):
            while end - start < 3 * PIECE_CHARACTERS and "|" in (below := line_at(text, end))[0]:
                end = below[1]
            return Piece(table, text[start:end].rstrip(), self._style), (end, "", "")
        return prose_piece(line, self._style) if body else Piece(prose, line.strip(), self._style), (end, "", "")


# --- Transcript ---

FOLDED_OUTPUT_LINES, FOLDED_DIFF_LINES, FOLDED_PROMPT_LINES = 5, 30, 20
STOP_REMARKS = {"length": "Cut short at the model's output limit.", "aborted": "Aborted."}
WELCOME = [BLANK, Piece(one_row, "type a request, or /help", DIM, "mini  ", CYAN | BOLD)]


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def duration(milliseconds: int) -> str:
    minutes, seconds = divmod(max(0, milliseconds) // 1000, 60)
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def round_figure(number: int) -> str:
    for size, unit in ((1_000_000, "M"), (1000, "k")):
        if number >= size:
            return f"{number / size:.{1 if number < 10 * size else 0}f}{unit}"
    return str(number)


def remark(text: str, style: int = DIM, lead: str = "") -> list[Piece]:
    return [BLANK, *plain_pieces(text, style, lead, style)]


def problem(text: str) -> list[Piece]:
    return remark(text, RED | BOLD, "✗ ")


def fold_mark(hidden: int, lead: str = TAB) -> list[Piece]:
    return [Piece(one_row, f"… {count(hidden, 'more line')} · ctrl+o", DIM, lead)] if hidden > 0 else []


def assistant_pieces(message: Message, parsers: dict[int, Markdown]) -> list[Piece]:
    """A call is drawn with its result, unless it is still arriving."""
    pieces, stop = [], message["stopReason"]
    for index, block in enumerate(message["content"]):
        if (text := block.get("text") or block.get("thinking")) and not text.isspace():
            parser = parsers.setdefault(index, Markdown(DIM | ITALIC if "thinking" in block else PLAIN))
            pieces.append(BLANK)
            pieces += parser.update(text)
            while pieces[-1].draw in (prose, no_rows) and not pieces[-1].text:
                pieces.pop()
        elif block["type"] == "toolCall" and stop == "pending":
            pieces += [BLANK, Piece(one_row, f"{block['name']} …", DIM, "○ ", DIM)]
    if stop == "error":
        pieces += problem(message.get("errorMessage", "The request failed."))
    if stop in STOP_REMARKS:
        pieces += remark(STOP_REMARKS[stop], YELLOW, "■ ")
    return pieces


def call_pieces(name: str, arguments: Json, mark: Span, note: str, unfolded: bool) -> list[Piece]:
    subject = str(arguments.get("command") or arguments.get("path") or "").strip()
    subject += f":{arguments['offset']}" if arguments.get("offset") else ""
    first, _, rest = subject.partition("\n")
    lead = f"{mark[0]} {visible(name[:30])} "
    head = Piece(one_row, f"{first} …" if rest else first, PLAIN, lead, mark[1] | BOLD, note)
    return [BLANK, head, *(plain_pieces(subject, PLAIN, "  $ ", DIM) if unfolded and name == "bash" else ())]


def output_pieces(text: str, style: int, unfolded: bool) -> list[Piece]:
    if unfolded:
        return list(plain_pieces(text, style, TAB))
    lines = text.rstrip("\n").split("\n") if text else []
    hidden = len(lines) - FOLDED_OUTPUT_LINES if len(lines) > FOLDED_OUTPUT_LINES + 1 else 0  # The mark takes a row.
    return fold_mark(hidden) + [Piece(one_row, line, style, TAB) for line in lines[hidden:]]


def diff_pieces(diff: str, unfolded: bool) -> list[Piece]:
    lines, pieces = diff.split("\n"), []
    for line in lines if unfolded else lines[:FOLDED_DIFF_LINES]:
        number, _, text = line[1:].partition(" ")
        style = {"+": GREEN, "-": RED}.get(line[:1], DIM)
        pieces.append(Piece(code, text, style, visible(f"{number:>6} {line[:1]} "), style))
    return pieces + fold_mark(len(lines) - len(pieces))


def result_pieces(result: Message, arguments: Json, unfolded: bool) -> list[Piece]:
    name, text, details, note = result["toolName"], text_of(result), result.get("details", {}), ""
    if result["isError"] and name != "bash":
        body = list(itertools.islice(plain_pieces(text, RED, TAB), None if unfolded else FOLDED_OUTPUT_LINES))
    elif result["isError"]:
        output, _, verdict = text.rpartition("\n")
        body = [*output_pieces(output, DIM, unfolded), *plain_pieces(verdict, RED, TAB)]
    elif "diff" in details:
        added, removed = (f"\n{details['diff']}".count(f"\n{sign}") for sign in "+-")
        note, body = f"+{added} -{removed}", diff_pieces(details["diff"], unfolded)
    elif name in ("read", "write"):
        note = count(details["lines"], "line") if "lines" in details else "image"
        body = output_pieces(str(arguments.get("content", text)), DIM, unfolded) if unfolded else []
    else:
        body = output_pieces(text, DIM, unfolded)
    if "repeated" in details:
        body.append(
            Piece(wrapped, "The model keeps repeating this call, and has been told. Esc stops it.", YELLOW, TAB)
        )
    return call_pieces(name, arguments, ("✗", RED) if result["isError"] else ("●", GREEN), note, unfolded) + body


def message_pieces(message: Message, earlier: Iterable[Message], unfolded: bool) -> list[Piece]:
    """`earlier` runs backwards from the message; a result finds its call there."""
    if message["role"] == "assistant":
        return assistant_pieces(message, {})
    if message["role"] == "toolResult":
        asker = next((each for each in earlier if each["role"] != "toolResult"), message)
        arguments = next((call["arguments"] for call in calls_of(asker) if call["id"] == message["toolCallId"]), {})
        return result_pieces(message, arguments, unfolded)
    text = text_of(message)
    lines = plain_pieces(text, CYAN | BOLD, "> ", CYAN | BOLD)
    shown = list(lines if unfolded else itertools.islice(lines, FOLDED_PROMPT_LINES))
    return [BLANK, *shown, *(fold_mark(max(1, text.count("\n") + 1 - len(shown)), "  ") if next(lines, None) else ())]


def entry_pieces(transcript: list[Entry], index: int, unfolded: bool) -> list[Piece]:
    entry = transcript[index]
    if entry["type"] == "message":
        earlier = (transcript[at]["message"] for at in range(index - 1, -1, -1) if "message" in transcript[at])
        return message_pieces(entry["message"], earlier, unfolded)
    heading = f"Compacted from {round_figure(entry['tokensBefore'])} tokens"
    heading += "" if unfolded else " · ctrl+o shows the summary"
    pieces, tail = remark(heading, MAGENTA, "◆ "), entry["retainedTail"]
    pieces += Markdown(DIM).update(entry["summary"]) if unfolded else []
    for at, message in enumerate(tail):
        pieces += message_pieces(message, reversed(tail[:at]), unfolded)
    return pieces


def ending_pieces(lane: LaneState) -> list[Piece]:
    """How the last operation ended, where its entries do not say."""
    result = lane.get("lastResult")
    if not result or result["tipId"] != lane["tipId"]:
        return []
    last = lane["transcript"][-1].get("message", {}) if lane["transcript"] else {}
    pieces = remark("This run was interrupted, and resumed from its journal.", DIM, "↻ ") if "resumed" in result else []
    if result["status"] == "aborted" and last.get("stopReason") != "aborted":
        pieces += remark(STOP_REMARKS["aborted"], YELLOW, "■ ")
    if "error" in result and result["error"]["message"] != last.get("errorMessage"):
        pieces += problem(result["error"]["message"])
    return pieces


class Transcript:
    """Owns the scroll position and the pieces of each entry. Its work is bounded by the height of the window.

    Its items are the welcome (-1), the entries, and last whatever is happening now. That last item becomes the next
    entry, so a position in it stays good.
    """

    def __init__(self) -> None:
        self.unfolded = False
        self.notices: list[Piece] = []
        self.anchor: Position | None = None  # Of the top row, while the reader has scrolled up.
        self._top: Position = (-1, 0, 0)
        self.cache: dict[tuple[str, bool], list[Piece]] = {}
        self._streaming: tuple[object, dict[int, Markdown]] = None, {}

    def view(self, lane: LaneState, width: int, height: int, scroll: int, now: int) -> list[Row]:
        """The rows in the window, after moving it down by `scroll`."""
        last = len(lane["transcript"])
        live = self._live_pieces(lane, now)

        def pieces(item: int) -> list[Piece]:
            return WELCOME if item < 0 else live if item == last else self._entry_pieces(lane["transcript"], item)

        def walk(start: Position, step: int, limit: int) -> list[tuple[Position, Row]]:
            items = range(min(start[0], last), last + 1 if step > 0 else -2, step)
            return list(itertools.islice(rows_from(start, items, pieces, width), limit))

        if scroll:
            start = self.anchor or self._top
            passed = walk(start, 1, scroll + 1) if scroll > 0 else walk(start, -1, -scroll)
            self.anchor = passed[-1][0] if passed else self.anchor
        found = walk(self.anchor, 1, height + 1) if self.anchor else []
        if len(found) <= height:  # The end is in view, so follow it.
            self.anchor, found = None, walk((last + 1, 0, 0), -1, height)[::-1]
        self._top = found[0][0] if found else self._top
        return [row for _, row in found[:height]]

    def _entry_pieces(self, transcript: list[Entry], index: int) -> list[Piece]:
        if (key := (transcript[index]["id"], self.unfolded)) not in self.cache:
            if len(self.cache) > 500:
                self.cache.clear()
            self.cache[key] = entry_pieces(transcript, index, self.unfolded)
        return self.cache[key]

    def _live_pieces(self, lane: LaneState, now: int) -> list[Piece]:
        if not (operation := lane["operation"]):
            return [*ending_pieces(lane), *self.notices, BLANK]
        pieces = []
        if message := operation.get("streamingMessage"):
            if self._streaming[0] is not message:
                self._streaming = message, {}
            pieces = assistant_pieces(message, self._streaming[1])
        for tool in operation["runningTools"]:
            pieces += call_pieces(
                tool["toolName"], tool["args"], ("◐", YELLOW), duration(now - tool["startedAt"]), self.unfolded
            )
            tail = text_of(tool["result"]).split("\n")[-FOLDED_OUTPUT_LINES:] if "result" in tool else []
            pieces += [Piece(one_row, line, DIM, TAB) for line in tail]
        if retry := operation.get("retry"):
            pieces += remark(retry["error"], YELLOW, "! ")
        pieces += [*self.notices, BLANK]
        return pieces


def rows_from(
    start: Position, items: range, pieces: Callable[[int], list[Piece]], width: int
) -> Iterator[tuple[Position, Row]]:
    """Going down: the rows from `start` on. Going up: those before it, nearest first."""
    down = items.step > 0
    for item in items:
        own = pieces(item)
        numbers = range(len(own))
        if item == start[0]:
            numbers = numbers[start[1] :] if down else numbers[: start[1] + 1]
        for number in numbers[:: items.step]:
            rows = layout(own[number], width)
            for n in range(len(rows))[:: items.step]:
                position = item, number, n
                if position >= start if down else position < start:
                    yield position, rows[n]


# --- Keys ---

PASTE_START, PASTE_END = "\x1b[200~", "\x1b[201~"
TOKEN = r"(?s)\x1b\[M...|\x1b\[\[.|\x1b?\x1b\[[0-?]*[ -/]*[@-~]|\x1bO[A-Za-z]|\x1b[^\x1b]?|[^\0-\x1f\x7f]+|."
UNFINISHED = r"(?s)\x1b\x1b?(\[[0-?]*[ -/]*|O|\[\[|\[M.{0,2})?"
CONTROL_KEYS = {9: "tab", 13: "enter", 27: "escape", 8: "backspace", 127: "backspace"}
KEYPAD = ["enter", "", "", "left", "right", "up", "down", "pageup", "pagedown", "home", "end", "", "delete"]
NUMBERED_KEYS = CONTROL_KEYS | dict(enumerate(KEYPAD, 57414))  # As kitty numbers them.
LETTER_KEYS = {"A": "up", "B": "down", "C": "right", "D": "left", "H": "home", "F": "end", "Z": "shift+tab"}
TILDE_KEYS = {1: "home", 7: "home", 4: "end", 8: "end", 3: "delete", 5: "pageup", 6: "pagedown"}
WHEEL = {64: "wheelup", 65: "wheeldown"}


class Key(NamedTuple):
    name: str  # "ctrl+a", "up" and so on; "text" for what is typed or pasted; empty if unknown.
    text: str = ""


def modified(name: str, modifiers: int) -> Key:
    prefix = "".join(word for bit, word in ((4, "ctrl+"), (2, "alt+"), (1, "shift+")) if (modifiers - 1) & bit)
    return Key(prefix + name if name else "")


def key_of(token: str) -> Key:
    if token[0] != "\x1b" or len(token) == 1:
        first = ord(token[0])
        if first in CONTROL_KEYS:
            return Key(CONTROL_KEYS[first])
        return Key("text", token) if first >= 32 else Key(f"ctrl+{chr(first + 96)}")
    if len(token) == 2 or token[1] == "\x1b":
        inner = key_of(token[1:])
        return Key(f"alt+{inner.text or inner.name}")
    if token.startswith("\x1b[["):  # A function key on the Linux console.
        return Key("")
    if token.startswith("\x1b[M") and len(token) == 6:  # A mouse report in the old encoding.
        return Key(WHEEL.get(ord(token[3]) - 32, ""))
    # Kitty ends a key's number with ":" and that of the same key on a Latin layout, so that Ctrl+C works on any.
    fields = [field.rpartition(":")[2][:9] for field in token[2:-1].strip("<").split(";")]
    first, modifiers, third = [*(int(field) if field.isdecimal() else 1 for field in fields), 1, 1][:3]
    if token[2] == "<":
        return Key(WHEEL.get(first, ""))
    if token[-1] == "u" or (token[-1] == "~" and first == 27):  # Kitty's and xterm's forms for a key with modifiers.
        point = first if token[-1] == "u" else third
        character = chr(point) if 32 <= point < 0xD800 and point != 127 else ""
        if character and not (modifiers - 1) & 6:
            return Key("text", character)
        return modified(NUMBERED_KEYS.get(point, character.lower()), modifiers)
    return modified(TILDE_KEYS.get(first, "") if token[-1] == "~" else LETTER_KEYS.get(token[-1], ""), modifiers)


class KeyDecoder:
    """Bytes in, keys out. A sequence may be cut anywhere; only time can tell Esc from the start of one."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._pending = ""
        self._paste: list[str] | None = None

    @property
    def wait_s(self) -> float | None:
        """If something is unfinished: how long to wait for the rest, before feeding b"" to give up on it."""
        if self._paste is not None:
            return 5
        if self._pending:
            return 0.03 if len(self._pending) <= 2 else 0.5  # It may be a key by itself, or it cannot be.
        return None

    def feed(self, data: bytes) -> list[Key]:
        text, keys, at = self._pending + self._decode(data), [], 0
        while at < len(text) or (self._paste is not None and not data):
            if self._paste is not None:
                if (end := text.find(PASTE_END, at)) < 0 and data:
                    end = max(at, len(text) - len(PASTE_END))  # The end marker may be cut in two.
                    self._paste.append(text[at:end])
                    at = end
                    break
                pasted = "".join(self._paste) + text[at : end if end >= 0 else None]
                keys.append(Key("text", pasted.replace("\r\n", "\n").replace("\r", "\n")))
                self._paste, at = None, end + len(PASTE_END) if end >= 0 else len(text)
            elif data and text[at] == "\x1b" and re.compile(UNFINISHED).fullmatch(text, at):
                break
            elif token := re.compile(TOKEN).match(text, at):
                at = token.end()
                if token[0].endswith(PASTE_START):
                    self._paste = []
                else:
                    keys.append(key_of(token[0]))
        self._pending = text[at:]
        return keys


# --- Editor ---

REACH = 2000  # Only this many characters on each side of the cursor are laid out, whatever the draft's size.
# One picture for each control character, so that columns and offsets still agree.
PICTURES = {n: 0x2400 + n for n in range(32) if n != 9} | dict.fromkeys(
    (*range(127, 160), *range(0x2028, 0x202F), *range(0x2066, 0x206A)), 0xFFFD
)


class Editor:
    """A draft, a cursor, and the drafts that were sent before."""

    def __init__(self, text: str = "") -> None:
        self.text, self.cursor = text, len(text)
        self.history: list[str] = []
        self._recalled = 0  # How far back in the history.
        self._edited: dict[int, str] = {}  # What was in the editor when it moved on, by how far back that was.
        self._cut = ""
        self._after_cut: object = None  # The text and cursor that the last cut left.
        self._width, self._top = 80, 0

    def set(self, text: str) -> None:
        self.text, self.cursor = text, len(text)

    def take(self) -> str:
        """Sending an earlier prompt brings back the draft that was set aside for it."""
        text = self.text
        if text.strip() and text not in self.history[-1:]:
            self.history.append(text)
        self.set(self._edited.get(0, "") if self._recalled else "")
        self._recalled, self._edited = 0, {}
        return text

    def insert(self, text: str) -> None:
        self.text = self.text[: self.cursor] + text + self.text[self.cursor :]
        self.cursor += len(text)

    def move(self, to: int) -> None:
        self.cursor = to

    def delete(self, to: int) -> str:
        start, end = sorted((self.cursor, to))
        deleted, self.text, self.cursor = self.text[start:end], self.text[:start] + self.text[end:], start
        return deleted

    def cut(self, to: int) -> None:
        """Cuts in a row add up."""
        earlier, backwards = self._cut if self._after_cut == (self.text, self.cursor) else "", to < self.cursor
        if deleted := self.delete(to):
            self._cut = deleted + earlier if backwards else earlier + deleted
        self._after_cut = self.text, self.cursor

    def yank(self) -> None:
        self.insert(self._cut)

    def character(self, step: int) -> int:
        """The next place left (-1) or right (1). A combining mark goes with its letter."""
        at = min(max(self.cursor + step, 0), len(self.text))
        while 0 < at < len(self.text) and not cells(self.text[at]):
            at += step
        return at

    def word(self, step: int, is_inside: Callable[[str], bool] = str.isalnum) -> int:
        at, look = self.cursor, min(step, 0)  # Going left, the character that counts is the one before.
        for inside in (False, True):
            while 0 <= at + look < len(self.text) and is_inside(self.text[at + look]) == inside:
                at += step
        return at

    def line_start(self) -> int:
        return self.text.rfind("\n", 0, self.cursor) + 1

    def line_end(self) -> int:
        return end if (end := self.text.find("\n", self.cursor)) >= 0 else len(self.text)

    def vertical(self, step: int) -> None:
        """A row up or down; past the first or last row, the history."""
        rows, here = self._rows()
        if 0 <= here + step < len(rows):
            start, end = rows[here + step]
            if self.text[end : end + 1] not in ("", "\n"):  # The end of a wrapped row is the start of the next.
                end -= 1
            self.cursor = min(fit(self.text, start, width_of(self.text[rows[here][0] : self.cursor])), end)
        elif 0 <= self._recalled - step <= len(self.history):
            self._edited[self._recalled] = self.text
            self._recalled -= step
            self.set(self._edited[self._recalled] if self._recalled in self._edited else self.history[-self._recalled])

    def _rows(self) -> tuple[list[tuple[int, int]], int]:
        """The bounds of the rows around the cursor, and which of them it is on."""
        reach = max(0, self.cursor - REACH)
        at = self.text.rfind("\n", 0, reach) + 1
        at += (reach - at) // REACH * REACH  # In a very long line, start from a place that seldom moves.
        rows = []
        for line in self.text[at : self.cursor + REACH].split("\n"):
            rows += [(at + start, at + end) for start, end in row_bounds(line, self._width)]
            at += len(line) + 1
        return rows, sum(start <= self.cursor for start, _ in rows) - 1

    def view(self, width: int, height: int, masked: bool = False) -> tuple[list[Row], tuple[int, int]]:
        """The rows in view, and the cursor's row and column among them."""
        self._width = max(1, width - 5)
        rows, here = self._rows()
        top = sum(start < self._top for start, _ in rows)
        top = max(0, here - height + 1, min(top, here, len(rows) - height))
        self._top = rows[top][0]

        def shown(start: int, end: int) -> str:
            text = self.text[start:end].translate(PICTURES).replace("\t", TAB).encode(errors="replace").decode()
            return "•" * len(text) if masked else text

        leads = (" > " if not start else "   " for start, _ in rows[top : top + height])
        view = [[(lead, CYAN | BOLD), (shown(*bounds), PLAIN)] for lead, bounds in zip(leads, rows[top:], strict=False)]
        return view, (here - top, 3 + width_of(shown(rows[here][0], self.cursor)))


EDITING_KEYS: dict[str, Callable[[Editor], object]] = {
    name: action
    for names, action in {
        "left ctrl+b": lambda e: e.move(e.character(-1)),
        "right ctrl+f": lambda e: e.move(e.character(1)),
        "alt+b alt+left ctrl+left": lambda e: e.move(e.word(-1)),
        "alt+f alt+right ctrl+right": lambda e: e.move(e.word(1)),
        "home ctrl+a": lambda e: e.move(e.line_start()),
        "end ctrl+e": lambda e: e.move(e.line_end()),
        "up ctrl+p": lambda e: e.vertical(-1),
        "down ctrl+n": lambda e: e.vertical(1),
        "backspace shift+backspace ctrl+h": lambda e: e.delete(e.character(-1)),
        "delete ctrl+d": lambda e: e.delete(e.character(1)),
        "ctrl+k": lambda e: e.cut(max(e.line_end(), e.character(1))),
        "ctrl+u": lambda e: e.cut(min(e.line_start(), e.character(-1))),
        "ctrl+w": lambda e: e.cut(e.word(-1, lambda character: not character.isspace())),
        "alt+backspace ctrl+backspace": lambda e: e.cut(e.word(-1)),
        "alt+d": lambda e: e.cut(e.word(1)),
        "ctrl+y": Editor.yank,
        "ctrl+j shift+enter": lambda e: e.insert("\n"),
    }.items()
    for name in names.split()
}


def edit(editor: Editor, key: Key) -> None:
    if key.name == "text":
        editor.insert(key.text)
    elif key.name in EDITING_KEYS:
        EDITING_KEYS[key.name](editor)


def path_completions(word: str, cwd: str) -> list[str]:
    folder, slash, start = word.rpartition("/")
    try:
        with os.scandir(os.path.join(cwd, os.path.expanduser(folder + slash))) as files:
            names = [f"{file.name}/" if file.is_dir() else file.name for file in files if file.name.startswith(start)]
    except (OSError, ValueError):
        return []
    return sorted(folder + slash + name for name in names if start or not name.startswith("."))


def completions(before: str, cwd: str) -> tuple[str, list[str]]:
    """The path at the end of `before`, and what it could become. A name may hold spaces: the longest fit counts."""
    for start in [0, *(found.end() for found in re.finditer(r"[\s\"'`(@]", before))][-8:]:
        if options := path_completions(before[start:], cwd):
            return before[start:], options
    return "", []


# --- Dialogs ---

DIALOG_CHOICES = 14  # In view at once: the thirteen ways to log in fit.


class Dialog:
    """A question in the editor's place: a list that typing filters, or with no `choices`, a line of text.

    It has an editor of its own, so nothing typed here reaches the draft or its history.
    """

    def __init__(self, title: str, choices: Callable[[str], list[Choice]] | None = None, secret: bool = False) -> None:
        self.title, self.secret = title, secret
        self.editor = Editor()
        self.answer: Future[Any] = Future()
        self._choices = choices
        self._selected = 0

    def matches(self) -> list[Choice]:
        words = self.editor.text.lower().split()
        choices = self._choices(self.editor.text.strip()) if self._choices else []
        return [choice for choice in choices if all(word in f"{choice[0]} {choice[1]}".lower() for word in words)]

    def press(self, key: Key) -> None:
        steps = {"up": -1, "ctrl+p": -1, "down": 1, "ctrl+n": 1, "tab": 1}
        matches = self.matches()
        if key.name == "enter" and not self._choices:
            self.answer.resolve(self.editor.text)
        elif key.name == "enter" and matches:
            self.answer.resolve(matches[self._selected % len(matches)][2])
        elif key.name in steps:
            self._selected += steps[key.name]
        else:
            edit(self.editor, key)
            self._selected = 0

    def rows(self, width: int, height: int) -> list[Row]:
        matches, height = self.matches(), min(height, DIALOG_CHOICES)
        selected = self._selected % max(1, len(matches))
        top = max(0, min(selected - height // 2, len(matches) - height))
        pieces = [
            Piece(one_row, label, CYAN | BOLD if n == selected else PLAIN, "› " if n == selected else "  ", CYAN, note)
            for n, (label, note, _) in enumerate(matches[top : top + height], top)
        ]
        if self._choices and not matches and height > 0:
            pieces = [Piece(one_row, "nothing matches", DIM, "  ")]
        widest = max((width_of(piece.text) + width_of(piece.note) for piece in pieces), default=0)
        return [row for piece in pieces for row in layout(piece, min(width, max(50, widest + 10)))]


def model_choices(snapshot: Snapshot, typed: str) -> list[Choice]:
    """The current model first. Any model can be named, as PROVIDER/ID, even if no list has it."""
    current, choices = snapshot["lane"]["configuration"]["model"], []
    for model in snapshot["models"]["models"]:
        ref = {"provider": model["provider"], "modelId": model["modelId"]}
        size = round_figure(model["contextWindow"])
        choices.append((f"{ref['provider']}/{ref['modelId']}", f"current · {size}" if ref == current else size, ref))
    choices.sort(key=lambda choice: (choice[0] != typed, choice[2] != current))
    provider, _, name = typed.partition("/")
    known = any(account["id"] == provider for account in snapshot["models"]["accounts"])
    if known and name and " " not in name and all(typed != label for label, _, _ in choices):
        choices.append((typed, "not listed", {"provider": provider, "modelId": name}))
    return choices


def login_choice(account: Json) -> Choice:
    way = "local server" if account["local"] else "in the browser" if account["authType"] == "oauth" else "API key"
    state = f"✓ {account.get('source', 'set up')} · " if account["configured"] else ""
    return account["name"], state + way, account


def rewind_choices(transcript: list[Entry]) -> list[Choice]:
    choices: list[Choice] = []
    for entry in reversed(transcript):
        if entry["type"] == "compaction":
            choices.append(("(before the compaction)", "", entry))
        elif entry["message"]["role"] == "user":
            choices.append((text_of(entry["message"])[:500], "", entry))
    return choices


# --- Screen ---


def status_of(operation: Operation | None, now: int) -> Span:
    if not operation:
        return "", DIM
    if operation["status"] == "aborting":
        return "aborting", YELLOW
    if retry := operation.get("retry"):
        wait = duration(retry["nextAttemptAt"] - now + 999)
        return f"retry {retry['attempt']} of {retry['maxAttempts']} in {wait} · esc aborts", YELLOW
    doing = "compacting" if operation["kind"] == "compaction" or operation.get("compacting") else "working"
    status = f"{doing} {duration(now - operation['startedAt'])} · esc aborts"
    return f"resumed · {status}" if "resumed" in operation else status, CYAN


def rule(width: int, label: Span = ("", DIM), right: str = "") -> Row:
    left = [(" ─", DIM), (f" {visible(label[0])} " if label[0] else "", label[1])]
    return [*left, ("─" * (width - 1 - row_width(left) - len(right)) + right, DIM)]


def footer(snapshot: Snapshot, context: int, width: int) -> Row:
    """In a narrow window the directory gives way first, and the model last."""
    chosen, usage = snapshot["lane"]["configuration"], snapshot["lane"]["stats"]["usage"]
    ref = chosen["model"]
    listed = (
        m for m in snapshot["models"]["models"] if (m["provider"], m["modelId"]) == (ref["provider"], ref["modelId"])
    )
    window = next((model["contextWindow"] for model in listed), 0)
    level = "thinking off" if chosen["thinkingLevel"] == "off" else chosen["thinkingLevel"]
    sent = sum(usage.get(name, 0) for name in ("input", "cacheRead", "cacheWrite"))
    facts = [
        (visible(ref["modelId"]) or "no model: /login", PLAIN),
        (f" · {visible(str(level))}   " if ref["modelId"] else "   ", DIM),
        (f"context {context / window:.0%}", YELLOW if context > 0.7 * window else DIM)
        if window
        else (f"context {round_figure(context)} tokens", DIM),
        (f"   ↑{round_figure(sent)} ↓{round_figure(usage.get('output', 0))}", DIM),
    ]
    home, cwd = os.environ.get("HOME", "").rstrip("/"), snapshot["cwd"]
    cwd = visible("~" + cwd[len(home) :] if home and f"{cwd}/".startswith(f"{home}/") else cwd)
    room = width - row_width(facts) - 5
    return [(f" {shorten(cwd[::-1], room)[::-1]}   " if room > 3 else " ", DIM), *facts]


class Screen:
    """All the local state, and the function from it and a snapshot to rows."""

    def __init__(self) -> None:
        self.transcript, self.editor = Transcript(), Editor()
        self.dialog: Dialog | None = None
        self.hint = ""  # One line above the editor, until the next key.
        self.unsent: dict[str, str] = {}  # Input that the worker has not acknowledged, by entry id.
        self.connected = False
        self.scroll = 0  # Rows to move at the next frame.
        self._context: tuple[str | None, int] = None, 0

    def compose(self, snapshot: Snapshot, width: int, height: int, now: int) -> tuple[list[Row], tuple[int, int]]:
        """Every row of the window, and where the cursor is."""
        lane, dialog = snapshot["lane"], self.dialog
        editor = dialog.editor if dialog else self.editor
        typed, (row, column) = editor.view(width, max(1, height // 3), masked=bool(dialog and dialog.secret))
        if self._context[0] != lane["tipId"]:
            self._context = lane["tipId"], context_tokens(lane["transcript"])
        below = dialog.rows(width, max(0, height - len(typed) - 6)) if dialog else []
        below += [rule(width), footer(snapshot, self._context[1], width)] if height >= 6 else []
        waiting = self._waiting(lane, width)[: max(0, height // 3 - 1)]
        room = max(0, height - len(waiting) - len(typed) - len(below) - 1)
        above = self.transcript.view(lane, width, room, self.scroll, now)
        self.scroll = 0
        label = status_of(lane["operation"], now) if self.connected else ("reconnecting", YELLOW)
        label = (f"{dialog.title} · esc cancels", BOLD) if dialog else label
        above += [[]] * (room - len(above)) + waiting
        above += [rule(width, label, " more below · pgdn ─" if self.transcript.anchor else "")] if height > 1 else []
        rest = [clip(each, width) for each in (*above[room:], *typed, *below)]
        return (above[:room] + rest)[:height], (len(above) + row, min(column, width - 1))

    def forget_layout(self) -> None:
        """For a new snapshot, which may have entries before those seen so far."""
        self.transcript.cache.clear()
        self._context = None, 0

    def _waiting(self, lane: LaneState, width: int) -> list[Row]:
        kinds = {"steer": "[steer] ", "followUp": "[follow-up] "}
        texts = [(kinds[queued["kind"]], text_of(queued["message"])) for queued in lane["queues"][:5]]
        if len(lane["queues"]) > 5:
            texts.append(("… ", f"{len(lane['queues']) - 5} more"))
        texts += [("[sending] ", text) for text in self.unsent.values() if not self.connected]
        pieces = [Piece(one_row, text[:500], DIM, lead, YELLOW) for lead, text in texts]
        if self.hint:
            pieces.append(Piece(one_row, self.hint, DIM))
        return [row for piece in pieces for row in layout(piece, width)]


# --- Terminal ---

# Bracketed paste, and the mouse for its wheel. Then two ways to ask that Shift+Enter differ from Enter.
MODES = {"on": "\x1b[?2004h\x1b[?1000h\x1b[?1006h", "off": "\x1b[?1006l\x1b[?1000l\x1b[?2004l"}
KEY_MODES = {"on": "\x1b[>5u\x1b[>4;2m", "off": "\x1b[>4m\x1b[<u"}
MID_TONES = {RED: 167, GREEN: 35, YELLOW: 172, BLUE: 32, MAGENTA: 134, CYAN: 31}  # Legible on dark and on light.


def curses_attributes(coloured: bool) -> list[int]:
    """Indexed by style: each attribute's bit doubles the table."""
    attributes = [curses.color_pair(colour) if coloured else 0 for colour in range(COLOUR + 1)]
    italic = getattr(curses, "A_ITALIC", 0)  # The ncurses of macOS has none.
    for flag in (curses.A_BOLD, curses.A_DIM, italic, curses.A_UNDERLINE):
        attributes += [attribute | flag for attribute in attributes]
    return attributes


class Terminal:
    """Owns curses and the terminal's modes."""

    def __init__(self) -> None:
        for name in ("", "C.UTF-8", "en_US.UTF-8"):  # curses needs a UTF-8 locale to measure characters.
            with suppress(locale.Error):
                locale.setlocale(locale.LC_CTYPE, name)
            if locale.nl_langinfo(locale.CODESET) == "UTF-8":
                break
        self._simple = os.environ.get("TERM", "").startswith(("vt", "linux"))
        self._window = self._start_curses()
        self._window.encoding = locale.nl_langinfo(locale.CODESET)
        self._window.idlok(True)  # Scroll the terminal, rather than redraw every row.
        curses.raw()
        curses.noecho()
        curses.nonl()
        curses.typeahead(-1)  # mini reads the input, so curses must not wait for it to be drained.
        curses.endwin()  # Until it has been left and resumed once, ncurses makes a write for every cursor movement.
        coloured = curses.has_colors() and not os.environ.get("NO_COLOR")
        if coloured:
            curses.start_color()
            try:
                curses.use_default_colors()
                for colour, tone in MID_TONES.items():
                    curses.init_pair(colour, tone if curses.COLORS >= 256 else colour, -1)
            except curses.error:
                coloured = False
        self._attributes = curses_attributes(coloured)
        self._shown: list[Row] = []
        self.retake()

    @staticmethod
    def _start_curses() -> curses.window:
        own = os.environ.get("TERM", "")
        first = "vt100" if own in ("", "dumb", "unknown") else own
        for name in (first, "xterm-256color", "xterm", "vt100"):  # Over ssh, the box may not know a new terminal.
            with suppress(curses.error):
                curses.setupterm(name, 1)
                os.environ["TERM"] = name
                window = curses.initscr()
                os.environ["TERM"] = own
                return window
        raise Failure(f"There is no terminfo entry for TERM={own}, nor for xterm. Install ncurses-base, or use -p.")

    def write(self, text: str) -> None:
        with suppress(OSError):  # The terminal may be gone.
            sys.stdout.write(text)
            sys.stdout.flush()

    def copy(self, text: str) -> None:
        """By OSC 52, which works over ssh, and by a clipboard program for terminals that lack it."""
        import base64
        import subprocess

        self.write(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\a")
        for command in (["pbcopy"], ["wl-copy"], ["xclip", "-selection", "clipboard"]):
            with suppress(OSError, subprocess.SubprocessError):
                quiet: Json = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                subprocess.run(command, input=text.encode(), timeout=2, check=True, **quiet)
                return

    def _set_modes(self, state: str) -> None:
        self.write(MODES[state] + ("" if self._simple else KEY_MODES[state]))

    def resize(self) -> None:
        """Also repaints everything at the next `draw`."""
        with suppress(OSError, curses.error):
            columns, lines = os.get_terminal_size(1)
            curses.resize_term(lines or 24, columns or 80)
        self.height, self.width = self._window.getmaxyx()
        self._window.clear()
        self._shown = []

    def draw(self, rows: list[Row], cursor: tuple[int, int]) -> None:
        window = self._window
        for y, row in enumerate(rows):
            if y < len(self._shown) and row == self._shown[y]:
                continue
            with suppress(curses.error, UnicodeError):  # curses reports the bottom right cell, having drawn it.
                window.move(y, 0)
                window.clrtoeol()
                for text, style in row:
                    window.addstr(text, self._attributes[style])
        self._shown = rows
        with suppress(curses.error):
            window.move(*cursor)
        window.refresh()

    def close(self) -> None:
        self._set_modes("off")
        with suppress(curses.error):
            curses.endwin()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Give the terminal, and the signals that its keys send, to the shell or to another program."""
        self.close()
        for_now = {signal.SIGTSTP: signal.SIG_DFL, signal.SIGINT: lambda *_: None, signal.SIGQUIT: lambda *_: None}
        handlers = {number: signal.signal(number, handler) for number, handler in for_now.items()}  # type: ignore[arg-type]
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            self.retake()

    def retake(self) -> None:
        with suppress(curses.error):
            self._window.refresh()
            curses.reset_prog_mode()
        self._set_modes("on")
        self.resize()


# --- App ---

FRAME_S = 0.04  # While a run streams. A key, or the run's end, is painted at once.
LONG_RUN_MS = 10_000
KEYS_HELP = [
    ("Enter", "send; while busy, steer. Alt+Enter: follow up afterwards"),
    ("Ctrl+J", "new line (or Shift+Enter). Ctrl+G: edit in $EDITOR"),
    ("Esc", "abort. Alt+Up: only take queued text back"),
    ("Ctrl+C", "clear the draft, abort, or exit. Ctrl+D: exit. Ctrl+Z: suspend"),
    ("Up Down", "lines, then history. Tab: complete a path. Readline keys work"),
    ("PgUp PgDn", "scroll, as does the wheel. Hold Shift to select text"),
    ("Ctrl+O", "unfold tool output"),
    ("Ctrl+L", "choose a model. Shift+Tab: thinking level"),
]


class App(Observer):
    """Joins the client, the screen and the terminal: keys become calls, and events become frames."""

    def __init__(self, loop: Loop, client: Client, terminal: Terminal) -> None:
        self.quit: Future[int] = Future()  # With the exit status.
        self.screen = Screen()
        self._loop, self._client, self._terminal = loop, client, terminal
        self._frames = Throttle(loop, FRAME_S, self._paint)
        self._decoder = KeyDecoder()
        self._key_timer: Timer | None = None
        self._clock: Timer | None = None
        self._flow: Task | None = None  # The command that owns the dialog.
        self._run_started = 0
        self._greeted = False
        client.observers.append(self)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            loop.on_signal(number, functools.partial(self.quit.resolve, 128 + number))
        loop.on_signal(signal.SIGWINCH, lambda: self._repaint_after(terminal.resize))
        loop.on_signal(signal.SIGTSTP, self.suspend)
        loop.watch(0, self._read_keys)

    @property
    def _replica(self) -> LaneState:
        return self._client.snapshot["lane"]

    # From the terminal

    def _read_keys(self) -> None:
        try:
            data = os.read(0, 1 << 16)
        except OSError:
            data = b""
        if data:
            self._decode(data)
        else:
            self.quit.resolve(0)

    def _decode(self, data: bytes) -> None:
        if self._key_timer:
            self._key_timer.cancel()
        for key in (keys := self._decoder.feed(data)):
            self._press(key)
        if self._decoder.wait_s:
            self._key_timer = self._loop.later(self._decoder.wait_s, lambda: self._decode(b""))
        if keys:
            self._frames.request(urgent=True)

    def _press(self, key: Key) -> None:
        """The tables of keys follow this class."""
        screen = self.screen
        screen.hint = ""
        if key.name in ANYWHERE_KEYS:
            ANYWHERE_KEYS[key.name](self)
        elif key.name == "ctrl+d" and not screen.editor.text and not (screen.dialog and screen.dialog.editor.text):
            self.quit.resolve(0)
        elif screen.dialog and key.name in ("escape", "ctrl+c"):
            screen.transcript.notices = []
            self._end_flow()
        elif screen.dialog:
            screen.dialog.press(key)
        elif key.name in APP_KEYS:
            APP_KEYS[key.name](self)
        else:
            edit(screen.editor, key)
            if names := self._commands_like(screen.editor.text):
                screen.hint = "  ".join(names) + ("" if screen.editor.text in COMMANDS else "   (tab completes)")

    def send(self, kind: InputKind) -> None:
        screen = self.screen
        if not screen.editor.text.strip():
            return
        text = screen.editor.take()
        screen.transcript.notices, screen.transcript.anchor = [], None
        if text.strip() in COMMANDS:
            return self.command(text.strip())
        screen.unsent[entry_id := new_id()] = text
        self.do(self._send_durably(kind, text, entry_id))

    async def _send_durably(self, kind: InputKind, text: str, entry_id: str) -> None:
        try:
            await self._client.send(kind, text, entry_id)
        except Failure:
            self._give_back([text])
            raise
        finally:
            del self.screen.unsent[entry_id]

    def escape(self) -> None:
        self.screen.transcript.notices = []
        if self._client.replica and (self._replica["operation"] or self.screen.unsent):
            self.do(self._take_queued(lambda: self._client.lane.abort()))

    def interrupt(self) -> None:
        if self.screen.editor.text:
            self.screen.editor.cursor = 0
            self.screen.editor.cut(len(self.screen.editor.text))  # Ctrl+Y brings it back.
        elif self.screen.connected and self._replica["operation"]:
            self.escape()
        else:
            self.quit.resolve(0)

    def unqueue(self) -> None:
        self.do(self._take_queued(lambda: self._client.lane.dequeue()))

    async def _take_queued(self, call: Callable[[], Awaitable[Outcome]]) -> None:
        await self._client.until_connected()
        first_connection, before = self._client.connections, self._replica["queues"]
        texts = (await self._client.command(call))["queued"]
        if not texts and self._client.connections != first_connection:  # The first answer was lost with it.
            delivered = {entry["id"] for entry in self._replica["transcript"]}
            texts = [text_of(queued["message"]) for queued in before if queued["entryId"] not in delivered]
        self._give_back(texts)

    def _give_back(self, texts: list[str]) -> None:
        if texts:
            self.screen.editor.set("\n\n".join(filter(None, [*texts, self.screen.editor.text])))

    def _commands_like(self, text: str) -> list[str]:
        return [name for name in COMMANDS if text and name.startswith(text)]

    def complete(self) -> None:
        editor = self.screen.editor
        word, options = editor.text, self._commands_like(editor.text)
        if not options and self._client.replica:
            before = editor.text[max(0, editor.cursor - 1000) : editor.cursor]
            word, options = completions(before, self._client.snapshot["cwd"])
        editor.insert(os.path.commonprefix(options)[len(word) :])  # noqa: RUF071 (by character is what is wanted)
        if len(options) > 1:
            self.screen.hint = "  ".join(option[word.rfind("/", 1) + 1 :] for option in options[:50])

    def scroll(self, rows: int = 0, pages: int = 0) -> None:
        self.screen.scroll += rows + pages * max(1, self._terminal.height - 7)

    def toggle_folding(self) -> None:
        self.screen.transcript.unfolded ^= True

    async def next_thinking_level(self) -> None:
        await self._client.until_connected()
        levels, level = [*THINKING_LEVELS, "off"], self._replica["configuration"]["thinkingLevel"]
        await self._client.command(lambda: self._client.lane.setThinkingLevel(levels[levels.index(level) + 1]))

    @contextmanager
    def _away(self) -> Iterator[None]:
        """The loop stops meanwhile, so the server is told to excuse the silence. The run goes on."""
        with self._terminal.lent():
            yield
        self._frames.request(urgent=True)

    def suspend(self) -> None:
        with self._away():
            os.kill(0, signal.SIGTSTP)

    async def edit_outside(self) -> None:
        import subprocess

        program, path = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi", state_path(f"draft-{new_id()}.md")
        try:
            with open(path, "w", encoding="utf-8", errors="replace", opener=open_private) as file:
                file.write(self.screen.editor.text)
            with self._away():
                status = subprocess.call(["/bin/sh", "-c", f'{program} "$1"', "sh", path])
            if status:
                raise Failure(f"{program} exited with status {status}, so the draft is unchanged.")
            with open(path, "rb") as saved:
                self.screen.editor.set(decode_text(saved.read(), path).replace("\r\n", "\n").removesuffix("\n"))
        finally:
            with suppress(OSError):
                os.unlink(path)

    # The nine commands

    def command(self, name: str) -> None:
        async def flow() -> None:
            try:
                if name != "/quit":  # The one that works with no connection.
                    await self._client.until_connected()
                await COMMANDS[name][1](self)
            finally:
                self.screen.dialog = None

        self._end_flow()
        self._flow = self.do(flow())

    def _end_flow(self) -> None:
        if self._flow:
            self._flow.cancel()  # Cancels its call too, which is what stops a login.
        self.screen.dialog = None

    async def _ask(self, dialog: Dialog) -> Any:
        self.screen.dialog = dialog
        self._frames.request(urgent=True)
        answer = await dialog.answer
        self.screen.dialog = None
        return answer

    async def choose_model(self, start: str = "") -> None:
        async def refresh() -> None:
            await self._client.command(lambda: self._client.models.refresh())

        dialog = Dialog(
            "model: type to filter, or PROVIDER/ID", lambda typed: model_choices(self._client.snapshot, typed)
        )
        dialog.editor.set(start)
        self.do(refresh())
        model: ModelRef = await self._ask(dialog)
        await self._client.command(lambda: self._client.lane.setModel(model))

    async def login(self) -> None:
        choices = [login_choice(account) for account in self._client.snapshot["models"]["accounts"]]
        account = await self._ask(Dialog("choose a provider", lambda typed: choices))
        self.screen.dialog = Dialog(f"logging in to {account['name']}")
        checked(await self._client.models.login(account["id"], account["authType"]))
        self.screen.transcript.notices = remark(f"{account['name']} is ready.", GREEN, "✓ ")
        models = [model for model in self._client.snapshot["models"]["models"] if model["provider"] == account["id"]]
        if len(models) > 1 or self._replica["configuration"]["model"]["provider"] != account["id"]:
            await self.choose_model(f"{account['id']}/")

    async def logout(self) -> None:
        accounts = {account["id"]: account for account in self._client.snapshot["models"]["accounts"]}
        choices = [(each["name"], "", each) for each in accounts.values() if each["stored"]]
        if not choices:
            raise Failure("No login is stored. Keys from the environment or models.json are removed there.")
        account = await self._ask(Dialog("log out of", lambda typed: choices))
        await self._client.command(lambda: self._client.models.logout(account["id"]))
        self._notice(remark(f"Logged out of {account['name']}."))

    async def compact(self) -> None:
        with suppress(Disconnected):  # The next worker carries on with it.
            outcome = await self._client.lane.compact()
            if not outcome["ok"] and self._replica.get("lastResult", {}).get("kind") != "compaction":
                checked(outcome)

    async def rewind(self) -> None:
        if self._replica["operation"]:
            raise Failure("The session is busy. Wait for it, or abort it with Esc.")
        if not (choices := rewind_choices(self._replica["transcript"])):
            raise Failure("There is no prompt to go back to.")
        entry: Entry = await self._ask(Dialog("go back to before (files stay as they are)", lambda typed: choices))
        await self._client.command(lambda: self._client.lane.navigate(entry["parentId"]))
        self._give_back([text_of(entry["message"])] if "message" in entry else [])

    async def new_session(self) -> None:
        self._client.switch_to_new_session()

    async def copy(self) -> None:
        answers = [text_of(each) for each in messages_of(self._replica["transcript"]) if each["role"] == "assistant"]
        if not (text := next(filter(None, reversed(answers)), "")):
            raise Failure("There is no answer to copy yet.")
        self._terminal.copy(text)
        self._notice(remark("The last answer was sent to the clipboard."))

    async def help(self) -> None:
        for rows in ([(name, purpose) for name, (purpose, _) in COMMANDS.items()], KEYS_HELP):
            self._notice([BLANK, *(Piece(wrapped, purpose, PLAIN, f"{name:<11}", CYAN) for name, purpose in rows)])

    async def leave(self) -> None:
        self.quit.resolve(0)

    # From the worker

    def on_snapshot(self) -> None:
        screen, transcript = self.screen, self._replica["transcript"]
        screen.connected = True
        screen.forget_layout()
        if error := self._client.snapshot["models"].get("error"):
            screen.transcript.notices = problem(error)
        if not self._greeted and "partial" not in self._client.snapshot:
            self._greeted = True
            screen.editor.history[:0] = [text_of(each) for each in messages_of(transcript) if each["role"] == "user"]
            if not error and not self._replica["configuration"]["model"]["modelId"]:
                self._notice(
                    remark("mini needs a model. Choose a hosted provider, or a server on this machine.", PLAIN)
                )
                self.command("/login")
        self._after_change()

    def on_event(self, event: Event) -> None:
        match event["type"]:
            case "run_end" if self._run_started and event["endedAt"] - self._run_started > LONG_RUN_MS:
                self._terminal.write("\a")
            case "compaction_end" if self._replica["operation"] and "error" in event:
                self._notice(problem(f"Compaction failed. {event['error']['message']}"))
            case "entry_added" if event["entry"]["type"] == "compaction":
                self.screen.transcript.anchor = None
            case "navigation_end":
                self.screen.transcript.anchor = None
        self._after_change()

    def _after_change(self) -> None:
        operation = self._replica["operation"]
        self._run_started = operation["startedAt"] if operation else 0
        if self._replica["queues"] and is_stalled(self._replica):
            self.unqueue()  # Left there, it would fire with the next prompt.
        self._frames.request(urgent=not operation)

    def on_models(self, event: ModelsEvent) -> None:
        async def reply(request: Json) -> None:
            answer = await self._ask(Dialog(request["message"], secret=request["type"] != "text"))
            self.screen.dialog = Dialog("checking")
            await self._client.models.authReply(event["requestId"], answer)

        if event["type"] == "prompt" and self.screen.dialog:
            self.do(reply(event["request"]))
        elif event["type"] == "notice" and "url" in event["notice"]:
            self._notice(remark("Open this address, which is also on the clipboard:", PLAIN))
            self._notice(remark(event["notice"]["url"], BLUE))
            self._terminal.copy(event["notice"]["url"])
            open_browser(event["notice"]["url"])
        elif event["type"] == "notice":
            self._notice(remark(event["notice"]["message"]))
        self._frames.request()

    def on_lost(self) -> None:
        self.screen.connected = False
        self._frames.request()

    # To the terminal

    def do(self, work: Coroutine[Any, Any, None]) -> Task:
        """Run a call in the background. If it fails, say why and carry on."""

        async def reporting() -> None:
            try:
                await work
            except (Failure, OSError) as error:
                self._notice(problem(str(error)))
            finally:
                self._frames.request()

        return self._loop.spawn(reporting())

    def _notice(self, pieces: list[Piece]) -> None:
        self.screen.transcript.notices = self.screen.transcript.notices[-40:] + pieces

    def _repaint_after(self, action: Callable[[], None]) -> None:
        action()
        self._frames.request(urgent=True)

    def _paint(self) -> None:
        if not self._client.replica:
            return
        terminal, now = self._terminal, now_ms()
        terminal.draw(*self.screen.compose(self._client.snapshot, terminal.width, terminal.height, now))
        if self._clock:
            self._clock.cancel()
        if operation := self._replica["operation"]:  # The clock ticks only during a run, so idle costs nothing.
            self._clock = self._loop.later(1 - (now - operation["startedAt"]) % 1000 / 1000, self._frames.request)


def open_browser(url: str) -> None:
    """Only a graphical one: the webbrowser module would start a text browser in this terminal."""
    import subprocess

    if sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        quiet: Json = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with suppress(OSError):
            subprocess.Popen(["open" if sys.platform == "darwin" else "xdg-open", url], start_new_session=True, **quiet)


COMMANDS: dict[str, tuple[str, Callable[[App], Awaitable[None]]]] = {
    "/model": ("choose a model", App.choose_model),
    "/login": ("add a provider's key, or a local server", App.login),
    "/logout": ("forget a stored login", App.logout),
    "/compact": ("summarise the older part of the conversation", App.compact),
    "/rewind": ("go back to before an earlier prompt", App.rewind),
    "/new": ("start a new session", App.new_session),
    "/copy": ("copy the last answer", App.copy),
    "/help": ("show commands and keys", App.help),
    "/quit": ("exit; a run pauses, and a running command is killed", App.leave),
}
ANYWHERE_KEYS: dict[str, Callable[[App], object]] = {
    "pageup": lambda app: app.scroll(pages=-1),
    "pagedown": lambda app: app.scroll(pages=1),
    "wheelup": lambda app: app.scroll(rows=-3),
    "wheeldown": lambda app: app.scroll(rows=3),
    "ctrl+o": App.toggle_folding,
    "ctrl+z": App.suspend,
}
APP_KEYS: dict[str, Callable[[App], object]] = {  # When no dialog is open.
    "enter": lambda app: app.send("steer"),  # On an idle lane, either kind starts a run.
    "alt+enter": lambda app: app.send("followUp"),
    "alt+up": App.unqueue,
    "escape": App.escape,
    "ctrl+c": App.interrupt,
    "tab": App.complete,
    "ctrl+l": lambda app: app.command("/model"),
    "shift+tab": lambda app: app.do(app.next_thinking_level()),
    "ctrl+g": lambda app: app.do(app.edit_outside()),
}


# --- main ---


def main(loop: Loop, client: Client, prompt: str = "") -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH, signal.SIGTSTP):
        signal.signal(number, signal.SIG_IGN)  # Until the App takes them; this also keeps curses from doing so.
    terminal = Terminal()
    app = App(loop, client, terminal)

    async def until_quit() -> None:
        await app.quit
        for _ in range(50):  # What was just sent gets a moment to become durable.
            if app.screen.unsent and app.screen.connected:
                await loop.sleep(0.02)

    try:
        loop.run(until_quit())
    finally:
        terminal.close()
        for text in filter(str.strip, (*app.screen.unsent.values(), app.screen.editor.text)):
            terminal.write(f"Not sent: {printable(text)}\n")
        if (lane := client.replica) and (lane["transcript"] or "lastResult" in lane):
            program = "mini" if os.path.basename(sys.argv[0]) == "mini" else f"python3 {sys.argv[0]}"
            terminal.write(f"To continue: {program} --continue   (or --session {client.snapshot['sessionId']})\n")
    return app.quit.result()
