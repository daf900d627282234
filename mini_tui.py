"""The terminal: a presentation that a person looks at.

It owns nothing of the session. It holds a replica of the lane, which `Client` keeps true, and two things happen to it:

    a key     ->  App      ->  a call to the worker
    an event  ->  Painter  ->  Screen.compose(replica, local state)  ->  rows  ->  Terminal.draw

The two meet only in the worker. Enter does not put a prompt on the screen; the `entry_added` that comes back does. So
a second terminal needs no code of its own, and neither does a crash: whatever the replica holds is what is drawn. The
local state is only what no one else should see: the draft, the scroll position, a dialog and some notices.

The lesson is The app, Standing in, Commands, The screen and The transcript.
The appendices are Markdown, The editor, Completion, Drafts, Keys, Dialogs, Cells and The terminal.
"""

from __future__ import annotations

import codecs
import curses
import fcntl
import functools
import heapq
import itertools
import locale
import os
import re
import signal
import sys
import time
import unicodedata
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, NamedTuple, TypeVar

from mini_proto import (
    THINKING_LEVELS,
    Account,
    AssistantMessage,
    ChangedFile,
    Client,
    CompactionEntry,
    Disconnected,
    Entry,
    Event,
    Failure,
    Future,
    InputKind,
    Json,
    LaneState,
    LoginPrompt,
    Loop,
    Message,
    ModelRef,
    ModelsEvent,
    Observer,
    Operation,
    Outcome,
    RunningTool,
    ShellResult,
    Signal,
    Snapshot,
    Task,
    Throttle,
    Timer,
    ToolCall,
    ToolResultMessage,
    calls_of,
    check_state_folder,
    checked,
    context_tokens,
    decode_text,
    explain,
    is_prompt,
    is_stalled,
    messages_of,
    new_id,
    now_ms,
    open_private,
    printable,
    state_path,
    text_of,
)

T = TypeVar("T")

# --- The app ---
# `App` turns keys into calls, and `Painter` turns events into frames. A call is never waited for where the key is read:
# it runs as a task in the `Background`, so that typing goes on while the worker is slow, or dead. Until the worker has
# made an input durable, the `Outbox` answers for it.

FRAME_S = 0.04  # While a run streams. A key, or the run's end, is painted at once.
LONG_RUN_MS = 10_000  # The bell rings after one.
LAST_MOMENT_S = 1  # On the way out, for what was just sent to become durable.
WHEEL_ROWS = 3
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


class Ending(NamedTuple):
    status: int
    sees_run_out: bool = False  # Stay attached with no screen, if there is a run to keep going.


def main(loop: Loop, client: Client, prompt: str = "") -> int:
    for number in (*ENDING_SIGNALS, signal.SIGHUP, signal.SIGWINCH, signal.SIGTSTP):
        signal.signal(number, signal.SIG_IGN)  # Until the app takes them. This also keeps curses from doing so.
    app = App(loop, client, Terminal(loop))
    staying = False
    try:
        ending = loop.run(app.run(prompt))
        staying = ending.sees_run_out and (app.outbox.is_busy or has_work(client))
    finally:
        app.close(staying)
    if staying and fork_away():
        loop.run(StandIn(loop, client, app.outbox, app.drafts).run())
    return ending.status


class App(Observer):
    """Puts the parts together, and gives each key to the one that it is meant for."""

    def __init__(self, loop: Loop, client: Client, terminal: Terminal) -> None:
        self.ending: Future[Ending] = Future()
        self.screen = Screen()
        self.outbox = Outbox(client, self.screen.editor)
        self.drafts = Drafts(loop, self.outbox.undelivered, self.on_notice)
        self.painter = Painter(loop, client, terminal, self.screen, self.outbox)
        self.background: Background = Background(loop, self.screen.notices, self._after_task)
        self.dialogs: Dialogs = Dialogs(self.screen, self.background, self.painter)
        self.commands: Commands = Commands(
            loop, client, terminal, self.screen, self.outbox, self.dialogs, self.background, self.ending
        )
        self.completer: Completer = Completer(loop, client, self.screen, self.dialogs)
        self._loop = loop
        self._client = client
        self._terminal = terminal

    async def run(self, prompt: str) -> Ending:
        self._client.observers += [self, self.painter, self.commands]
        for number in ENDING_SIGNALS:
            self._loop.on_signal(number, functools.partial(self.ending.resolve, Ending(128 + number)))
        self._loop.on_signal(signal.SIGHUP, self.hang_up)
        self._loop.on_signal(signal.SIGWINCH, self.painter.resize)
        self._loop.on_signal(signal.SIGTSTP, self.suspend)
        self._terminal.listen(self.press, self.hang_up)
        if prompt.strip():
            self.background.start(self.outbox.send_if_model(prompt))
        self.background.start(self._greet())
        ending = await self.ending
        if self._client.connected:
            settling = self._loop.spawn(self.outbox.settle())
            await self._loop.settles(settling.finished, within=LAST_MOMENT_S)
        return ending

    def close(self, staying: bool) -> None:
        """Give the terminal back, and leave whatever will not be sent to the next terminal here."""
        self.dialogs.cancel()
        for observer in (self, self.painter, self.commands):
            self._client.observers.remove(observer)
        draft = self.outbox.undelivered()
        if staying:  # Then what was sent will still arrive.
            draft = self.screen.editor.unsent()
        self.drafts.leave(draft)
        self.screen.editor.clear()
        self._terminal.close()
        self._terminal.write(parting_words(self._client, draft, staying))

    async def _greet(self) -> None:
        await self._client.until_connected()
        snapshot = self._client.snapshot
        self.screen.editor.history[:0] = earlier_input(snapshot["lane"]["transcript"])
        draft = self.drafts.recover()
        if draft:
            self.screen.editor.give_back(Draft(draft))
            self.screen.notices.add(remark("An earlier terminal here left this draft. Ctrl+C clears it."))
        if not has_model(snapshot) and "error" not in snapshot["models"]:
            advice = "mini needs a model. Choose a hosted provider, or a server on this machine."
            self.screen.notices.add(remark(advice, PLAIN))
            self.commands.start("/login")

    def press(self, key: Key) -> None:
        screen = self.screen
        screen.hint = ""
        if key.name in ANYWHERE_KEYS:
            ANYWHERE_KEYS[key.name](self)
        elif key.name == "ctrl+d" and not screen.editor.text and not screen.focus.text:
            self.quit()
        elif screen.dialog:
            self.dialogs.press(key)
        elif key.name in APP_KEYS:
            APP_KEYS[key.name](self)
        else:
            screen.editor.press(key)
            screen.hint = command_hint(screen.editor.text)
        self.painter.request(urgent=True)
        self.drafts.save_soon()

    def _after_task(self) -> None:
        self.painter.request(urgent=True)
        self.drafts.save_soon(urgent=True)  # A prompt that has arrived must not come back as a draft.

    def submit(self, kind: InputKind) -> None:
        """Enter: the draft is a command for the shell, one for mini, or else a prompt."""
        editor = self.screen.editor
        if editor.text.strip() in ("", "!"):
            return
        self.screen.notices.clear()
        self.screen.transcript.follow()
        name, argument = split_command(editor.text)
        objection = name and objection_to(name, argument)
        if objection:
            self.screen.notices.add(problem(objection))
        elif name:
            editor.take()
            self.commands.start(name, argument)
        elif editor.is_shell:
            self.background.start(self.outbox.run_in_shell(editor.take()))
        else:
            self.background.start(self.outbox.send(kind, editor.take()))

    def escape(self) -> None:
        closes_help = help_notice() in self.screen.notices  # It can hide a run, which must not be aborted unseen.
        self.screen.notices.clear()
        if not closes_help:
            self.abort()

    def abort(self) -> None:
        lane = self._client.replica
        if lane and (lane["operation"] or self.outbox.unsent):
            self.background.start(self.outbox.take_back(self._client.lane.abort))

    def unqueue(self) -> None:
        self.background.start(self.outbox.take_back(self._client.lane.dequeue))

    def interrupt(self) -> None:
        """Ctrl+C stops the nearest thing: the draft, or else the run, or else mini."""
        if self.screen.editor.text:
            self.screen.editor.cut_all()
        elif self._client.connected and self._client.snapshot["lane"]["operation"]:
            self.screen.notices.clear()
            self.abort()
        else:
            self.quit()

    def quit(self) -> None:
        self.ending.resolve(Ending(0))

    def hang_up(self) -> None:
        self.ending.resolve(Ending(128 + signal.SIGHUP, sees_run_out=True))

    def suspend(self) -> None:
        self.drafts.save()  # No timer runs in a stopped process.
        with self._terminal.lent():
            os.kill(0, signal.SIGTSTP)
        self.painter.request(urgent=True)

    async def edit_outside(self) -> None:
        """What the program saved is kept however it ends, and even if mini does not live to see it."""
        program = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        editor = self.screen.editor
        was_shell = editor.is_shell
        with self.drafts.lent(editor.text) as path:
            editor.set("")  # Queued input may come back meanwhile, and must not be overwritten.
            try:
                await self._terminal.run(program, path)
            finally:
                editor.give_back(Draft(read_draft(path), was_shell))

    def on_snapshot(self) -> None:
        models = self._client.snapshot["models"]
        if "error" in models:
            self.screen.notices.add(problem(models["error"]))
        self._rescue_queue()

    def on_event(self, event: Event) -> None:
        within_run = self._client.snapshot["lane"]["operation"] is not None
        if event["type"] == "compaction_end" and within_run and "error" in event:
            self.screen.notices.add(problem(f"Compaction failed. {event['error']['message']}"))
        self._rescue_queue()

    def on_notice(self, message: str) -> None:
        self.screen.notices.add(warning(message))
        self.painter.request()

    def _rescue_queue(self) -> None:
        """Input that was queued behind a failed run would otherwise fire with the next prompt, however much later."""
        lane = self._client.snapshot["lane"]
        if lane["queues"] and is_stalled(lane):
            self.unqueue()


ANYWHERE_KEYS: dict[str, Callable[[App], object]] = {
    "pageup": lambda app: app.screen.transcript.scroll(pages=-1),
    "pagedown": lambda app: app.screen.transcript.scroll(pages=1),
    "wheelup": lambda app: app.screen.transcript.scroll(rows=-WHEEL_ROWS),
    "wheeldown": lambda app: app.screen.transcript.scroll(rows=WHEEL_ROWS),
    "ctrl+o": lambda app: app.screen.transcript.toggle_folding(),
    "ctrl+z": App.suspend,
}
APP_KEYS: dict[str, Callable[[App], object]] = {  # When no dialog is open. Any other key is the editor's.
    "enter": lambda app: app.submit("steer"),  # On an idle lane, either kind starts a run.
    "alt+enter": lambda app: app.submit("followUp"),
    "alt+up": App.unqueue,
    "escape": App.escape,
    "ctrl+c": App.interrupt,
    "tab": lambda app: app.completer.complete(),
    "ctrl+l": lambda app: app.commands.start("/model"),
    "shift+tab": lambda app: app.background.start(app.commands.next_thinking_level()),
    "ctrl+g": lambda app: app.dialogs.start(app.edit_outside()),
}


class Outbox:
    """Owns input from Enter until the worker has it. What the worker refuses, or hands back, returns to the editor."""

    def __init__(self, client: Client, editor: Editor) -> None:
        self.unsent: dict[str, str] = {}  # By entry id.
        self._client = client
        self._editor = editor
        self._calls = 0  # In flight, in either direction.
        self._call_ended = Signal()

    async def send(self, kind: InputKind, draft: Draft) -> None:
        with self._answering_for(draft) as entry_id:
            await self._client.send(kind, draft.text, entry_id)

    async def run_in_shell(self, draft: Draft) -> None:
        command = draft.text.removeprefix("!").strip()
        with self._answering_for(draft) as entry_id:
            await self._client.command(lambda: self._client.lane.shell(command, entry_id))

    async def send_if_model(self, prompt: str) -> None:
        """For the command line's prompt. With no model, it waits in the editor."""
        with self._answering_for(Draft(prompt)) as entry_id:
            await self._client.until_connected()
            if has_model(self._client.snapshot):
                await self._client.send("followUp", prompt, entry_id)
            else:
                self._editor.give_back(Draft(prompt))

    @contextmanager
    def _answering_for(self, draft: Draft) -> Iterator[str]:
        """Gives the entry's id. It is chosen here, so that input that is sent again after a crash enters only once."""
        entry_id = new_id()
        self.unsent[entry_id] = draft.text
        with self._in_flight():
            try:
                yield entry_id
            except Failure:
                self._editor.give_back(draft)
                raise
            finally:
                del self.unsent[entry_id]

    async def take_back(self, call: Callable[[], Awaitable[Outcome]]) -> None:
        """Make a call that empties the queue, and return its texts to the editor."""
        with self._in_flight():
            await self._client.until_connected()
            connections_before = self._client.connections
            queue_before = self._client.snapshot["lane"]["queues"]
            texts = (await self._client.command(call))["queued"]
            if not texts and self._client.connections > connections_before:
                # The first answer was lost with its connection, and the repeated call found the queue empty.
                delivered = {entry["id"] for entry in self._client.snapshot["lane"]["transcript"]}
                texts = [text_of(queued["message"]) for queued in queue_before if queued["entryId"] not in delivered]
            self._editor.give_back(Draft(paragraphs(texts)))

    @property
    def is_busy(self) -> bool:
        return self._calls > 0

    async def settle(self) -> None:
        while self.is_busy:
            await self._call_ended.wait()

    def undelivered(self) -> str:
        """All that the user has written and the worker does not have."""
        return paragraphs([*self.unsent.values(), self._editor.unsent()])

    @contextmanager
    def _in_flight(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._call_ended.fire()


class Painter(Observer):
    """Owns the timing of frames. It does not ask what an event changed: any change is a reason to compose again."""

    def __init__(self, loop: Loop, client: Client, terminal: Terminal, screen: Screen, outbox: Outbox) -> None:
        self._loop = loop
        self._client = client
        self._terminal = terminal
        self._screen = screen
        self._outbox = outbox
        self._frames = Throttle(loop, FRAME_S, self._paint)
        self._tick: Timer | None = None
        self._lost = False
        self._watched: Operation | None = None  # The operation as of the last change, to time it at its end.

    def request(self, urgent: bool = False) -> None:
        self._frames.request(urgent)

    def resize(self) -> None:
        self._terminal.resize()
        self.request(urgent=True)

    def on_snapshot(self) -> None:
        self._lost = False
        self._screen.forget_layout()
        self._on_change()

    def on_event(self, event: Event) -> None:
        match event["type"]:
            case "run_end" if self._watched and event["endedAt"] - self._watched["startedAt"] > LONG_RUN_MS:
                self._terminal.write("\a")
            case "entry_added" if event["entry"]["type"] == "compaction":
                self._screen.transcript.follow()  # The place that a reader held is gone.
            case "navigation_end":
                self._screen.transcript.follow()
        self._on_change()

    def on_models(self, event: ModelsEvent) -> None:
        self.request()

    def on_lost(self) -> None:
        self._lost = True
        self.request()

    def _on_change(self) -> None:
        self._watched = self._client.snapshot["lane"]["operation"]
        self.request(urgent=not self._watched)

    def _paint(self) -> None:
        if not self._client.replica or not self._terminal.is_ours:
            return
        now = now_ms()
        stranded = list(self._outbox.unsent.values()) if self._lost else None
        width, height = self._terminal.size()
        self._terminal.draw(self._screen.compose(self._client.snapshot, width, height, now, stranded))
        if self._tick:
            self._tick.cancel()
        if self._watched:  # The clock ticks only during an operation, so an idle terminal costs nothing.
            into_second_ms = (now - self._watched["startedAt"]) % 1000
            self._tick = self._loop.later(1 - into_second_ms / 1000, self.request)


class Background:
    """Runs whatever has to wait. If that fails, the user is told why, and mini carries on."""

    def __init__(self, loop: Loop, notices: Notices, on_done: Callable[[], None]) -> None:
        self._loop = loop
        self._notices = notices
        self._on_done = on_done

    def start(self, work: Coroutine[Any, Any, object]) -> Task:
        return self._loop.spawn(self._report_on(work))

    async def _report_on(self, work: Awaitable[object]) -> None:
        try:
            await work
        except OSError as error:
            self._notices.add(problem(str(error)))
        except Exception as error:
            self._notices.add(problem(explain(error)))
        finally:
            self._on_done()


def has_model(snapshot: Snapshot) -> bool:
    return bool(snapshot["lane"]["configuration"]["model"]["modelId"])


def earlier_input(transcript: list[Entry]) -> list[Draft]:
    drafts: list[Draft] = []
    if transcript and transcript[0]["type"] == "compaction":
        drafts += map(Draft, transcript[0].get("prompts", ()))
    for message in messages_of(transcript):
        if message["role"] == "user" and "shell" in message:
            drafts.append(Draft(f"!{message['shell']['command']}", is_shell=True))
        elif message["role"] == "user":
            drafts.append(Draft(text_of(message)))
    return drafts


def parting_words(client: Client, draft: str, staying: bool) -> str:
    """What is left in the shell's scrollback."""
    parts = []
    lane = client.replica
    if lane:
        parts.append(last_answer(lane).strip("\n"))
    if draft.strip():
        parts.append(f"Not sent: {draft}")
    if lane and (staying or lane["transcript"] or "lastResult" in lane):
        lead = "To continue"
        if staying:
            lead = "The run goes on. To come back"
        elif has_work(client):
            lead = "The run is not finished. To continue"
        parts.append(f"{lead}: {own_command()} --session {client.snapshot['sessionId']}")
    return "\n".join(f"{printable(part)}\n" for part in parts if part)


def own_command() -> str:
    """How to start this same mini again, with the same sessions."""
    import shlex

    command = f"python3 {shlex.quote(sys.argv[0])}"
    if os.path.basename(sys.argv[0]) == "mini":
        command = "mini"
    if os.environ.get("MINI_HOME"):
        return f"MINI_HOME={shlex.quote(state_path())} {command}"
    return command


# --- Standing in ---
# A worker ends with its last presentation, so a dropped ssh connection would stop the run. That rule is worth keeping,
# because under it no process is ever left working for nobody. Instead it is the presentation that stays: it gives up
# its screen, and remains attached for as long as it is needed. `/detach` is a hangup on purpose.


class StandIn(Observer):
    """A presentation with no screen. It takes nothing back from the queue, since nobody would see it."""

    def __init__(self, loop: Loop, client: Client, outbox: Outbox, drafts: Drafts) -> None:
        self._loop = loop
        self._client = client
        self._outbox = outbox
        self._drafts = drafts
        self._needless: Future[None] = Future()

    async def run(self) -> None:
        dismissed: Future[None] = Future()
        for number in ENDING_SIGNALS:
            self._loop.on_signal(number, lambda: dismissed.resolve(None))
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)
        self._client.options["screen"] = False  # For when it has to attach again.
        self._loop.spawn(self._await_relief())
        self._loop.spawn(self._see_out(dismissed))
        try:
            await dismissed
        finally:
            self._drafts.leave(self._outbox.undelivered())

    async def _await_relief(self) -> None:
        """The server answers once a terminal with a screen is attached."""
        await self._client.insist(self._client.sessions.standIn)
        self._needless.resolve(None)

    async def _see_out(self, dismissed: Future[None]) -> None:
        await self._outbox.settle()  # Until then, an idle lane may be about to start a run.
        self._client.observers.append(self)
        self.on_snapshot()
        await self._needless
        dismissed.resolve(None)

    def on_snapshot(self) -> None:
        if not has_work(self._client):
            self._needless.resolve(None)

    def on_event(self, event: Event) -> None:
        self.on_snapshot()


def has_work(client: Client) -> bool:
    """Whether an operation is open, or queued input is about to start one."""
    lane = client.replica
    if not lane:
        return False
    if lane["operation"]:
        return True
    return bool(lane["queues"]) and not is_stalled(lane)


def fork_away() -> bool:
    """True in a child that no terminal can reach. The parent is free to exit, which gives the shell back."""
    if os.fork():
        return False
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (STDIN, STDOUT, STDERR):
        os.dup2(null, fd)
    os.close(null)
    return True


# --- Commands ---
# A command is a coroutine, so one that asks three questions reads from top to bottom: each `await` of a dialog pauses
# it until Enter. Esc cancels the coroutine, and with it any call that it was waiting on. That is all that stops a
# login. None of them changes the screen's copy of the session; each makes a call, and the change comes back as events.


class Dialogs:
    """Owns the command that is running, of which there is one at a time, and the dialog that it has open."""

    def __init__(self, screen: Screen, background: Background, painter: Painter) -> None:
        self._screen = screen
        self._background = background
        self._painter = painter
        self._running: Task | None = None

    def start(self, command: Coroutine[Any, Any, None]) -> None:
        self.cancel()
        self._running = self._background.start(self._close_after(command))

    def cancel(self) -> None:
        if self._running:
            self._running.cancel()

    def show(self, dialog: Dialog[Any] | None) -> None:
        self._screen.dialog = dialog
        self._painter.request(urgent=True)

    async def ask(self, dialog: Dialog[T]) -> T:
        self.show(dialog)
        answer = await dialog.answer
        self.show(None)
        return answer

    def press(self, key: Key) -> None:
        if key.name in ("escape", "ctrl+c"):
            self._screen.notices.clear()
            self.cancel()
        elif self._screen.dialog:
            self._screen.dialog.press(key)

    async def _close_after(self, command: Awaitable[None]) -> None:
        try:
            await command
        finally:
            self.show(None)


class Commands(Observer):
    """What the words in `COMMANDS` do. It keeps no state."""

    def __init__(
        self,
        loop: Loop,
        client: Client,
        terminal: Terminal,
        screen: Screen,
        outbox: Outbox,
        dialogs: Dialogs,
        background: Background,
        ending: Future[Ending],
    ) -> None:
        self._loop = loop
        self._client = client
        self._terminal = terminal
        self._screen = screen
        self._notices = screen.notices
        self._outbox = outbox
        self._dialogs = dialogs
        self._background = background
        self._ending = ending

    @property
    def _lane(self) -> LaneState:
        return self._client.snapshot["lane"]

    def start(self, name: str, argument: str = "") -> None:
        self._dialogs.start(self._run(COMMANDS[name], argument))

    async def _run(self, command: Command, argument: str) -> None:
        if command.needs_session:
            await self._client.until_connected()
        if argument:
            await command.run(self, argument)
        else:
            await command.run(self)

    async def model(self, typed: str = "") -> None:
        model = named_model(typed) or await self._ask_for_model(typed)
        await self._client.command(lambda: self._client.lane.setModel(model))

    async def _ask_for_model(self, typed: str) -> ModelRef:
        title = "model: type to filter, or PROVIDER/ID"
        menu = Menu(title, lambda typed: model_choices(self._client.snapshot, typed))
        menu.editor.set(typed)
        self._background.start(self._client.command(self._client.models.refresh))
        return await self._dialogs.ask(menu)

    async def next_thinking_level(self) -> None:
        await self._client.until_connected()
        position = THINKING_LEVELS.index(self._lane["configuration"]["thinkingLevel"])
        level = THINKING_LEVELS[(position + 1) % len(THINKING_LEVELS)]
        await self._client.command(lambda: self._client.lane.setThinkingLevel(level))

    async def login(self) -> None:
        choices = [login_choice(account) for account in self._client.snapshot["models"]["accounts"]]
        account = await self._dialogs.ask(menu_of("choose a provider", choices))
        self._dialogs.show(Dialog(f"logging in to {account['name']}"))
        checked(await self._client.models.login(account["id"], account["authType"]))  # Its questions: see `on_models`.
        self._notices.clear()
        self._notices.add(success(f"{account['name']} is ready."))
        models = [model for model in self._client.snapshot["models"]["models"] if model["provider"] == account["id"]]
        if len(models) > 1 or self._lane["configuration"]["model"]["provider"] != account["id"]:
            await self.model(f"{account['id']}/")

    def on_models(self, event: ModelsEvent) -> None:
        if event["type"] == "prompt" and self._screen.dialog:
            self._background.start(self._answer_login(event))
        elif event["type"] == "notice":
            notice = event["notice"]
            if notice["type"] == "auth_url":
                self._open_login_page(notice["url"])
            else:
                self._notices.add(remark(notice["message"]))

    async def _answer_login(self, prompt: LoginPrompt) -> None:
        question = prompt["request"]
        answer = await self._dialogs.ask(TextDialog(question["message"], secret=question["type"] != "text"))
        self._dialogs.show(Dialog("checking"))
        await self._client.models.authReply(prompt["requestId"], answer)

    def _open_login_page(self, url: str) -> None:
        self._notices.add(remark("Open this address, which is also on the clipboard:", PLAIN) + remark(url, BLUE))
        self._terminal.copy(url)
        open_browser(url)

    async def logout(self) -> None:
        by_provider = {account["id"]: account for account in self._client.snapshot["models"]["accounts"]}
        choices = [Choice(account["name"], "", account) for account in by_provider.values() if account["stored"]]
        if not choices:
            raise Failure("No login is stored. To remove another key, unset its variable or edit models.json.")
        account = await self._dialogs.ask(menu_of("log out of", choices))
        await self._client.command(lambda: self._client.models.logout(account["id"]))
        self._notices.add(remark(f"Logged out of {account['name']}."))

    async def compact(self) -> None:
        result_before = self._lane.get("lastResult")
        with suppress(Disconnected):  # The next worker carries on with it.
            outcome = await self._client.lane.compact()
            if self._lane.get("lastResult") == result_before:  # Had it begun, the transcript would say how it ended.
                checked(outcome)

    async def rewind(self) -> None:
        if self._lane["operation"]:
            raise Failure("The session is busy. Wait for it, or abort it with Esc.")
        branch = await self._client.whole_branch()
        choices = rewind_choices(branch)
        if not choices:
            raise Failure("There is no prompt to go back to.")
        index, prompt = await self._dialogs.ask(menu_of("go back to before which prompt?", choices))
        changes = changes_in(branch[index:])
        restore = await self._ask_to_restore(changes)
        if self._lane["tipId"] != branch[-1]["id"]:  # More would be undone than the user was asked about.
            raise Failure("The session has moved on meanwhile, so nothing was undone. Try /rewind again.")
        parent_id = branch[index]["parentId"]
        outcome = await self._client.command(lambda: self._client.lane.navigate(parent_id, restore))
        self._screen.editor.give_back(Draft(prompt))
        self._notices.add(rewind_report(changes, outcome, self._client.snapshot["cwd"]))

    async def _ask_to_restore(self, changes: list[ChangedFile]) -> bool:
        undoable = (change["path"] for change in changes if change["undoable"])
        names = names_from(self._client.snapshot["cwd"], undoable)
        if not names:
            return False
        choices = [
            Choice(f"put {count(len(names), 'file')} back", file_list(names), True),
            Choice("keep the files as they are", "", False),
        ]
        return await self._dialogs.ask(menu_of("undo the edits too? commands are not undone", choices))

    async def new(self) -> None:
        await self._outbox.settle()  # What is on its way may start a run.
        if has_work(self._client):
            others = await self._client.insist(self._client.sessions.others)
            if not others:
                raise Failure("/new would pause this run. Wait for it, abort it with Esc, or /detach from it.")
        self._client.switch_to_new_session()

    async def copy(self) -> None:
        answer = last_answer(self._lane)
        if not answer:
            raise Failure("There is no answer to copy yet.")
        self._terminal.copy(answer)
        self._notices.add(remark("The last answer was sent to the clipboard."))

    async def log(self) -> None:
        branch = await self._client.whole_branch()
        if not branch:
            raise Failure("There is nothing to show yet.")
        text = await self._loop.in_thread(lambda: printable(branch_as_markdown(branch)))
        await self._terminal.run(pager(), piped=text)

    async def help(self) -> None:
        self._notices.add(help_notice())

    async def detach(self) -> None:
        self._ending.resolve(Ending(0, sees_run_out=True))

    async def quit(self) -> None:
        self._ending.resolve(Ending(0))


class Command(NamedTuple):
    run: Callable[..., Awaitable[None]]
    purpose: str
    takes_argument: bool = False
    needs_session: bool = True


COMMANDS = {
    "/model": Command(
        Commands.model, "choose a model (or Ctrl+L), or name one: /model PROVIDER/ID", takes_argument=True
    ),
    "/login": Command(Commands.login, "add a provider's key, or a local server"),
    "/logout": Command(Commands.logout, "forget a stored login"),
    "/compact": Command(Commands.compact, "summarise the older part of the conversation"),
    "/rewind": Command(Commands.rewind, "go back to before an earlier prompt, and put the files back"),
    "/new": Command(Commands.new, "start a new session"),
    "/copy": Command(Commands.copy, "copy the last answer"),
    "/log": Command(Commands.log, "read, search and copy the whole conversation in $PAGER"),
    "/help": Command(Commands.help, "show commands and keys"),
    "/detach": Command(Commands.detach, "exit, and let the run go on", needs_session=False),
    "/quit": Command(Commands.quit, "exit; a run pauses, and a running command is stopped", needs_session=False),
}
KEYS_HELP = {  # With the commands, these fill a terminal of 80 by 24.
    "Enter": "send; while busy, steer. Alt+Enter: follow up afterwards",
    "Ctrl+J": "new line (or Shift+Enter). Ctrl+G: $EDITOR. Up, Down: history",
    "Esc": "close this help, or else abort. Alt+Up: take queued text back",
    "Ctrl+C": "clear the draft, abort, or exit. Ctrl+D: exit. Ctrl+Z: suspend",
    "Tab": "complete a command, path or file name. Shift+Tab: thinking level",
    "PgUp PgDn": "scroll, as does the wheel. Hold Shift to select text",
    "Ctrl+O": "unfold commands, their output, diffs and long prompts",
}
COMMAND_WORD = r"/(?:[^\W\d][^\s/.]*)?(?!\S)"  # With a second slash or a dot, it is a path.


def pager() -> str:
    import shutil

    return os.environ.get("PAGER") or ("less" if shutil.which("less") else "more")


def split_command(text: str) -> tuple[str, str]:
    """The `/word` that a text starts with, and the rest. Both are empty if the text is a prompt."""
    found = re.match(COMMAND_WORD, text)
    if not found:
        return "", ""
    name = found[0]
    if name not in COMMANDS and name != "/" and os.path.lexists(name):  # As in "/tmp is full".
        return "", ""
    return name, text[found.end() :].strip()


def objection_to(name: str, argument: str) -> str:
    way_round = "To send it to the model, start it with a space."
    if name not in COMMANDS:
        return f"There is no command {name[:40]}; /help lists them. {way_round}"
    if argument and name == "/login":
        return "/login takes nothing after it. Type it alone, and it will ask for the key."
    if argument and not COMMANDS[name].takes_argument:
        return f"{name} takes nothing after it. {way_round}"
    return ""


def commands_like(text: str) -> list[str]:
    return [name for name in COMMANDS if text and name.startswith(text)]


def command_hint(text: str) -> str:
    names = "  ".join(commands_like(text))
    if names and text not in COMMANDS:
        return f"{names}   (tab completes)"
    return names


def help_notice() -> list[Piece]:
    purposes = {name: command.purpose for name, command in COMMANDS.items() if name != "/help"}
    purposes["!COMMAND"] = "run it in the shell; the model sees it with your next prompt"
    return help_pieces(purposes) + help_pieces(KEYS_HELP)


def help_pieces(purposes: dict[str, str]) -> list[Piece]:
    return [BLANK, *(Piece(wrapped, purpose, PLAIN, f"{name:<11}", CYAN) for name, purpose in purposes.items())]


def changes_in(entries: list[Entry]) -> list[ChangedFile]:
    return [entry["changed"] for entry in entries if entry["type"] == "message" and "changed" in entry]


def rewind_report(changes: list[ChangedFile], outcome: Outcome, cwd: str) -> list[Piece]:
    """Every file that the undone turns changed is in one of its lists."""
    changed = names_from(cwd, (change["path"] for change in changes))
    too_old = names_from(cwd, (change["path"] for change in changes if not change["undoable"]))
    restored = names_from(cwd, outcome.get("restored", ()))
    left = names_from(cwd, outcome.get("left", ())) - too_old
    kept = changed - restored - left - too_old
    pieces = remark("Went back. What commands did is not undone.")
    if restored:
        pieces += success(f"Put back: {file_list(restored)}")
    if kept:
        pieces += remark(f"Kept as they are: {file_list(kept)}")
    if left:
        pieces += warning(f"Left alone, being changed since or not writable: {file_list(left)}")
    if too_old:
        pieces += warning(f"Changes by an older mini cannot be undone: {file_list(too_old)}")
    return pieces


def names_from(cwd: str, paths: Iterable[str]) -> set[str]:
    """One name for each file: relative if it is inside the directory."""
    return {os.path.normpath(os.path.join(cwd, path)).removeprefix(f"{cwd}/") for path in paths}


def file_list(names: set[str]) -> str:
    return ", ".join(sorted(names))


def last_answer(lane: LaneState) -> str:
    for message in messages_before(lane["transcript"], len(lane["transcript"])):
        if message["role"] == "assistant" and text_of(message).strip():
            return text_of(message)
    return ""


# --- The screen ---
# A frame is a value: a list of rows, each a list of texts with their styles. `Screen.compose` makes one from a snapshot
# and the local state, with no terminal and no clock, so a test can read the screen as plain data. From the top, it has
# the transcript, what is waiting to be sent, a rule with the status, the editor, a dialog's choices, and the footer.

# A style is at most one colour, and any of the attributes.
PLAIN, RED, GREEN, YELLOW, BLUE, MAGENTA, CYAN = range(7)
COLOUR_BITS = 7
BOLD = 8
DIM = 16
ITALIC = 32
UNDERLINE = 64

Span = tuple[str, int]  # Text and its style.
Row = list[Span]

FOOTER_MIN_HEIGHT = 6
QUEUE_ROWS = 5
QUEUE_LABELS = {"steer": "[steer] ", "followUp": "[follow-up] "}
MAX_NOTICES = 8
CROWDED_CONTEXT = 0.7


class View(NamedTuple):
    """Rows, and the place of the cursor among them."""

    rows: list[Row]
    y: int
    x: int


class Screen:
    """Holds all the local state, and the function from it and a snapshot to a frame."""

    def __init__(self) -> None:
        self.notices = Notices()
        self.transcript: Transcript = Transcript(self.notices)
        self.editor = Editor()
        self.dialog: Dialog[Any] | None = None
        self.hint = ""  # One row above the editor, until the next key.
        self._context_at: dict[str | None, int] = {}  # Its size in tokens, at the one tip that it was counted for.

    @property
    def focus(self) -> Editor:
        """The editor that keys go to."""
        if self.dialog:
            return self.dialog.editor
        return self.editor

    def compose(self, snapshot: Snapshot, width: int, height: int, now: int, stranded: list[str] | None = None) -> View:
        """`stranded` is None while there is a connection. Otherwise it is the input that waits for one."""
        lane = snapshot["lane"]
        typed = self.focus.view(width, max(1, height // 3))
        above = self._waiting(lane, stranded or [], width)[: max(0, height // 3 - 1)]
        below = []
        if self.dialog:
            below += self.dialog.rows(width, max(0, height - len(typed.rows) - FOOTER_MIN_HEIGHT))
        if height >= FOOTER_MIN_HEIGHT:
            below += [rule(width), footer(snapshot, self._context(lane), width)]

        # The transcript gets whatever room is left.
        room = max(0, height - len(above) - 1 - len(typed.rows) - len(below))
        rows = self.transcript.view(lane, width, room, now)
        rows += [[]] * (room - len(rows))
        if height > 1:
            label = self._label(lane, now, connected=stranded is None)
            above.append(rule(width, label, self.transcript.is_scrolled))
        rows += [clip(row, width) for row in (*above, *typed.rows, *below)]
        return View(rows[:height], room + len(above) + typed.y, min(typed.x, width - 1))

    def forget_layout(self) -> None:
        """For a new snapshot, which may have entries before those seen so far."""
        self.transcript.forget_layout()
        self._context_at = {}

    def _context(self, lane: LaneState) -> int:
        """Where a model reports no usage, counting takes a walk through the whole transcript."""
        if lane["tipId"] not in self._context_at:
            self._context_at = {lane["tipId"]: context_tokens(lane["transcript"])}
        return self._context_at[lane["tipId"]]

    def _label(self, lane: LaneState, now: int, connected: bool) -> Span:
        if self.dialog:
            return f"{self.dialog.title} · esc cancels", BOLD
        if not connected:
            return "reconnecting", YELLOW
        if lane["operation"]:
            return status_of(lane["operation"], now)
        if self.editor.is_shell:
            return "enter runs this in the shell", YELLOW
        if self.editor.text.startswith("!"):
            return "enter sends this to the model; to run it, type the ! again", YELLOW
        return "", DIM

    def _waiting(self, lane: LaneState, stranded: list[str], width: int) -> list[Row]:
        queue = lane["queues"]
        labelled = [(QUEUE_LABELS[queued["kind"]], text_of(queued["message"])) for queued in queue[:QUEUE_ROWS]]
        if len(queue) > QUEUE_ROWS:
            labelled.append(("… ", f"{len(queue) - QUEUE_ROWS} more"))
        labelled += [("[sending] ", text) for text in stranded]
        if self.dialog and self.editor.text:
            labelled.append(("[draft] ", self.editor.text))
        if self.hint:
            labelled.append(("", self.hint))
        return rows_of((Piece(one_row, text[:500], DIM, label, YELLOW) for label, text in labelled), width)


class Notices:
    """Owns what this terminal has been told, which is no part of the session. It is shown under the transcript."""

    def __init__(self) -> None:
        self._notices: list[list[Piece]] = []

    def add(self, notice: list[Piece]) -> None:
        """One that is said again, as after each reconnection, is shown once."""
        others = [other for other in self._notices if other != notice]
        self._notices = [*others, notice][-MAX_NOTICES:]

    def clear(self) -> None:
        self._notices = []

    def __contains__(self, notice: list[Piece]) -> bool:
        return notice in self._notices

    def pieces(self) -> list[Piece]:
        return [piece for notice in self._notices for piece in notice]


def status_of(operation: Operation, now: int) -> Span:
    if operation["status"] == "aborting":
        return "aborting", YELLOW
    if "retry" in operation:
        retry = operation["retry"]
        wait = duration(retry["nextAttemptAt"] - now + 999)  # Rounded up.
        return f"retry {retry['attempt']} of {retry['maxAttempts']} in {wait} · esc aborts", YELLOW
    doing = "working"
    if operation["kind"] == "compaction" or operation.get("compacting"):
        doing = "compacting"
    elif operation["kind"] == "shell":
        doing = "running"
    if "resumed" in operation:
        doing = f"resumed · {doing}"
    return f"{doing} {duration(now - operation['startedAt'])} · esc aborts", CYAN


def rule(width: int, label: Span = ("", DIM), more_below: bool = False) -> Row:
    text, style = label
    row = [(" ─", DIM)]
    if text:
        row.append((f" {visible(text)} ", style))
    end = " more below · pgdn ─" if more_below else ""
    length = width - 1 - row_width(row) - len(end)
    return [*row, ("─" * length + end, DIM)]


def footer(snapshot: Snapshot, context: int, width: int) -> Row:
    """In a narrow window the directory gives way first, and then the facts from the right."""
    facts = [*model_facts(snapshot), context_fact(snapshot, context), *usage_facts(snapshot["lane"])]
    while len(facts) > 1 and row_width(facts) > width - 2:
        facts.pop()
    room = width - row_width(facts) - 5
    if room <= 3:
        return [(" ", DIM), *facts]
    directory = visible(from_home(snapshot["cwd"]))
    its_end = shorten(directory[::-1], room)[::-1]
    return [(f" {its_end}   ", DIM), *facts]


def model_facts(snapshot: Snapshot) -> Row:
    if not has_model(snapshot):
        return [("no model: /login", PLAIN)]
    configuration = snapshot["lane"]["configuration"]
    level = configuration["thinkingLevel"]
    if level == "off":
        level = "thinking off"
    return [(visible(configuration["model"]["modelId"]), PLAIN), (f" · {visible(level)}", DIM)]


def context_fact(snapshot: Snapshot, context: int) -> Span:
    chosen = snapshot["lane"]["configuration"]["model"]
    for model in snapshot["models"]["models"]:
        if model["modelId"] == chosen["modelId"] and model["provider"] == chosen["provider"] and model["contextWindow"]:
            share = context / model["contextWindow"]
            style = YELLOW if share > CROWDED_CONTEXT else DIM
            return f"   context {share:.0%}", style
    return f"   context {round_figure(context)} tokens", DIM


def usage_facts(lane: LaneState) -> Row:
    usage = lane["stats"]["usage"]
    sent = usage["input"] + usage["cacheRead"] + usage["cacheWrite"]
    facts = []
    if "cost" in usage:
        facts.append(dollars(usage["cost"]))
    if usage["cacheRead"] > 0:
        facts.append(f"cached {usage['cacheRead'] / sent:.0%}")
    facts.append(f"↑{round_figure(sent)} ↓{round_figure(usage['output'])}")
    return [(f"   {fact}", DIM) for fact in facts]


def from_home(path: str) -> str:
    home = os.environ.get("HOME", "").rstrip("/")
    if home and f"{path}/".startswith(f"{home}/"):
        return "~" + path.removeprefix(home)
    return path


# --- The transcript ---
# A keystroke must cost the same after two thousand turns as after two, so nothing here ever lays out the whole
# conversation. An entry becomes a list of *pieces*, each about one line of source and cheap to make. A piece becomes
# rows only when it is in view. There is no row number to scroll to, since that would need the height of all that is
# above: a place in the transcript is an item, a piece and a row, and the view walks from there until it is full.

PIECE_CHARACTERS = 3000  # A longer line becomes several pieces, so that no layout depends on the size of the whole.
CACHED_ENTRIES = 500
FOLDED_OUTPUT_LINES = 5
FOLDED_SHELL_LINES = 20  # The user ran it in order to read this.
FOLDED_DIFF_LINES = 30
FOLDED_COMMAND_ROWS = 5
PROMPT_END_LINES = 8  # A long prompt shows this much of its start, and of its end,
PROMPT_END_CHARACTERS = 600  # or this much, whichever is less.
INDENT = "    "
STOP_REMARKS = {"length": "Cut short at the model's output limit.", "aborted": "Aborted."}
DIFF_COLOURS = {"+": GREEN, "-": RED}
SHELL = "!"  # In the place of a tool's name, for a command of the user's own.
RUNNING: Span = ("◐", YELLOW)
SUCCEEDED: Span = ("●", GREEN)
FAILED: Span = ("✗", RED)

Position = tuple[int, int, int]  # An item, one of its pieces, and one of that piece's rows.
Placed = tuple[Position, Row]
WELCOME_ITEM = -1


class Piece(NamedTuple):
    """The unit of layout. It is immutable, so its rows can be cached by its value."""

    draw: Callable[[Piece, int], list[Row]]  # Given the width that is left beside the lead.
    text: str = ""
    style: int = PLAIN
    lead: str = ""  # Before the first row. Later rows are indented to match.
    lead_style: int = PLAIN
    note: str = ""  # For `draw`: a remark on the right, or a language.


class Transcript:
    """Owns the scroll position, and the pieces of the entries that have been in view.

    Its items are the welcome, the entries, and last whatever is happening now. That last item becomes the next entry,
    so a position in it stays good.
    """

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._unfolded = False
        self._anchor: Position | None = None  # Of the top row, while the reader has scrolled up.
        self._top: Position = (WELCOME_ITEM, 0, 0)  # Of the top row in the last frame.
        self._page_rows = 1
        self._rows_to_scroll = 0  # At the next frame, when the width is known.
        self._entries: dict[str, list[Piece]] = {}
        self._streaming: AssistantMessage | None = None
        self._streaming_parsers: dict[int, Markdown] = {}

    @property
    def is_scrolled(self) -> bool:
        return self._anchor is not None

    def scroll(self, rows: int = 0, pages: int = 0) -> None:
        self._rows_to_scroll += rows + pages * self._page_rows

    def follow(self) -> None:
        self._anchor = None

    def toggle_folding(self) -> None:
        self._unfolded = not self._unfolded
        self.forget_layout()

    def forget_layout(self) -> None:
        self._entries = {}

    def view(self, lane: LaneState, width: int, height: int, now: int) -> list[Row]:
        live = [*self._live_pieces(lane, now), *self._notices.pieces(), BLANK]
        live_item = len(lane["transcript"])
        walk = Walk(functools.partial(self._pieces_of, lane["transcript"], live), live_item, width)
        self._move_anchor(walk)
        placed = []
        if self._anchor:
            placed = take(height + 1, walk.down_from(self._anchor))
        if len(placed) <= height:  # The end is in view, so follow it.
            self._anchor = None
            placed = take(height, walk.up_from((live_item + 1, 0, 0)))
            placed.reverse()
        if placed:
            self._top = placed[0][0]
        self._page_rows = max(1, height - 3)
        return [row for _, row in placed[:height]]

    def _move_anchor(self, walk: Walk) -> None:
        start = self._anchor or self._top
        passed = []
        if self._rows_to_scroll > 0:
            passed = take(self._rows_to_scroll + 1, walk.down_from(start))
        elif self._rows_to_scroll < 0:
            passed = take(-self._rows_to_scroll, walk.up_from(start))
        if passed:
            self._anchor = passed[-1][0]
        self._rows_to_scroll = 0

    def _pieces_of(self, transcript: list[Entry], live: list[Piece], item: int) -> list[Piece]:
        if item == WELCOME_ITEM:
            return [BLANK, Piece(one_row, "type a request, or /help", DIM, "mini  ", CYAN | BOLD)]
        if item == len(transcript):
            return live
        entry_id = transcript[item]["id"]
        if entry_id not in self._entries:
            if len(self._entries) > CACHED_ENTRIES:
                self.forget_layout()
            self._entries[entry_id] = entry_pieces(transcript, item, self._unfolded)
        return self._entries[entry_id]

    def _live_pieces(self, lane: LaneState, now: int) -> list[Piece]:
        operation = lane["operation"]
        if not operation:
            return ending_pieces(lane)
        pieces = []
        if "streamingMessage" in operation:
            if operation["streamingMessage"] is not self._streaming:
                self._streaming = operation["streamingMessage"]
                self._streaming_parsers = {}
            pieces += assistant_pieces(operation["streamingMessage"], self._streaming_parsers)
        for tool in operation["runningTools"]:
            name = SHELL if operation["kind"] == "shell" else tool["toolName"]
            pieces += running_pieces(name, tool, now, self._unfolded)
        if "retry" in operation:
            pieces += warning(operation["retry"]["error"])
        return pieces


class Walk:
    """The rows of one frame's transcript, made only as they are asked for."""

    def __init__(self, pieces_of: Callable[[int], list[Piece]], last_item: int, width: int) -> None:
        self._pieces_of = pieces_of
        self._last_item = last_item
        self._width = width

    def down_from(self, start: Position) -> Iterator[Placed]:
        start_item, start_piece, _ = start
        for item in range(start_item, self._last_item + 1):
            pieces = self._pieces_of(item)
            numbers = range(len(pieces))
            if item == start_item:
                numbers = numbers[start_piece:]
            for number in numbers:
                for position, row in self._place(pieces, item, number):
                    if position >= start:
                        yield position, row

    def up_from(self, start: Position) -> Iterator[Placed]:
        """The rows before `start`, nearest first."""
        start_item, start_piece, _ = start
        for item in reversed(range(WELCOME_ITEM, min(start_item, self._last_item) + 1)):
            pieces = self._pieces_of(item)
            numbers = range(len(pieces))
            if item == start_item:
                numbers = numbers[: start_piece + 1]
            for number in reversed(numbers):
                for position, row in reversed(self._place(pieces, item, number)):
                    if position < start:
                        yield position, row

    def _place(self, pieces: list[Piece], item: int, number: int) -> list[Placed]:
        rows = layout(pieces[number], self._width)
        return [((item, number, index), row) for index, row in enumerate(rows)]


def entry_pieces(transcript: list[Entry], index: int, unfolded: bool) -> list[Piece]:
    entry = transcript[index]
    if entry["type"] == "compaction":
        return compaction_pieces(entry, unfolded)
    return message_pieces(entry["message"], messages_before(transcript, index), unfolded)


def messages_before(entries: list[Entry], index: int) -> Iterator[Message]:
    """Nearest first."""
    for before in reversed(range(index)):
        yield from reversed(list(messages_of([entries[before]])))


def compaction_pieces(entry: CompactionEntry, unfolded: bool) -> list[Piece]:
    heading = f"Compacted from {round_figure(entry['tokensBefore'])} tokens"
    if unfolded:
        pieces = remark(heading, MAGENTA, "◆ ") + Markdown(DIM).update(entry["summary"])
        for prompt in entry.get("prompts", ()):
            pieces += remark(prompt, DIM, "> ")
        if entry.get("changedFiles"):
            pieces += remark(f"Files changed: {', '.join(entry['changedFiles'])}")
    else:
        pieces = remark(f"{heading} · ctrl+o shows what was kept", MAGENTA, "◆ ")
    tail = entry["retainedTail"]
    for index, message in enumerate(tail):
        pieces += message_pieces(message, reversed(tail[:index]), unfolded)
    return pieces


def message_pieces(message: Message, earlier: Iterable[Message], unfolded: bool) -> list[Piece]:
    """`earlier` runs backwards from the message. A result finds its call there."""
    if message["role"] == "assistant":
        return assistant_pieces(message, {})
    if message["role"] == "toolResult":
        return result_pieces(message, arguments_of(message, earlier), unfolded)
    if "shell" in message:
        return shell_pieces(message["shell"], unfolded)
    return prompt_pieces(text_of(message), unfolded)


def arguments_of(result: ToolResultMessage, earlier: Iterable[Message]) -> Json:
    for message in earlier:
        if message["role"] != "toolResult":
            by_id = {call["id"]: call["arguments"] for call in calls_of(message)}
            return by_id.get(result["toolCallId"], {})
    return {}


def prompt_pieces(text: str, unfolded: bool) -> list[Piece]:
    """A long one folds in its middle: it is often a pasted log, and the question comes before it or after."""
    style = CYAN | BOLD
    head = "\n".join(text[:PROMPT_END_CHARACTERS].split("\n")[:PROMPT_END_LINES])
    tail = "\n".join(text[-PROMPT_END_CHARACTERS:].split("\n")[-PROMPT_END_LINES:])
    middle = text[len(head) : len(text) - len(tail)]
    hidden_lines = middle.strip("\n").count("\n") + 1
    is_short = hidden_lines <= PROMPT_END_LINES // 2 and len(middle) <= PROMPT_END_CHARACTERS
    if unfolded or is_short:
        return remark(text, style, "> ")
    return [*remark(head, style, "> "), fold_mark(hidden_lines, "  "), *plain_pieces(tail, style, "  ")]


def shell_pieces(shell: ShellResult, unfolded: bool) -> list[Piece]:
    arguments = {"command": shell["command"]}
    if shell["isError"]:
        return call_pieces(SHELL, arguments, FAILED, "", unfolded) + failure_pieces(SHELL, shell["output"], unfolded)
    output = output_pieces(shell["output"], unfolded, FOLDED_SHELL_LINES)
    return call_pieces(SHELL, arguments, SUCCEEDED, "", unfolded) + output


def assistant_pieces(message: AssistantMessage, parsers: dict[int, Markdown]) -> list[Piece]:
    """`parsers`, one for each block, are kept between the frames of a message that is streaming."""
    stop = message["stopReason"]
    pieces = []
    for index, block in enumerate(message["content"]):
        match block["type"]:
            case "text":
                pieces += markdown_pieces(block["text"], parsers.setdefault(index, Markdown()))
            case "thinking":
                pieces += markdown_pieces(block["thinking"], parsers.setdefault(index, Markdown(DIM | ITALIC)))
            case "toolCall" if stop == "pending":  # Once it has arrived, a call is drawn with its result.
                pieces += arriving_pieces(block)
    if stop == "error":
        pieces += problem(message.get("errorMessage", "The request failed."))
    if stop in STOP_REMARKS:
        pieces += remark(STOP_REMARKS[stop], YELLOW, "■ ")
    return pieces


def arriving_pieces(call: ToolCall) -> list[Piece]:
    progress = ""
    if "received" in call:
        progress = f"{round_figure(call['received'])} characters"
    return [BLANK, Piece(one_row, f"{call['name']} …", DIM, "○ ", DIM, progress)]


def running_pieces(name: str, tool: RunningTool, now: int, unfolded: bool) -> list[Piece]:
    pieces = call_pieces(name, tool["args"], RUNNING, duration(now - tool["startedAt"]), unfolded)
    if "result" not in tool:
        return pieces
    tail = text_of(tool["result"])
    if unfolded:
        return pieces + plain_pieces(tail, DIM, INDENT)
    lines = tail.rstrip("\n").split("\n")
    if len(lines) > FOLDED_OUTPUT_LINES:  # Only the end of the output is here, so there is no count to give.
        pieces.append(Piece(one_row, "… ctrl+o", DIM, INDENT))
    return pieces + [Piece(one_row, line, DIM, INDENT) for line in lines[-FOLDED_OUTPUT_LINES:]]


def result_pieces(result: ToolResultMessage, arguments: Json, unfolded: bool) -> list[Piece]:
    name = result["toolName"]
    text = text_of(result)
    details = result.get("details", {})
    if result["isError"]:
        return call_pieces(name, arguments, FAILED, "", unfolded) + failure_pieces(name, text, unfolded)
    note = ""
    body = []
    if "diff" in details:
        note = diff_size(details["diff"])
        body = diff_pieces(details["diff"], unfolded)
    elif name in ("read", "write"):
        note = count(details["lines"], "line") if "lines" in details else "image"
        if unfolded:
            body = output_pieces(str(arguments.get("content", text)), unfolded)
    else:
        body = output_pieces(text, unfolded)
    return call_pieces(name, arguments, SUCCEEDED, note, unfolded) + body


def call_pieces(name: str, arguments: Json, mark: Span, note: str, unfolded: bool) -> list[Piece]:
    symbol, colour = mark
    lead = f"{symbol} {visible(name[:30])} "
    subject = subject_of(arguments)
    if not unfolded or not subject:
        return [BLANK, Piece(folded_subject, subject, PLAIN, lead, colour | BOLD, note)]
    first, *rest = plain_pieces(pictured(subject), PLAIN, lead, colour | BOLD)
    return [BLANK, first._replace(draw=whole_subject, note=note), *rest]


def whole_subject(piece: Piece, width: int) -> list[Row]:
    note = shorten(piece.note, width // 2)
    rows = []
    for line in piece.text.split("\n"):
        rows += wrap([(visible(line), piece.style)], room_beside(note, width))
    rows[0] = with_note(rows[0], note, width)
    return rows


def folded_subject(piece: Piece, width: int) -> list[Row]:
    """mini runs commands without asking, so it shows them whole, or says that there is more."""
    enough = 4 * width * (FOLDED_COMMAND_ROWS + 1)
    rows = whole_subject(piece._replace(text=pictured(piece.text[:enough])), width)
    if len(rows) <= FOLDED_COMMAND_ROWS + 1 and len(piece.text) <= enough:  # The mark takes a row too.
        return rows
    lines = piece.text.count("\n") + 1
    size = count(lines, "line") if lines > 1 else f"{round_figure(len(piece.text))} characters"
    return [*rows[:FOLDED_COMMAND_ROWS], [(f"… {size} in all · ctrl+o", DIM)]]


def subject_of(arguments: Json) -> str:
    """What a call acts on. The arguments are the model's, so they may be anything."""
    subject = str(arguments.get("command") or arguments.get("path") or "").strip()
    if arguments.get("offset"):
        subject += f":{arguments['offset']}"
    return subject


def failure_pieces(name: str, text: str, unfolded: bool) -> list[Piece]:
    if name in ("bash", SHELL):  # Its last line says how it ended.
        output, _, verdict = text.rpartition("\n")
        limit = FOLDED_SHELL_LINES if name == SHELL else FOLDED_OUTPUT_LINES
        return output_pieces(output, unfolded, limit) + plain_pieces(verdict, RED, INDENT)
    pieces = plain_pieces(text, RED, INDENT)
    if unfolded:
        return pieces
    return first_of(pieces, FOLDED_OUTPUT_LINES)


def output_pieces(text: str, unfolded: bool, limit: int = FOLDED_OUTPUT_LINES) -> list[Piece]:
    """Folded, it keeps its end."""
    if unfolded or not text:
        return plain_pieces(text, DIM, INDENT)
    lines = text.rstrip("\n").split("\n")
    pieces = []
    hidden = len(lines) - limit
    if hidden > 1:  # The mark takes a row too.
        pieces.append(fold_mark(hidden))
        lines = lines[hidden:]
    return pieces + [Piece(two_rows, line, DIM, INDENT) for line in lines]


def diff_pieces(diff: str, unfolded: bool) -> list[Piece]:
    pieces = []
    for sign, number, text in diff_lines(diff):
        style = DIFF_COLOURS.get(sign, DIM)
        pieces.append(Piece(code, text, style, visible(f"{number:>6} {sign} "), style))
    if unfolded:
        return pieces
    return first_of(pieces, FOLDED_DIFF_LINES)


def diff_lines(diff: str) -> Iterator[tuple[str, str, str]]:
    """Each line's sign, number and text, with a mark wherever the numbers skip."""
    expected = None
    for line in filter(None, diff.split("\n")):
        sign = line[0]
        number, _, text = line[1:].partition(" ")
        if sign != "-" and number.isdecimal():  # A removed line has its number in the old file.
            if expected and int(number) > expected:
                yield " ", "", "⋮"
            expected = int(number) + 1
        yield sign, number, text


def diff_size(diff: str) -> str:
    signs = [line[:1] for line in diff.split("\n")]
    return f"+{signs.count('+')} -{signs.count('-')}"


def ending_pieces(lane: LaneState) -> list[Piece]:
    """How the last operation ended, where its entries do not say."""
    result = lane.get("lastResult")
    if not result or result["tipId"] != lane["tipId"]:
        return []
    reply = reply_at_tip(lane)
    said_aborted = reply and reply["stopReason"] == "aborted"
    said_error = reply and reply.get("errorMessage")
    pieces = []
    if "resumed" in result:
        pieces += remark("This run was interrupted, and resumed from its journal.", DIM, "↻ ")
    if result["status"] == "aborted" and not said_aborted:
        pieces += remark(STOP_REMARKS["aborted"], YELLOW, "■ ")
    if "error" in result and result["error"]["message"] != said_error:
        pieces += problem(result["error"]["message"])
    return pieces


def reply_at_tip(lane: LaneState) -> AssistantMessage | None:
    for entry in lane["transcript"][-1:]:
        if entry["type"] == "message" and entry["message"]["role"] == "assistant":
            return entry["message"]
    return None


def first_of(pieces: list[Piece], limit: int) -> list[Piece]:
    hidden = len(pieces) - limit
    if hidden <= 1:  # The mark takes a row too.
        return pieces
    return [*pieces[:limit], fold_mark(hidden)]


def fold_mark(hidden_lines: int, lead: str = INDENT) -> Piece:
    return Piece(one_row, f"… {count(hidden_lines, 'more line')} · ctrl+o", DIM, lead)


def remark(text: str, style: int = DIM, lead: str = "") -> list[Piece]:
    return [BLANK, *plain_pieces(text, style, lead, style)]


def success(text: str) -> list[Piece]:
    return remark(text, GREEN, "✓ ")


def warning(text: str) -> list[Piece]:
    return remark(text, YELLOW, "! ")


def problem(text: str) -> list[Piece]:
    return remark(text, RED | BOLD, "✗ ")


# The lesson ends here.

# --- Markdown ---
# An answer is drawn many times while it streams, and parsing all of it each time would lag. So the parser works a line
# at a time, and remembers its state before each: new text costs the last two pieces, and none before them. The price
# is that it knows only what a line's start can tell, which covers what models write.

INLINE = (
    r"\\(?P<escaped>[\\`*_|\[\]#~])"
    r"|(?P<ticks>`+)(?P<code>[^`].*?)(?P=ticks)(?!`)"
    r"|(?<![A-Za-z0-9/])\*\*(?P<bold>(?![\s*])(?:`[^`]*`|[^`])+?(?<![\s(])|\*[^\s*].*?\*)\*\*(?!\*|(?<=/..)/)"
    r"|(?<![\w*/])\*(?P<italic>[^\s*](?:.*?[^\s*])??)\*(?![\w*])"
    r"|(?<!\w)__(?P<low_bold>[^\s_]+ [^_]*)__(?!\w)"  # One word in double underscores is likelier to be Python.
    r"|(?<!\w)_(?P<low_italic>[^\s_](?:[^_]*[^\s_])?)_(?!\w)"
    r"|(?<![A-Za-z0-9_\])])!?\[(?P<label>[^\[\]]+)]\((?P<url>[^\s)]+)\)"  # Not the call handlers[0](x).
)
INLINE_MARKS = "*_`[\\"
MAX_NESTING = 3
EMPHASIS = {"bold": BOLD, "low_bold": BOLD, "italic": ITALIC, "low_italic": ITALIC}
KEYWORDS = (
    " and as async await break case catch class const continue def defer do done elif else enum except export extends"
    " false False fi finally fn for from func function if impl import in interface let match mut new nil None not null"
    " or package pub raise return static struct switch then throw true True try type use var void while with yield "
)
CODE_TOKEN = r"""(?P<comment>(?<!\S)(?:MARK)(?: .*|$))|(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\w+"""
COMMENT_MARKS = {"python": "#", "py": "#", "sql": "--", "lua": "--", "haskell": "--"}
UNCOLOURED_LANGUAGES = ("", "text", "markdown", "md")
FENCE = r"(?:[-*+] |\d+[.)] )?(?P<fence>```+|~~~+)\s*(?P<language>[^`]*)"  # It may open on a list marker's line.
TABLE_RULE = r"[ |:]*-[- |:]*"
TABLE_CHARACTERS = 3 * PIECE_CHARACTERS
COLUMN_GAP = " │ "
NARROWEST_COLUMN = 4


class ParserState(NamedTuple):
    offset: int
    fence: str = ""  # The one that is open.
    language: str = ""


class Markdown:
    """Owns the pieces of a text that only grows."""

    def __init__(self, style: int = PLAIN) -> None:
        self._style = style
        self._pieces: list[Piece] = []
        self._states = [ParserState(0)]  # Before each piece, and after the last.

    def update(self, text: str) -> list[Piece]:
        del self._pieces[-2:]  # The last line may have grown, and so have made a table of the one before.
        del self._states[len(self._pieces) + 1 :]
        while self._states[-1].offset < len(text):
            piece, state = self._next(text, self._states[-1])
            after_blank = not self._pieces or text.endswith("\n\n\n", 0, state.offset)
            if piece.draw is prose and not piece.text and not piece.lead and after_blank:
                piece = NOTHING
            self._pieces.append(piece)
            self._states.append(state)
        return self._pieces

    def _next(self, text: str, state: ParserState) -> tuple[Piece, ParserState]:
        start = state.offset
        line, end = line_at(text, start)
        body = line.strip()
        if start and text[start - 1] != "\n":
            body = ""  # The rest of a long line starts nothing.
        if state.fence:
            if body.startswith(state.fence) and not body.strip(state.fence[0]):
                return NOTHING, ParserState(end)
            return Piece(code, line, self._style, "  ", note=state.language), state._replace(offset=end)
        opening = ("```" in body or "~~~" in body) and re.fullmatch(FENCE, body)
        if opening:
            inside = ParserState(end, opening["fence"], opening["language"].lower())
            if text.endswith(("```\n", "~~~\n"), 0, start):  # Two blocks in a row would look like one.
                return BLANK, inside
            return NOTHING, inside
        opens_row = body.startswith("|") and not body.startswith("||")
        if opens_row or ("|" in body and re.fullmatch(TABLE_RULE, line_at(text, end)[0])):
            end = table_end(text, start, end)
            return Piece(table, text[start:end].rstrip(), self._style), ParserState(end)
        if body:
            return prose_piece(line, self._style), ParserState(end)
        return Piece(prose, line.strip(), self._style), ParserState(end)


def markdown_pieces(text: str, parser: Markdown) -> list[Piece]:
    """A block of a message: one blank row before it, and none after."""
    if not text or text.isspace():
        return []
    pieces = [BLANK, *parser.update(text)]
    while pieces[-1].draw in (prose, no_rows) and not pieces[-1].text:
        pieces.pop()
    return pieces


def prose_piece(line: str, style: int) -> Piece:
    """Outside fences and tables, a line's start says what it is."""
    body = line.lstrip(" \t")
    indent = line.removesuffix(body).expandtabs(len(INDENT))
    marker, _, rest = body.partition(" ")
    if body[0] in "-*_" and body.count(body[0]) >= 3 and not body.strip(f"{body[0]} "):
        return Piece(ruler)
    if marker in ("#", "##"):
        return Piece(prose, rest, tinted(style, MAGENTA) | BOLD)
    if marker in ("###", "####", "#####", "######"):
        return Piece(prose, rest, style | BOLD)
    if marker in ("-", "*", "+"):
        return Piece(prose, rest, style, f"{indent}• ", tinted(style, CYAN))
    if marker.endswith((".", ")")) and marker[:-1].isdecimal() and len(marker) < 6:
        return Piece(prose, rest, style, f"{indent}{marker} ", tinted(style, CYAN))
    if marker == ">":
        return Piece(prose, rest, style | ITALIC, f"{indent}│ ", DIM)
    return Piece(prose, body, style, indent)


def prose(piece: Piece, width: int) -> list[Row]:
    return wrap(inline(visible(piece.text), piece.style), width)


def ruler(piece: Piece, width: int) -> list[Row]:
    return [[("─" * min(width, 40), DIM)]]


def inline(text: str, style: int, depth: int = 0) -> Row:
    if depth > MAX_NESTING or not any(mark in text for mark in INLINE_MARKS):
        return [(text, style)]
    spans: Row = []
    done = 0
    for found in re.finditer(INLINE, text):
        spans.append((text[done : found.start()], style))
        done = found.end()
        kind = found.lastgroup
        if kind in EMPHASIS:
            spans += inline(found[kind], style | EMPHASIS[kind], depth + 1)
        elif kind == "url":
            spans += inline(found["label"], tinted(style, BLUE) | UNDERLINE, depth + 1)
            if found["url"] != found["label"]:
                spans.append((f" ({found['url']})", DIM))
        elif kind == "code":
            spans.append((found["code"], tinted(style, CYAN)))
        else:
            spans.append((found["escaped"], style))
    return [*spans, (text[done:], style)]


def tinted(style: int, colour: int) -> int:
    """What is dim, such as thinking, stays so."""
    if style & DIM:
        return style
    return style & ~COLOUR_BITS | colour


def code(piece: Piece, width: int) -> list[Row]:
    return wrap(highlight(visible(piece.text), piece.note, piece.style), width, at_spaces=False)


def highlight(line: str, language: str, style: int) -> Row:
    """One rough rule colours every language: comments, strings, numbers and common keywords."""
    if language in UNCOLOURED_LANGUAGES:
        return [(line, style)]
    if language == "diff":
        return [(line, tinted(style, DIFF_COLOURS.get(line[:1], PLAIN)))]
    spans: Row = []
    done = 0
    for token in re.finditer(CODE_TOKEN.replace("MARK", COMMENT_MARKS.get(language, "#|//")), line):
        colour = token_colour(token)
        if colour != PLAIN:
            spans.append((line[done : token.start()], style))
            spans.append((token[0], tinted(style, colour)))
            done = token.end()
    return [*spans, (line[done:], style)]


def token_colour(token: re.Match[str]) -> int:
    if token["comment"]:
        return DIM
    if token["string"]:
        return GREEN
    if token[0].isdigit():
        return YELLOW
    if f" {token[0]} " in KEYWORDS:
        return MAGENTA
    return PLAIN


def table_end(text: str, start: int, end: int) -> int:
    """A table is one piece, since each row's layout depends on the others."""
    while end - start < TABLE_CHARACTERS:
        line, after = line_at(text, end)
        if "|" not in line:
            break
        end = after
    return end


def table(piece: Piece, width: int) -> list[Row]:
    lines = [visible(line).strip() for line in piece.text.split("\n")]
    alignments = []
    if len(lines) > 1 and re.fullmatch(TABLE_RULE, lines[1]):
        alignments = lines.pop(1).strip("|").split("|")
    to_right = {column for column, alignment in enumerate(alignments) if re.fullmatch(r" *-+: *", alignment)}
    grid = [table_cells(line, piece.style) for line in lines]
    if alignments:
        grid[0] = table_cells(lines[0], piece.style | BOLD)
    widths = column_widths(grid, width)
    if not widths:
        return [row for line in lines for row in wrap(inline(line, piece.style), width)]
    rows = table_rows(grid[0], widths, to_right)
    if alignments:
        rows.append([("─┼─".join("─" * each for each in widths), DIM)])
    for line in grid[1:]:
        rows += table_rows(line, widths, to_right)
    return rows


def table_cells(line: str, style: int) -> list[Row]:
    texts = re.split(r"(?<!\\)\|", line.removeprefix("|").removesuffix("|"))
    return [inline(text.strip().replace("\\|", "|"), style) for text in texts]


def column_widths(grid: list[list[Row]], width: int) -> list[int] | None:
    """The widest columns give way first. None if there is no room for so many."""
    wanted = [max(map(row_width, column)) for column in itertools.zip_longest(*grid, fillvalue=[])]
    room = width - len(COLUMN_GAP) * (len(wanted) - 1)
    if room < NARROWEST_COLUMN * len(wanted):
        return None
    cap = room
    while sum(min(cap, each) for each in wanted) > room:
        cap -= 1
    return [max(1, min(cap, each)) for each in wanted]


def table_rows(line: list[Row], widths: list[int], to_right: set[int]) -> list[Row]:
    """One line of a table, which takes several rows if a cell wraps."""
    rows = []
    for parts in itertools.zip_longest(*map(wrap, line, widths), fillvalue=[]):
        row: Row = []
        for column, part in enumerate(map(clip, parts, widths)):
            padding = (" " * (widths[column] - row_width(part)), PLAIN)
            if column:
                row.append((COLUMN_GAP, DIM))
            if column in to_right:
                row += [padding, *part]
            else:
                row += [*part, padding]
        rows.append(row)
    return rows


def branch_as_markdown(branch: list[Entry]) -> str:
    """The other direction, for /log. Nothing is wrapped or folded, so whatever is copied from it is as it was."""
    sections = []
    for index, entry in enumerate(branch):
        if entry["type"] == "compaction":
            sections += ["## Compacted", entry["summary"]]
        else:
            sections += message_as_markdown(entry["message"], messages_before(branch, index))
    return paragraphs(sections) + "\n"


def message_as_markdown(message: Message, earlier: Iterable[Message]) -> list[str]:
    if message["role"] == "toolResult":
        return result_as_markdown(message, arguments_of(message, earlier))
    if message["role"] == "user" and "shell" in message:
        shell = message["shell"]
        return ["## You ran", fenced(shell["command"], "sh"), fenced(shell["output"])]
    if message["role"] == "user":
        return ["## You", text_of(message)]
    sections = []
    for block in message["content"]:
        if block["type"] == "text":
            sections.append(block["text"])
        elif block["type"] == "thinking" and block["thinking"].strip():
            sections.append("> " + block["thinking"].strip().replace("\n", "\n> "))
    ending = message.get("errorMessage") or STOP_REMARKS.get(message["stopReason"])
    if ending:
        sections.append(f"*{ending}*")
    if not sections:
        return []
    return [f"## {message['model']}", *sections]


def result_as_markdown(result: ToolResultMessage, arguments: Json) -> list[str]:
    name = result["toolName"]
    details = result.get("details", {})
    if name == "bash":
        return ["### bash", fenced(subject_of(arguments), "sh"), fenced(text_of(result))]
    heading = f"### {name} {subject_of(arguments)}"
    if "diff" in details:
        lines = [sign + text for sign, _, text in diff_lines(details["diff"])]
        return [heading, fenced("\n".join(lines), "diff")]
    if name == "write" and not result["isError"]:
        return [heading, fenced(str(arguments.get("content", "")))]
    return [heading, fenced(text_of(result))]


def fenced(text: str, language: str = "") -> str:
    if not text:
        return ""
    fence = "```"
    if fence in text:
        fence = max(re.findall("`+", text)) + "`"
    body = text.removesuffix("\n")
    return f"{fence}{language}\n{body}\n{fence}"


# --- The editor ---
# A draft is one string and an offset into it. Each key is a *place*, such as the start of the word, and a verb: move,
# delete or cut. Rows are derived when they are needed and only around the cursor, so a pasted megabyte costs a
# keystroke no more than a word does.

REACH = 2000  # How many characters on each side of the cursor are laid out.
PROMPT_LEAD = " > "
SCRIPTS_WITH_TYPED_MARKS = "[\u0590-\u109f\u1780-\u17ff]"  # From Hebrew to Burmese, and Khmer.
LEFT = UP = -1
RIGHT = DOWN = 1


class Draft(NamedTuple):
    text: str
    is_shell: bool = False  # It starts with a "!" that was typed. One that was pasted must never run anything.


class Editor:
    """Owns a draft, a cursor, and the drafts that were sent before."""

    def __init__(self, masked: bool = False) -> None:
        self.text = ""
        self.cursor = 0
        self.is_shell = False
        self.history: list[Draft] = []
        self._masked = masked
        self._recalled = 0  # How far back in the history.
        self._set_aside: dict[int, Draft] = {}  # What was in the editor when it moved on, by how far back that was.
        self._cut = ""
        self._after_cut: tuple[str, int] | None = None  # The text and cursor that the last cut left.
        self._width = 80
        self._top = 0  # The offset of the first row in view.

    def press(self, key: Key) -> None:
        if key.name in EDITING_KEYS:
            EDITING_KEYS[key.name](self)
        elif key.text:
            at_start = self.cursor == 0
            self.insert(key.text)
            if at_start:
                self.is_shell = key.name == "text" and key.text.startswith("!")

    def set(self, text: str, is_shell: bool = False) -> None:
        self.text = text
        self.cursor = len(text)
        self.is_shell = is_shell and text.startswith("!")

    def clear(self) -> None:
        self.set("")
        self._recalled = 0
        self._set_aside = {}

    def take(self) -> Draft:
        """Sending an earlier prompt brings back the draft that was set aside for it."""
        taken = Draft(self.text, self.is_shell)
        if taken not in self.history[-1:]:
            self.history.append(taken)
        interrupted = self._set_aside[0] if self._recalled else Draft("")
        self.clear()
        self.set(*interrupted)
        return taken

    def unsent(self) -> str:
        """What is worth keeping: the draft, even while it is set aside, and any earlier prompt that was changed."""
        drafts = self._set_aside | {self._recalled: Draft(self.text)}
        texts = [draft.text for back, draft in drafts.items() if not back or draft.text != self.history[-back].text]
        return paragraphs(text for text in texts if not text.startswith("/login "))  # A key is likely to follow.

    def give_back(self, draft: Draft) -> None:
        """It goes before whatever has been typed since, which must not become part of a shell command."""
        if draft.text:
            self.set(paragraphs([draft.text, self.text]), draft.is_shell and not self.text)

    def insert(self, text: str) -> None:
        self._replace(self.cursor, self.cursor, text)

    def move(self, to: int) -> None:
        self.cursor = to

    def delete(self, to: int) -> str:
        start, end = sorted((self.cursor, to))
        deleted = self.text[start:end]
        self._replace(start, end, "")
        return deleted

    def cut(self, to: int) -> None:
        """Cuts in a row add up."""
        if to == self.cursor:
            return
        if self._after_cut != (self.text, self.cursor):
            self._cut = ""
        if to < self.cursor:
            self._cut = self.delete(to) + self._cut
        else:
            self._cut += self.delete(to)
        self._after_cut = (self.text, self.cursor)

    def cut_all(self) -> None:
        self.move(0)
        self.cut(len(self.text))

    def yank(self) -> None:
        self.insert(self._cut)

    def _replace(self, start: int, end: int, text: str) -> None:
        if start == 0 and (end or text):
            self.is_shell = False
        self.text = self.text[:start] + text + self.text[end:]
        self.cursor = start + len(text)

    def before_cursor(self) -> str:
        return self.text[max(0, self.cursor - REACH) : self.cursor]

    def character(self, step: int) -> int:
        """The next place to the left or right. A combining mark goes with its letter."""
        place = min(max(self.cursor + step, 0), len(self.text))
        while 0 < place < len(self.text) and not cells(self.text[place]):
            place += step
        return place

    def last_keystroke(self) -> int:
        """Where Backspace goes. In Thai and its like, a vowel or tone mark has a key of its own, and goes alone."""
        if re.match(SCRIPTS_WITH_TYPED_MARKS, self.before_cursor()[-1:]):
            return self.cursor - 1
        return self.character(LEFT)

    def word(self, step: int, is_inside: Callable[[str], bool] = str.isalnum) -> int:
        """The far edge of the next word: first past what is between words, and then past the word."""
        place = self.cursor
        look = min(step, 0)  # Going left, the character that counts is the one before.
        for inside in (False, True):
            while 0 <= place + look < len(self.text) and is_inside(self.text[place + look]) == inside:
                place += step
        return place

    def line_start(self) -> int:
        return self.text.rfind("\n", 0, self.cursor) + 1

    def line_end(self) -> int:
        end = self.text.find("\n", self.cursor)
        if end < 0:
            return len(self.text)
        return end

    def vertical(self, step: int) -> None:
        """A row up or down. Past the first or last row is the history."""
        rows, here = self._rows()
        if self._is_just_recalled() or not 0 <= here + step < len(rows):
            self._recall(self._recalled - step)
            return
        column = width_of(self.text[rows[here][0] : self.cursor])
        start, end = rows[here + step]
        if self.text[end : end + 1] not in ("", "\n"):  # The end of a wrapped row is the start of the next.
            end -= 1
        self.cursor = min(fit(self.text, start, column), end)

    def _is_just_recalled(self) -> bool:
        """Then the user is going through the history, and does not want each of a long prompt's rows on the way."""
        if not self._recalled or self.cursor < len(self.text):
            return False
        return self.text == self.history[-self._recalled].text

    def _recall(self, back: int) -> None:
        if not 0 <= back <= len(self.history):
            return
        self._set_aside[self._recalled] = Draft(self.text, self.is_shell)
        self._recalled = back
        if back in self._set_aside:
            self.set(*self._set_aside[back])
        else:
            self.set(*self.history[-back])

    def _rows(self) -> tuple[list[tuple[int, int]], int]:
        """The bounds of the rows around the cursor, and which of them it is on."""
        reach = max(0, self.cursor - REACH)
        offset = self.text.rfind("\n", 0, reach) + 1
        offset += (reach - offset) // REACH * REACH  # In a very long line, start from a place that seldom moves.
        rows = []
        for line in self.text[offset : self.cursor + REACH].split("\n"):
            rows += [(offset + start, offset + end) for start, end in row_bounds(line, self._width)]
            offset += len(line) + 1
        here = sum(start <= self.cursor for start, _ in rows) - 1
        return rows, here

    def view(self, width: int, height: int) -> View:
        self._width = max(1, width - len(PROMPT_LEAD) - 2)
        rows, here = self._rows()
        top = sum(start < self._top for start, _ in rows)  # Where it was, unless that hides the cursor.
        top = min(top, here, len(rows) - height)
        top = max(top, here - height + 1, 0)
        self._top = rows[top][0]
        in_view = rows[top : top + height]
        leads = [" " * len(PROMPT_LEAD)] * len(in_view)
        if top + height < len(rows):
            leads[-1] = " ↓ "
        leads[0] = " ↑ " if self._top else PROMPT_LEAD
        shown = []
        for lead, (start, end) in zip(leads, in_view, strict=True):
            shown.append([(lead, CYAN | BOLD), (self._shown(start, end), PLAIN)])
        column = len(PROMPT_LEAD) + width_of(self._shown(rows[here][0], self.cursor))
        return View(shown, here - top, column)

    def _shown(self, start: int, end: int) -> str:
        text = well_formed(pictured(self.text[start:end]).replace("\t", INDENT))
        if self._masked:
            return "•" * len(text)
        return text


EDITS: dict[str, Callable[[Editor], object]] = {
    "left ctrl+b": lambda editor: editor.move(editor.character(LEFT)),
    "right ctrl+f": lambda editor: editor.move(editor.character(RIGHT)),
    "alt+b alt+left ctrl+left": lambda editor: editor.move(editor.word(LEFT)),
    "alt+f alt+right ctrl+right": lambda editor: editor.move(editor.word(RIGHT)),
    "home ctrl+a": lambda editor: editor.move(editor.line_start()),
    "end ctrl+e": lambda editor: editor.move(editor.line_end()),
    "up ctrl+p": lambda editor: editor.vertical(UP),
    "down ctrl+n": lambda editor: editor.vertical(DOWN),
    "backspace shift+backspace ctrl+h": lambda editor: editor.delete(editor.last_keystroke()),
    "delete ctrl+d": lambda editor: editor.delete(editor.character(RIGHT)),
    "ctrl+k": lambda editor: editor.cut(max(editor.line_end(), editor.character(RIGHT))),
    "ctrl+u": lambda editor: editor.cut(min(editor.line_start(), editor.character(LEFT))),
    "ctrl+w": lambda editor: editor.cut(editor.word(LEFT, lambda character: not character.isspace())),
    "alt+backspace ctrl+backspace": lambda editor: editor.cut(editor.word(LEFT)),
    "alt+d": lambda editor: editor.cut(editor.word(RIGHT)),
    "ctrl+y": Editor.yank,
    "ctrl+j shift+enter": lambda editor: editor.insert("\n"),
}
EDITING_KEYS = {name: edit for names, edit in EDITS.items() for name in names.split()}


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


# --- Completion ---
# Tab finishes a command or a path, as a shell does. If nothing starts so, it looks for the word inside the names of the
# repository's files. They are listed afresh each time and on a thread, so the list is never stale, and typing never
# waits for it.

WORD_BREAK = r"[\s\"'`(@]|^!"
SHELL_SPECIAL = r"[\s!\"#$&'()*;<>?\[\\\]`{|}]"
MAX_PATH_WORDS = 8
MAX_OPTIONS = 200
MAX_WALKED_FILES = 200_000  # Outside a repository, where the directory may be a whole disk.
LISTING_S = 10
# A repository's own configuration can name a program for git to run, as its file system monitor.
LIST_FILES = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--others", "--exclude-standard", ":/"]


class Completer:
    """What Tab does. It keeps no state."""

    def __init__(self, loop: Loop, client: Client, screen: Screen, dialogs: Dialogs) -> None:
        self._loop = loop
        self._client = client
        self._screen = screen
        self._editor = screen.editor
        self._dialogs = dialogs

    def complete(self) -> None:
        word = self._editor.text
        options = commands_like(word)
        if not options and self._client.replica:
            word, options = completions(self._before_cursor(), self._client.snapshot["cwd"])
            if not options:
                self._dialogs.start(self._search(self._client.snapshot["cwd"]))
        shared = os.path.commonprefix(options)  # noqa: RUF071 (by character is what is wanted)
        self._insert(shared[len(word) :])
        if len(options) > 1:
            name_start = word.rfind("/", 1) + 1
            self._screen.hint = "  ".join(option[name_start:] for option in options[:MAX_OPTIONS])

    async def _search(self, cwd: str) -> None:
        editor = self._editor
        word = re.split(WORD_BREAK, editor.before_cursor())[-1]
        if not word:
            return
        asked_at = (editor.text, editor.cursor)
        paths = await self._loop.in_thread(lambda: existing(cwd, files_like(word, files_of(cwd))))
        if asked_at != (editor.text, editor.cursor):
            return  # The user has typed on.
        if not paths:
            self._screen.hint = f"no file's name holds {word}"
            return
        path = paths[0]
        if len(paths) > 1:
            choices = [Choice(each, "", each) for each in paths]
            path = await self._dialogs.ask(menu_of(f"files like {word}", choices))
        if asked_at == (editor.text, editor.cursor):
            editor.delete(editor.cursor - len(word))
            self._insert(path)

    def _before_cursor(self) -> str:
        """With what `_insert` escaped put back."""
        if self._editor.is_shell:
            return re.sub(r"\\(.)", r"\1", self._editor.before_cursor())
        return self._editor.before_cursor()

    def _insert(self, name: str) -> None:
        """In a shell command, a name must stay one word."""
        before = re.sub(r"\\.", "", self._editor.before_cursor())
        in_quotes = before.count('"') % 2 or before.count("'") % 2
        if self._editor.is_shell and not in_quotes:
            name = re.sub(SHELL_SPECIAL, r"\\\g<0>", name)
        self._editor.insert(name)


def existing(cwd: str, paths: list[str]) -> list[str]:
    """git still lists a file that was deleted, until that is staged."""
    return [path for path in paths if os.path.lexists(os.path.join(cwd, path))]


def files_like(word: str, paths: Iterable[str]) -> list[str]:
    """Best first: those with the word in their own name, and not only in a folder's; and then the shorter."""
    word = word.lower()
    found = {path for path in paths if word in path.lower()}
    ranked = ((word not in path.rpartition("/")[2].lower(), len(path), path) for path in found)
    return [path for _, _, path in heapq.nsmallest(MAX_OPTIONS, ranked)]


def files_of(cwd: str) -> Iterable[str]:
    """Those of the repository that git does not ignore, as paths from `cwd`."""
    from subprocess import DEVNULL, SubprocessError, check_output

    try:
        listing = check_output(LIST_FILES, cwd=cwd, stdin=DEVNULL, stderr=DEVNULL, timeout=LISTING_S)
    except (OSError, SubprocessError):
        return itertools.islice(files_under(cwd), MAX_WALKED_FILES)
    return os.fsdecode(listing).split("\0")[:-1]


def files_under(cwd: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(cwd):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        prefix = os.path.join(folder, "").removeprefix(os.path.join(cwd, ""))
        for name in names:
            yield prefix + name


def completions(before: str, cwd: str) -> tuple[str, list[str]]:
    """The path at the end of `before`, and what it could become. A name may hold spaces: the longest fit counts."""
    starts = [0, *(found.end() for found in re.finditer(WORD_BREAK, before))]
    for start in starts[-MAX_PATH_WORDS:]:
        options = path_completions(before[start:], cwd)
        if options:
            return before[start:], options
    return "", []


def path_completions(word: str, cwd: str) -> list[str]:
    start = word.rpartition("/")[2]
    folder = word.removesuffix(start)
    options = []
    with suppress(OSError, ValueError), os.scandir(os.path.join(cwd, os.path.expanduser(folder))) as files:
        for file in files:
            hidden = not start and file.name.startswith(".")
            if file.name.startswith(start) and not hidden:
                slash = "/" if file.is_dir() else ""
                options.append(folder + file.name + slash)
    return sorted(options)


# --- Drafts ---
# A terminal with something unsent keeps it in a folder of its own, drafts/ID, as two files. `draft.md` is the text.
# `lock` names the terminal's directory, and is locked for as long as the terminal lives. The kernel frees a lock
# however its holder dies, so a lock that can be had marks a draft to recover. Dialogs' editors are never saved.

DRAFT_SAVE_S = 1
DRAFT_LIFE_S = 30 * 24 * 3600  # For one whose directory nobody comes back to.


class Drafts:
    """Owns this terminal's folder, while it has one. `unsent` gives the text to keep there."""

    def __init__(self, loop: Loop, unsent: Callable[[], str], warn: Callable[[str], None]) -> None:
        self._unsent = unsent
        self._warn = warn
        self._directory = os.fsencode(os.getcwd())
        self._saves = Throttle(loop, DRAFT_SAVE_S, self.save)
        self._folder: DraftFolder | None = None
        self._saved = ""
        self._is_lent = False

    def save_soon(self, urgent: bool = False) -> None:
        self._saves.request(urgent)

    def save(self) -> None:
        if not self._is_lent:
            self._keep(self._unsent())

    def leave(self, text: str) -> None:
        """Save this, and let the next terminal have it."""
        self._saves.cancel()
        self._keep(text)
        if self._folder:
            os.close(self._folder.lock)
        self._folder = None
        self._saved = ""

    def recover(self) -> str:
        """The drafts of this directory's dead terminals, which become this one's."""
        if self._is_lent:  # There is nowhere to keep them, so they wait for the next terminal.
            return ""
        abandoned = list(abandoned_folders(self._directory))
        text = paragraphs(read_draft(folder.draft_path) for folder in abandoned)
        self._keep(paragraphs([text, self._unsent()]))
        for folder in abandoned:
            folder.remove()
        return text

    @contextmanager
    def lent(self, text: str) -> Iterator[str]:
        """The path of the draft's file, which holds `text`, and is another program's to change meanwhile."""
        path = self._write(text)
        self._is_lent = True
        try:
            yield path
        finally:
            self._is_lent = False
            self._saved = read_draft(path)

    def _keep(self, text: str) -> None:
        if not text.strip():
            if self._folder:
                self._folder.remove()
            self._folder = None
            self._saved = ""
        elif text != self._saved:
            try:
                self._write(text)
            except (OSError, Failure) as error:
                self._warn(f"The draft cannot be saved: {getattr(error, 'strerror', error)}.")

    def _write(self, text: str) -> str:
        if not self._folder or not os.path.isdir(self._folder.path):
            self._folder = new_draft_folder(self._directory)
        path = self._folder.draft_path
        with open(f"{path}.new", "wb", opener=open_private) as file:
            file.write(text.encode(errors="replace"))
            if text.endswith("\n"):
                file.write(b"\n")  # Reading drops one, since editors add one.
        os.replace(f"{path}.new", path)  # A kill in mid-write leaves the last whole draft.
        self._saved = text
        return path


class DraftFolder(NamedTuple):
    path: str
    lock: int  # Held.

    @property
    def draft_path(self) -> str:
        return os.path.join(self.path, "draft.md")

    def remove(self) -> None:
        """With whatever an editor has left in it. The lock goes last, so that a removal cut short is done again."""
        with suppress(OSError):
            for name in os.listdir(self.path):
                if name != "lock":
                    os.unlink(os.path.join(self.path, name))
        os.close(self.lock)  # First, or NFS would keep the open file in the folder under another name.
        with suppress(OSError):
            os.unlink(os.path.join(self.path, "lock"))
            os.rmdir(self.path)


def new_draft_folder(directory: bytes) -> DraftFolder:
    check_state_folder()
    path = state_path("drafts", new_id())
    os.makedirs(state_path("drafts"), 0o700, exist_ok=True)
    os.mkdir(path, 0o700)
    folder = DraftFolder(path, open_private(os.path.join(path, "lock"), os.O_RDWR))
    try:
        fcntl.flock(folder.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.write(folder.lock, directory)  # Only now, so that no one who is looking takes the lock first.
    except OSError:
        folder.remove()
        raise
    return folder


def abandoned_folders(directory: bytes) -> Iterator[DraftFolder]:
    """Those of one directory, locked. On the way, it removes any other that is abandoned and old."""
    names = []
    with suppress(OSError):
        names = os.listdir(state_path("drafts"))
    for name in names:
        path = state_path("drafts", name)
        with suppress(OSError), open(os.path.join(path, "lock"), "r+b") as lock:
            is_here = lock.read() == directory
            is_old = time.time() - os.stat(path).st_mtime > DRAFT_LIFE_S
            if not is_here and not is_old:
                continue
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It raises while its terminal lives.
            folder = DraftFolder(path, os.dup(lock.fileno()))
            if is_here:
                yield folder
            else:
                folder.remove()


def read_draft(path: str) -> str:
    """An editor may have saved it in any way."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return ""
    try:
        text = decode_text(data, path)
    except Failure:  # It holds a NUL, as a paste can.
        text = data.decode(errors="replace")
    return text.replace("\r\n", "\n").removesuffix("\n")


# --- Keys ---
# mini reads the keyboard itself, because curses knows neither pastes nor the ways in which newer terminals report a key
# with modifiers. A terminal sends one stream of bytes, in which Esc is both a key and the start of most others, and a
# read may end anywhere. So the decoder holds back an unfinished sequence, and says how long to wait for the rest.

ESC = "\x1b"
PASTE_START = "\x1b[200~"
PASTE_END = "\x1b[201~"
TOKEN = (
    r"(?s)\x1b\[M..."  # a mouse report in the old encoding
    r"|\x1b\[\[."  # a function key on the Linux console
    r"|\x1b?\x1b\[[0-?]*[ -/]*[@-~]"  # most keys; some terminals put Alt before them
    r"|\x1bO[A-Za-z]"  # the same, in application mode
    r"|\x1b[^\x1b]?"  # Alt and a character, or Esc
    r"|[^\0-\x1f\x7f]+"  # text
    r"|."  # a control character
)
UNFINISHED = r"(?s)\x1b\x1b?(\[[0-?]*[ -/]*|O|\[\[|\[M.{0,2})?"
# Tab or a line end, as a multiplexer may put it in a paste.
ENCODED_CONTROL = r"\x1b\[(?:27;5;(10[569])~|(10[569]);5u)"
FULL_READ = 1000  # A terminal's buffer holds little more, so a read of this many bytes may end in mid-paste.
ESCAPE_WAIT_S = 0.03  # For what may be a key by itself,
REMOTE_ESCAPE_WAIT_S = 0.1  # and the same over ssh.
SEQUENCE_WAIT_S = 0.5  # For what cannot be.
PASTE_WAIT_S = 5

CONTROL_KEYS = {8: "backspace", 9: "tab", 13: "enter", 27: "escape", 127: "backspace"}
KITTY_KEYPAD = dict(enumerate("0123456789./*-+\r=,", 57399))  # The characters that these keys stand for.
KITTY_KEYPAD_MOVES = ["left", "right", "up", "down", "pageup", "pagedown", "home", "end", "insert", "delete"]
NUMBERED_KEYS = CONTROL_KEYS | dict(enumerate(KITTY_KEYPAD_MOVES, 57417))
APPLICATION_KEYPAD = dict(zip("pqrstuvwxynojmkMXl", KITTY_KEYPAD.values(), strict=True))
# What a terminal sends for these without the key modes. Having asked for the modes, mini must not lose them.
SAME_KEYS = {
    "ctrl+m": "enter",
    "ctrl+enter": "enter",
    "ctrl+i": "tab",
    "ctrl+tab": "tab",
    "ctrl+[": "escape",
    "ctrl+escape": "escape",
    "shift+escape": "escape",
}
LETTER_KEYS = {"A": "up", "B": "down", "C": "right", "D": "left", "H": "home", "F": "end", "Z": "shift+tab"}
TILDE_KEYS = {1: "home", 3: "delete", 4: "end", 5: "pageup", 6: "pagedown", 7: "home", 8: "end"}
WHEEL = {64: "wheelup", 65: "wheeldown"}
SHIFT = 1
ALT = 2
CTRL = 4
MODIFIERS = {CTRL: "ctrl+", ALT: "alt+", SHIFT: "shift+"}


class Key(NamedTuple):
    name: str  # "ctrl+a", "up" and so on; "text" or "paste"; empty if unknown.
    text: str = ""


class KeyDecoder:
    """Bytes in, keys out. Owns what has come of an unfinished sequence or paste."""

    def __init__(self, is_remote: bool = False) -> None:
        self._escape_wait_s = REMOTE_ESCAPE_WAIT_S if is_remote else ESCAPE_WAIT_S
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._pending = ""
        self._paste: list[str] | None = None

    def wait_s(self) -> float | None:
        """If something is unfinished: how long to wait for the rest, before calling `give_up`."""
        if self._paste is not None:
            return PASTE_WAIT_S
        if len(self._pending) > 2:
            return SEQUENCE_WAIT_S
        if self._pending:
            return self._escape_wait_s
        return None

    def feed(self, data: bytes) -> list[Key]:
        text = self._pending + self._decode(data)
        held = ""
        if len(data) >= FULL_READ:  # Only what comes next can tell whether these are keys, or part of a paste.
            held = text.removeprefix(text.rstrip("\r\n\t"))
        keys = self._split(text.removesuffix(held), more_may_come=True)
        self._pending += held
        return with_bare_paste(keys)

    def give_up(self) -> list[Key]:
        if self._paste is not None:
            self._pending += PASTE_END
        return self._split(self._pending, more_may_come=False)

    def _split(self, text: str, more_may_come: bool) -> list[Key]:
        keys = []
        done = 0
        while done < len(text):
            if self._paste is not None:
                end = text.find(PASTE_END, done)
                if end < 0:
                    safe = max(done, len(text) - len(PASTE_END))  # The end marker may be cut in two.
                    self._paste.append(text[done:safe])
                    done = safe
                    break
                keys.append(pasted("".join(self._paste) + text[done:end]))
                self._paste = None
                done = end + len(PASTE_END)
            elif more_may_come and text[done] == ESC and re.compile(UNFINISHED).fullmatch(text, done):
                break
            else:
                token = next(re.compile(TOKEN).finditer(text, done))[0]
                done += len(token)
                if token.endswith(PASTE_START):
                    self._paste = []
                else:
                    keys.append(key_of(token))
        self._pending = text[done:]
        return keys


def pasted(text: str) -> Key:
    if ESC in text:
        text = re.sub(ENCODED_CONTROL, lambda found: chr(int(found[1] or found[2]) - 96), text)
    return Key("paste", text.replace("\r\n", "\n").replace("\r", "\n"))


def with_bare_paste(keys: list[Key]) -> list[Key]:
    """Nobody types on within the instant of ending a line. So that is a paste, from a terminal that marks none."""
    end = max((index + 1 for index, key in enumerate(keys) if key.name == "text"), default=0)
    if not any(key.name in ("enter", "ctrl+j") for key in keys[:end]):
        return keys
    characters = {"enter": "\r", "ctrl+j": "\n", "tab": "\t"}
    joined = []
    for is_text, run in itertools.groupby(keys[:end], lambda key: bool(key.text) or key.name in characters):
        if is_text:
            joined.append(pasted("".join(key.text or characters[key.name] for key in run)))
        else:
            joined += run
    return joined + keys[end:]


def key_of(token: str) -> Key:
    if token == ESC or not token.startswith(ESC):
        return plain_key(token)
    if len(token) == 2 or token[1] == ESC:
        inner = key_of(token[1:])
        return Key(f"alt+{inner.text or inner.name}")
    if token.startswith("\x1b[["):
        return Key("")
    if token.startswith("\x1b[M") and len(token) == 6:
        return Key(WHEEL.get(ord(token[3]) - 32, ""))
    if token[1] == "O" and token[2] in APPLICATION_KEYPAD:
        return plain_key(APPLICATION_KEYPAD[token[2]])
    first, second, third = numbers_in(token)
    modifiers = second - 1
    final = token[-1]
    if token[2] == "<":
        return Key(WHEEL.get(first, ""))
    if final == "u":  # kitty's form for a key with modifiers,
        return numbered_key(first, modifiers)
    if final == "~" and first == 27:  # and xterm's.
        return numbered_key(third, modifiers)
    if final == "~":
        return modified(TILDE_KEYS.get(first, ""), modifiers)
    return modified(LETTER_KEYS.get(final, ""), modifiers)


def plain_key(token: str) -> Key:
    point = ord(token[0])
    if point in CONTROL_KEYS:
        return Key(CONTROL_KEYS[point])
    if point < 32:
        return Key(f"ctrl+{chr(point + 96)}")
    return Key("text", token)


def numbers_in(token: str) -> list[int]:
    """A sequence's first three parameters. One that is left out is 1."""
    numbers = [1, 1, 1]
    for index, field in enumerate(token[2:-1].strip("<").split(";")[:3]):
        # After ":", kitty gives the same key on a Latin layout, so that Ctrl+C works on any.
        digits = field.rpartition(":")[2][:9]
        if digits.isdecimal():
            numbers[index] = int(digits)
    return numbers


def numbered_key(point: int, modifiers: int) -> Key:
    if point in KITTY_KEYPAD:
        point = ord(KITTY_KEYPAD[point])
    if point in NUMBERED_KEYS:
        return modified(NUMBERED_KEYS[point], modifiers)
    if not 32 <= point < 0xD800:
        return Key("")
    if modifiers & (CTRL | ALT):
        return modified(chr(point).lower(), modifiers & ~SHIFT)
    return Key("text", chr(point))


def modified(name: str, modifiers: int) -> Key:
    if not name:
        return Key("")
    prefixes = [prefix for bit, prefix in MODIFIERS.items() if modifiers & bit]
    name = "".join(prefixes) + name
    return Key(SAME_KEYS.get(name, name))


# --- Dialogs ---
# A dialog takes the editor's place, and has an editor of its own. So nothing typed into one, such as a key, can reach
# the draft or its history.

MENU_ROWS = 14  # The thirteen ways to log in fit.
MENU_MIN_WIDTH = 50
MENU_STEPS = {"up": UP, "ctrl+p": UP, "down": DOWN, "ctrl+n": DOWN, "tab": DOWN}


class Dialog(Generic[T]):
    """By itself it asks nothing: its title says what is being waited for."""

    def __init__(self, title: str, secret: bool = False) -> None:
        self.title = title
        self.editor = Editor(masked=secret)
        self.answer: Future[T] = Future()

    def press(self, key: Key) -> None:
        pass

    def rows(self, width: int, height: int) -> list[Row]:
        return []


class TextDialog(Dialog[str]):
    def press(self, key: Key) -> None:
        if key.name == "enter":
            self.answer.resolve(self.editor.text)
        else:
            self.editor.press(key)


class Choice(NamedTuple, Generic[T]):
    label: str
    note: str
    value: T


class Menu(Dialog[T]):
    """A list that typing filters. `choices` is given what is typed, and asked each time, since a list may grow."""

    def __init__(self, title: str, choices: Callable[[str], Sequence[Choice[T]]]) -> None:
        super().__init__(title)
        self._choices = choices
        self._selected = 0

    def press(self, key: Key) -> None:
        if key.name == "enter":
            matches = self._matches()
            if matches:
                self.answer.resolve(matches[self._selected % len(matches)].value)
        elif key.name in MENU_STEPS:
            self._selected += MENU_STEPS[key.name]
        else:
            self.editor.press(key)
            self._selected = 0

    def rows(self, width: int, height: int) -> list[Row]:
        height = min(height, MENU_ROWS)
        matches = self._matches()
        if not matches:
            return layout(Piece(one_row, "nothing matches", DIM, "  "), width)[:height]
        selected = self._selected % len(matches)
        top = max(0, min(selected - height // 2, len(matches) - height))
        pieces = []
        for index, choice in enumerate(matches[top : top + height], top):
            if index == selected:
                pieces.append(Piece(one_row, choice.label, CYAN | BOLD, "› ", CYAN, choice.note))
            else:
                pieces.append(Piece(one_row, choice.label, PLAIN, "  ", CYAN, choice.note))
        sizes = [(width_of(piece.text), width_of(piece.note)) for piece in pieces]
        widest = max((max(label, note) + note for label, note in sizes), default=0)  # A note gets half at most.
        return rows_of(pieces, min(width, max(MENU_MIN_WIDTH, widest + 10)))

    def _matches(self) -> Sequence[Choice[T]]:
        matches = self._choices(self.editor.text.strip())
        for word in self.editor.text.lower().split():
            matches = [choice for choice in matches if word in choice.label.lower() or word in choice.note.lower()]
        return matches


def menu_of(title: str, choices: Sequence[Choice[T]]) -> Menu[T]:
    return Menu(title, lambda typed: choices)


def model_choices(snapshot: Snapshot, typed: str) -> list[Choice[ModelRef]]:
    """The current model comes first. Any model can be named, as PROVIDER/ID, even if no list has it."""
    current = snapshot["lane"]["configuration"]["model"]
    choices = []
    for listed in snapshot["models"]["models"]:
        model: ModelRef = {"provider": listed["provider"], "modelId": listed["modelId"]}
        note = round_figure(listed["contextWindow"])
        if model == current:
            note = f"current · {note}"
        choices.append(Choice(f"{model['provider']}/{model['modelId']}", note, model))
    choices.sort(key=lambda choice: (choice.label != typed, choice.value != current))
    named = named_model(typed)
    providers = [account["id"] for account in snapshot["models"]["accounts"]]
    if named and named["provider"] in providers and all(choice.label != typed for choice in choices):
        choices.append(Choice(typed, "not listed", named))
    return choices


def named_model(typed: str) -> ModelRef | None:
    provider, _, model_id = typed.partition("/")
    if provider and model_id and len(typed.split()) == 1:
        return {"provider": provider, "modelId": model_id}
    return None


def login_choice(account: Account) -> Choice[Account]:
    note = "API key"
    if account["local"]:
        note = "local server"
    elif account["authType"] == "oauth":
        note = "in the browser"
    if account["configured"]:
        note = f"✓ {account.get('source', 'set up')} · {note}"
    return Choice(account["name"], note, account)


def rewind_choices(branch: list[Entry]) -> list[Choice[tuple[int, str]]]:
    """Each prompt, newest first, with its index in the branch and its text. After a paste, the last line says most."""
    choices = []
    for index, entry in enumerate(branch):
        if entry["type"] == "message" and is_prompt(entry["message"]):
            prompt = text_of(entry["message"])
            start, *last_line = prompt.strip().rsplit("\n", 1)
            choices.append(Choice(start[:500], "".join(last_line)[:500], (index, prompt)))
    return choices[::-1]


# --- Cells ---
# A terminal is a grid of cells, and a character may take none, one or two of them. Everything that is drawn is measured
# here, and everything from outside is first made harmless here: a model's text must not be able to drive the terminal.

PICTURES = {point: 0x2400 + point for point in range(32) if chr(point) not in "\t\n"}
PICTURES |= dict.fromkeys((*range(127, 160), *range(0x2028, 0x202F), *range(0x2066, 0x206A)), 0xFFFD)


@functools.lru_cache(1024)
def layout(piece: Piece, width: int) -> list[Row]:
    """A piece's rows, with a margin of one cell on each side."""
    lead = piece.lead[: width // 2]
    indent = " " * width_of(lead)
    if lead.strip() == "│":  # A quotation's bar goes all the way down.
        indent = lead
    rows = []
    for row in piece.draw(piece, max(1, width - width_of(lead) - 2)):
        rows.append(clip([(f" {lead}", piece.lead_style), *row], width))
        lead = indent
    return rows


def rows_of(pieces: Iterable[Piece], width: int) -> list[Row]:
    return [row for piece in pieces for row in layout(piece, width)]


def wrapped(piece: Piece, width: int) -> list[Row]:
    return wrap([(visible(piece.text), piece.style)], width)


def one_row(piece: Piece, width: int) -> list[Row]:
    note = shorten(visible(piece.note), width // 2)
    text = visible(piece.text[: 4 * width + 100])  # Enough to fill the row, even if much of it takes no cell.
    return [with_note([(shorten(text, room_beside(note, width)), piece.style)], note, width)]


def two_rows(piece: Piece, width: int) -> list[Row]:
    text = shorten(visible(piece.text[: 8 * width + 100]), 2 * width)
    return wrap([(text, piece.style)], width, at_spaces=False)


def no_rows(piece: Piece, width: int) -> list[Row]:
    return []


BLANK = Piece(wrapped)
NOTHING = Piece(no_rows)


def room_beside(note: str, width: int) -> int:
    if note:
        return width - width_of(note) - 2
    return width


def with_note(row: Row, note: str, width: int) -> Row:
    if not note:
        return row
    padding = " " * (width - row_width(row) - width_of(note))
    return [*row, (padding, PLAIN), (note, DIM)]


def plain_pieces(text: str, style: int = PLAIN, lead: str = "", lead_style: int = PLAIN) -> list[Piece]:
    pieces = []
    start = 0
    while start < len(text):
        line, start = line_at(text, start)
        pieces.append(Piece(wrapped, line, style, lead, lead_style))
        lead = " " * len(lead)
    return pieces


def line_at(text: str, start: int) -> tuple[str, int]:
    """The line at `start`, or as much of it as a piece holds, and where the next begins."""
    limit = start + PIECE_CHARACTERS
    newline = text.find("\n", start, limit)
    if newline >= 0:
        return text[start:newline].removesuffix("\r"), newline + 1
    if len(text) <= limit:
        return text[start:], len(text)
    space = text.rfind(" ", limit - 200, limit)
    if space >= 0:
        limit = space + 1
    return text[start:limit], limit


def visible(text: str) -> str:
    """One line that is safe to draw."""
    if text.isprintable():
        return text
    text = well_formed(printable(text).expandtabs(len(INDENT)))
    return text.replace("\n", " ").replace("\u2028", " ").replace("\u2029", " ")


def pictured(text: str) -> str:
    """With one picture for each control character. It is for a draft or a command, of which nothing may be hidden."""
    return text.translate(PICTURES)


def well_formed(text: str) -> str:
    """With no lone surrogate, which JSON and file names can hold and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


@functools.lru_cache(4096)
def cells(character: str) -> int:
    if character == "\t":
        return len(INDENT)
    if character == "\xad":  # Terminals show a soft hyphen.
        return 1
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    if "\u1160" <= character <= "\u11ff":  # The later parts of a Korean syllable.
        return 0
    if unicodedata.east_asian_width(character) in ("W", "F"):
        return 2
    return 1


def is_one_cell_each(text: str) -> bool:
    return text.isascii() and "\t" not in text


@functools.lru_cache(1024)
def width_of(text: str) -> int:
    if is_one_cell_each(text):
        return len(text)
    return sum(map(cells, text))


def row_width(row: Row) -> int:
    return sum(width_of(text) for text, _ in row)


def fit(text: str, start: int, width: int) -> int:
    """Where the longest run from `start` that fits in `width` cells ends."""
    width = max(0, width)
    if is_one_cell_each(text[start : start + width + 1]):
        return min(len(text), start + width)
    for end in range(start, len(text)):
        width -= cells(text[end])
        if width < 0:
            return end
    return len(text)


def row_bounds(text: str, width: int, at_spaces: bool = True) -> list[tuple[int, int]]:
    """Cut a line into rows. The space at a break stays with the row before, and may hang over its edge."""
    bounds: list[tuple[int, int]] = []
    start = 0
    while True:
        end = max(fit(text, start, width), start + 1)
        if at_spaces and end < len(text) and cells(text[end]) < 2:  # Chinese and Japanese break anywhere.
            space = text.rfind(" ", start, end + 1)
            if space > start:
                end = space + 1
        if end >= len(text):
            return [*bounds, (start, len(text))]
        bounds.append((start, end))
        start = end


def wrap(spans: Row, width: int, at_spaces: bool = True) -> list[Row]:
    rows = []
    unplaced = spans[::-1]
    for start, end in row_bounds("".join(text for text, _ in spans), width, at_spaces):
        row = []
        wanted = end - start
        while wanted > 0:
            text, style = unplaced.pop()
            if len(text) > wanted:
                unplaced.append((text[wanted:], style))
            row.append((text[:wanted], style))
            wanted -= len(text)
        rows.append(row)
    return rows


def clip(row: Row, width: int) -> Row:
    if row_width(row) <= width:
        return row
    clipped = []
    for text, style in row:
        kept = text[: fit(text, 0, width)]
        clipped.append((kept, style))
        if kept != text:
            break
        width -= width_of(kept)
    return clipped


def shorten(text: str, width: int) -> str:
    if fit(text, 0, width) == len(text):
        return text
    return text[: fit(text, 0, width - 1)] + "…"


def take(limit: int, items: Iterable[T]) -> list[T]:
    return list(itertools.islice(items, limit))


def count(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"


def duration(milliseconds: int) -> str:
    minutes, seconds = divmod(max(0, milliseconds) // 1000, 60)
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s"


def dollars(amount: float) -> str:
    if 0 < amount < 0.1:
        return f"${amount:.3f}"
    return f"${amount:.2f}"


def round_figure(number: int) -> str:
    for size, unit in ((1_000_000, "M"), (1000, "k")):
        if number >= 10 * size:
            return f"{number / size:.0f}{unit}"
        if number >= size:
            return f"{number / size:.1f}{unit}"
    return str(number)


# --- The terminal ---
# The only code that touches the device. It sets modes that would make a shell unusable, so every way of leaving, even
# for a moment, goes through `close`. The device may vanish at any time; writing then does nothing, and it is reading
# that reports the hangup.

STDIN = 0
STDOUT = 1
STDERR = 2
MODES_ON = "\x1b[?2004h\x1b[?1000h\x1b[?1006h"  # Bracketed paste, and the mouse for its wheel.
MODES_OFF = "\x1b[?1006l\x1b[?1000l\x1b[?2004l"
KEY_MODES_ON = "\x1b[>5u\x1b[>4;2m"  # kitty's and xterm's ways to ask that Shift+Enter differ from Enter.
KEY_MODES_OFF = "\x1b[>4m\x1b[<u"
MID_TONES = {RED: 167, GREEN: 35, YELLOW: 172, BLUE: 32, MAGENTA: 134, CYAN: 31}  # Legible on dark and on light.
CLIPBOARD_PROGRAMS = (["pbcopy"], ["wl-copy"], ["xclip", "-selection", "clipboard"])


class Terminal:
    """Owns curses, the terminal's modes and its keyboard."""

    def __init__(self, loop: Loop) -> None:
        self.is_ours = False  # And not the shell's, or another program's.
        self._loop = loop
        self._keyboard: Keyboard | None = None
        self._has_key_modes = not os.environ.get("TERM", "").startswith(("vt", "linux"))
        self._window = start_curses()
        self._attributes = curses_attributes(start_colours())
        self._drawn: list[Row] = []
        self._take()

    def listen(self, on_key: Callable[[Key], None], on_hangup: Callable[[], None]) -> None:
        self._keyboard = Keyboard(self._loop, on_key, on_hangup)
        self._keyboard.start()

    def size(self) -> tuple[int, int]:
        height, width = self._window.getmaxyx()
        return width, height

    def resize(self) -> None:
        """It also makes the next `draw` repaint everything."""
        if not self.is_ours:
            return
        with suppress(OSError, curses.error):
            columns, lines = os.get_terminal_size(STDOUT)
            curses.resize_term(lines or 24, columns or 80)
        self._window.clear()
        self._drawn = []

    def draw(self, frame: View) -> None:
        for y, row in enumerate(frame.rows):
            if y >= len(self._drawn) or row != self._drawn[y]:
                self._draw_row(y, row)
        self._drawn = frame.rows
        with suppress(curses.error):
            self._window.move(frame.y, frame.x)
        with suppress(curses.error):
            self._window.refresh()

    def _draw_row(self, y: int, row: Row) -> None:
        with suppress(curses.error, UnicodeError):  # curses reports the bottom right cell, having drawn it.
            self._window.move(y, 0)
            self._window.clrtoeol()
            for text, style in row:
                self._window.addstr(text, self._attributes[style])

    def write(self, text: str) -> None:
        data = text.encode(errors="replace")
        with suppress(OSError):
            while data:
                data = data[os.write(STDOUT, data) :]

    def copy(self, text: str) -> None:
        """By OSC 52, which works over ssh, and by a clipboard program for terminals that lack it."""
        import base64
        from subprocess import DEVNULL, SubprocessError, run

        data = text.encode(errors="replace")
        self.write(f"\x1b]52;c;{base64.b64encode(data).decode()}\a")
        for program in CLIPBOARD_PROGRAMS:
            with suppress(OSError, SubprocessError):
                run(program, input=data, stdout=DEVNULL, stderr=DEVNULL, timeout=2, check=True)
                return

    async def run(self, program: str, *arguments: str, piped: str | None = None) -> None:
        """Lend the terminal to a program that the user chose. The loop goes on, so the replica keeps up meanwhile."""
        import subprocess

        script = f'{program} "$@"'
        if not re.search(r"[;&|(\n]", program):  # Or dash stays in between, and gets the signals meant for the program.
            script = f"exec env {script}"
        command = ["/bin/sh", "-c", script, "sh", *arguments]
        stdin = subprocess.PIPE if piped else None
        # With -F, less would exit on a short text, which the next frame would then cover.
        env = os.environ | {"LESS": f"{os.environ.get('LESS', '')} -+F"}
        with self.lent():
            process = subprocess.Popen(command, stdin=stdin, env=env, encoding="utf-8", errors="replace")
            try:
                await self._loop.in_thread(lambda: process.communicate(piped))
            finally:
                process.terminate()  # If mini is ending, the program must not be left to fight the shell for keys.
        if process.returncode:
            raise Failure(f"{program} exited with status {process.returncode}.")

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Give up the terminal for a while, and the signals that its keys send."""
        self.close()
        handlers = {signal.SIGTSTP: signal.signal(signal.SIGTSTP, signal.SIG_DFL)}
        for number in (signal.SIGINT, signal.SIGQUIT):
            handlers[number] = signal.signal(number, lambda *_: None)  # SIG_IGN would be inherited.
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            self._take()

    def close(self) -> None:
        if not self.is_ours:
            return
        self.is_ours = False
        if self._keyboard:
            self._keyboard.stop()
        self.write(MODES_OFF)
        if self._has_key_modes:
            self.write(KEY_MODES_OFF)
        with suppress(curses.error):
            curses.endwin()

    def _take(self) -> None:
        self.is_ours = True
        with suppress(curses.error):
            self._window.refresh()
            curses.reset_prog_mode()
        self.write(MODES_ON)
        if self._has_key_modes:
            self.write(KEY_MODES_ON)
        if self._keyboard:
            self._keyboard.start()
        self.resize()


class Keyboard:
    """Owns the reading of stdin, and the timer that tells Esc from the start of a sequence."""

    def __init__(self, loop: Loop, on_key: Callable[[Key], None], on_hangup: Callable[[], None]) -> None:
        self._loop = loop
        self._on_key = on_key
        self._on_hangup = on_hangup
        self._decoder = KeyDecoder(is_remote="SSH_CONNECTION" in os.environ or "SSH_TTY" in os.environ)
        self._timer: Timer | None = None
        self._listening = False

    def start(self) -> None:
        self._listening = True
        self._loop.watch(STDIN, self._read)

    def stop(self) -> None:
        self._listening = False
        self._loop.unwatch(STDIN)

    def _read(self) -> None:
        try:
            data = os.read(STDIN, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.stop()
            self._on_hangup()
            return
        if self._timer:
            self._timer.cancel()
        self._deliver(self._decoder.feed(data))
        wait_s = self._decoder.wait_s()
        if wait_s:
            self._timer = self._loop.later(wait_s, lambda: self._deliver(self._decoder.give_up()))

    def _deliver(self, keys: list[Key]) -> None:
        for key in keys:
            if self._listening:  # An earlier key may have given the terminal away.
                self._on_key(key)


def start_curses() -> curses.window:
    for name in ("", "C.UTF-8", "en_US.UTF-8"):  # curses needs a UTF-8 locale to measure characters.
        with suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, name)
        if locale.nl_langinfo(locale.CODESET) == "UTF-8":
            break
    window = open_window()
    window.encoding = locale.nl_langinfo(locale.CODESET)
    window.idlok(True)  # Scroll the terminal, rather than redraw every row.
    curses.raw()
    curses.noecho()
    curses.nonl()
    curses.typeahead(-1)  # mini reads the input, so curses must not wait for it to be drained.
    curses.endwin()  # Until it has been left and resumed once, ncurses makes a write for every cursor movement.
    return window


def open_window() -> curses.window:
    own = os.environ.get("TERM", "")
    names = [own, "xterm-256color", "xterm", "vt100"]  # Over ssh, the box may not know a new terminal.
    if own in ("", "dumb", "unknown"):
        names[0] = "vt100"
    for name in names:
        with suppress(curses.error):
            curses.setupterm(name, STDOUT)
            os.environ["TERM"] = name
            window = curses.initscr()
            os.environ["TERM"] = own
            return window
    raise Failure(f"There is no terminfo entry for TERM={own}, nor for xterm. Install ncurses-base, or use -p.")


def start_colours() -> bool:
    if not curses.has_colors() or os.environ.get("NO_COLOR"):
        return False
    try:
        curses.start_color()
        curses.use_default_colors()
        for colour, tone in MID_TONES.items():
            shade = tone if curses.COLORS >= 256 else colour
            curses.init_pair(colour, shade, -1)
    except curses.error:
        return False
    return True


def curses_attributes(coloured: bool) -> list[int]:
    """Indexed by style: each attribute's bit doubles the table."""
    attributes = [0] * (COLOUR_BITS + 1)
    if coloured:
        attributes = [curses.color_pair(colour) for colour in range(COLOUR_BITS + 1)]
    italic = getattr(curses, "A_ITALIC", 0)  # The ncurses of macOS has none.
    for flag in (curses.A_BOLD, curses.A_DIM, italic, curses.A_UNDERLINE):
        attributes += [attribute | flag for attribute in attributes]
    return attributes


def open_browser(url: str) -> None:
    """Only a graphical one: the webbrowser module would start a text browser in this terminal."""
    from subprocess import DEVNULL, Popen

    if sys.platform == "darwin":
        opener = "open"
    elif os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        opener = "xdg-open"
    else:
        return
    with suppress(OSError):
        Popen([opener, url], stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
