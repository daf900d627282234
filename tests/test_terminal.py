"""The whole product in tmux."""

import os
import shutil
import signal
import subprocess

import pytest
from harness import KEY, LINUX, PATIENCE_S, eventually, process_table, running
from scripted import Say, error, use

pytestmark = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")


def opened(box, *flags, **env):
    return box.pane(*flags, **env).shows("actor", "context")  # The shell's echo of the flags may name the model too.


def last_prompt(box, count=1):
    return box.requests(count)[count - 1].body["messages"][-1]["content"]


def modes(pane):
    return pane.tmux("display", "-p", "#{alternate_on}#{mouse_any_flag}").strip()


def test_two_terminals_share_a_session_and_continue_brings_it_back(box):
    (box.cwd / "f.py").write_text("a = 1\n")
    box.script(use("edit", path="f.py", edits=[{"oldText": "1", "newText": "2"}]), Say("It is **changed**."))
    first, second = opened(box), opened(box)
    first.type("change it", "Enter")
    for pane in (first, second):
        pane.shows("> change it", "edit f.py", "+1 -1", "1 - a = 1", "1 + a = 2", "It is changed.")
        assert modes(pane) == "11"
        pane.type("C-d").shows("--session", "status=0")
        assert modes(pane) == "00"
    opened(box, "--continue").shows("It is changed.").type("Up", " again", "Enter")
    assert last_prompt(box, 3) == "change it again"


@pytest.mark.parametrize(
    "env",
    [{"TERM": "linux"}, {"TERM": "vt100"}, {"TERM": "not-yet-invented"}, {"LC_ALL": "C"}, {"NO_COLOR": "1"}],
    ids=lambda env: "=".join(*env.items()),
)
def test_terminals_and_locales(box, env):
    box.script(Say("`wide` 漢字"))
    pane = opened(box, **env).type("é?", "Enter").shows("wide 漢字")
    assert last_prompt(box) == "é?"
    assert ("[3" in pane.tmux("capture-pane", "-pe").replace("[39m", "")) == (
        env not in ({"TERM": "vt100"}, {"NO_COLOR": "1"})
    )
    pane.type("C-c").shows("status=0")


def test_a_large_paste_arrives_whole_and_does_not_send(box):
    text = "".join(f"\tline {n} 漢\n" for n in range(20_000)) + "the end"
    pane = opened(box).paste(text).shows("the end")
    assert not box.model.requests
    pane.type("C-j", "more", "Enter")
    assert last_prompt(box) == text + "\nmore"


def test_queues_are_shown_and_given_back(box):
    box.script(Say("busy", ending="hang"))
    pane = opened(box).type("go", "Enter").shows("busy", "working")
    pane.type("sooner", "Enter").shows("[steer] sooner").type("later", "M-Enter").shows("[follow-up] later")
    pane.type("Escape").shows("Aborted.", "> sooner").type("Enter")
    assert last_prompt(box, 2) == "sooner\n\nlater"


def test_a_retry_counts_down_and_a_failure_returns_the_queue(box):
    box.script(error(503, "one moment", retry_after=3), error(401, "wrong key"))
    pane = opened(box).type("go", "Enter").shows("one moment", "retry 2 of 6 in")
    pane.type("queued", "M-Enter").shows("wrong key", "/login").hides("[follow-up]").shows("> queued")


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_a_crash_keeps_the_draft_and_says_that_the_run_resumed(box, victim):
    box.connect()
    box.script(Say("first try", ending="hang"), Say("second try"))
    pane = opened(box).type("go", "Enter").shows("first try").type("my draft")
    box.crash(victim)
    pane.shows("second try", "resumed", "my draft")


def test_a_crash_in_a_session_that_was_never_used(box):
    box.connect()
    pane = opened(box, "--model", "scripted/actor-2")
    box.crash("server")
    pane.type("hello", "Enter").shows("done")
    assert box.model.requests[0].body["model"] == "actor-2"


def test_the_first_screen_leads_to_a_working_model(box):
    box.providers(groq={"baseUrl": box.model.url})
    pane = box.pane("--trace", "../trace").shows("Anthropic", "Ollama", "vLLM")
    pane.type("groq", "Enter").shows("API key for Groq").paste(KEY).shows("•" * len(KEY))
    pane.type("Enter").shows("Groq is ready").type("Up", "hi", "Enter").shows("done")
    assert last_prompt(box) == "hi" and KEY not in pane.text() + (box.root / "trace").read_text()
    pane.type("/logout", "Enter").shows("log out of").type("Enter").shows("Logged out")


def test_model_thinking_rewind_and_new(box):
    pane = opened(box).type("one", "Enter").shows("done")
    pane.type("C-l").shows("scripted/listed").type("list", "Enter").hides("scripted/listed").shows("listed · ")
    pane.type("BTab").shows("listed · low").type("two", "Enter")
    assert [box.requests(2)[1].body[name] for name in ("model", "reasoning_effort")] == ["listed", "low"]
    eventually(lambda: pane.text().count("done") == 2)
    pane.type("/rew", "Tab", "Enter").shows("go back").type("Enter").shows("Went back", "> two")
    assert pane.text().split().count("done") == 1
    pane.type("C-c", "/new", "Enter").hides("done").type("/usr is a prompt", "Enter")
    assert [m["content"] for m in box.requests(3)[2].body["messages"][1:]] == ["/usr is a prompt"]


def test_suspend_and_the_external_editor_leave_the_run_alone(box):
    box.script(lambda request: box.model.released.wait(30) and Say("meanwhile"))
    (box.root / "editor").write_text("printf ' edited\\r\\n' >> \"$1\"")
    pane = opened(box, EDITOR=f"sh {box.root}/editor").type("go", "Enter").shows("working")
    pane.type("draft", "C-z").hides("working")
    assert modes(pane) == "00"
    box.model.released.set()
    pane.type("fg", "Enter").shows("meanwhile", "> draft").type("C-g").shows("> draft edited").type("Enter")
    assert last_prompt(box, 2) == "draft edited" and modes(pane) == "11"


def test_a_long_session_reopens_whole(box):
    wire = box.attach()
    for n in range(20):
        wire.call("lane.prompt", f"prompt {n}.")
    pane = opened(box, "-c").shows("prompt 19.").type("more", "Enter").shows("> more", "done")
    box.requests(21)
    pane.type(*["PPage"] * 6).shows("prompt 0.").type(*["Up"] * 21, "Enter")
    assert last_prompt(box, 22) == "prompt 0."


def test_scrolling_and_resizing(box):
    box.script(Say("".join(f"row {n}.\n" for n in range(200))))
    pane = opened(box).type("go", "Enter").shows("row 199.").type("PPage").shows("more below").hides("row 199.")
    for width, height in ((2, 2), (50, 12)):
        pane.tmux("resize-window", "-x", width, "-y", height)
    pane.shows("more below").type(*["NPage"] * 12).shows("row 199.", "actor")


def test_closing_the_terminal_ends_the_presentation_and_its_worker(box):
    box.connect()
    pane = opened(box)
    (worker,) = box.workers()
    pane.tmux("kill-server")
    eventually(lambda: worker not in process_table())


def after_a_bad_turn(box):
    """A terminal whose model has changed one file and made another, with the list of prompts open."""
    (box.cwd / "old.py").write_text("a = 1\n")
    spoil = use("edit", path="old.py", edits=[{"oldText": "1", "newText": "2"}])
    box.script(spoil, use("write", path="new.py", content="b\n"), Say("all spoilt"))
    return opened(box).type("spoil it", "Enter").shows("all spoilt").type("/rewind", "Enter").shows("which prompt?")


def test_rewind_puts_the_files_back(box):
    pane = after_a_bad_turn(box).type("Enter").shows("put 2 files back", "commands are not undone")
    pane.type("Enter").shows("Put back: new.py, old.py", "> spoil it").hides("all spoilt")
    assert {path.name: path.read_text() for path in box.cwd.iterdir()} == {"old.py": "a = 1\n"}


def test_rewind_can_keep_the_files(box):
    pane = after_a_bad_turn(box).type("Enter").shows("put 2 files back")
    pane.type("Down", "Enter").shows("Kept as they are: new.py, old.py")
    assert (box.cwd / "old.py").read_text() == "a = 2\n"


def test_rewind_names_a_file_that_it_left_alone(box):
    pane = after_a_bad_turn(box).type("Enter").shows("put 2 files back")
    (box.cwd / "old.py").write_text("the user's own\n")
    pane.type("Enter").shows("Put back: new.py", "not writable: old.py")


def test_a_rewind_that_is_cancelled_at_its_last_question_changes_nothing(box):
    pane = after_a_bad_turn(box).type("Enter").shows("put 2 files back").type("Escape").hides("put 2 files back")
    assert len(box.attach(latest=True).texts("user")) == 1
    pane.shows("all spoilt")


def test_rewind_refuses_if_the_session_has_moved_on(box):
    pane = after_a_bad_turn(box).type("Enter").shows("put 2 files back")
    box.attach(latest=True).call("lane.prompt", "from elsewhere")
    pane.shows("from elsewhere").type("Enter").shows("nothing was undone")
    assert (box.cwd / "new.py").exists()


needs_linux = pytest.mark.skipif(not LINUX, reason="finds a box's processes through /proc")
UNTIL_GO = "echo begun-$((1+1)); until [ -e go ]; do sleep 0.05; done; touch finished"


def in_mid_command(box, **env):
    box.connect()
    box.script(use("bash", command=UNTIL_GO), Say("all through"))
    return opened(box, **env).type("work", "Enter").shows("begun-2")


def presentations(box):
    """Terminals and stand-ins. The server is one that the box started, and so is told apart by its flag."""
    start = " ".join(box.command)
    return {pid for pid, words in box.processes().items() if words.startswith(start) and "--serve" not in words}


def hang_up(box, pane):
    """Returns once the process that had the terminal is gone."""
    before = presentations(box)
    pane.tmux("kill-server")
    eventually(lambda: before - presentations(box))


def saved_drafts(box):
    return [path for path in box.state.glob("drafts/*/*") if path.name == "draft.md"]


def wait_for_draft(box, text):
    eventually(lambda: [path.read_text() for path in saved_drafts(box)] == [text])


def let_finish(box):
    (box.cwd / "go").touch()
    eventually((box.cwd / "finished").exists)


@needs_linux
def test_a_run_outlives_a_hangup_and_then_nothing_lingers(box):
    hang_up(box, in_mid_command(box))
    let_finish(box)
    eventually(lambda: not presentations(box) and not box.workers())
    opened(box, "--continue").shows("all through")


@needs_linux
def test_a_run_outlives_a_hangup_in_the_external_editor_and_so_does_the_text(box):
    (box.root / "editor").write_text('echo "saved outside" > "$1"; echo editing; exec sleep 600')
    hang_up(box, in_mid_command(box, EDITOR=f"sh {box.root}/editor").type("C-g").shows("editing"))
    let_finish(box)
    opened(box, "--continue").shows("all through", "> saved outside")


@needs_linux
def test_a_follow_up_is_seen_out_too(box):
    hang_up(box, in_mid_command(box).type("and then this", "M-Enter").shows("[follow-up]"))
    let_finish(box)
    assert last_prompt(box, 3) == "and then this"


@needs_linux
def test_input_that_was_not_acknowledged_at_a_hangup_is_still_delivered(box):
    box.connect()
    pane = opened(box)
    box.server.send_signal(signal.SIGSTOP)
    pane.type("in the nick of time", "Enter").hides("in the nick of time")
    hang_up(box, pane)
    box.server.kill()
    assert last_prompt(box) == "in the nick of time"


@needs_linux
def test_a_stand_in_leaves_input_in_the_queue_of_a_failed_run(box):
    box.connect()
    box.script(use("bash", command=UNTIL_GO), error(401, "wrong key"))
    pane = opened(box).type("work", "Enter").shows("begun-2").type("keep me", "M-Enter").shows("[follow-up]")
    hang_up(box, pane)
    let_finish(box)
    eventually(lambda: not presentations(box))
    assert [queued["kind"] for queued in box.attach(latest=True).first_snapshot["lane"]["queues"]] == ["followUp"]


@needs_linux
def test_a_stand_in_carries_the_run_through_a_crash(box):
    hang_up(box, in_mid_command(box))
    box.crash("worker")
    box.requests(2)
    eventually(lambda: not presentations(box))


@needs_linux
def test_a_stand_in_leaves_when_a_terminal_joins(box):
    in_mid_command(box).type("/detach", "Enter").shows("The run goes on", "status=0")
    (stand_in,) = presentations(box)
    pane = opened(box).shows("begun-2")
    eventually(lambda: stand_in not in presentations(box))
    let_finish(box)
    pane.shows("all through")


@needs_linux
def test_quitting_in_mid_run_leaves_no_stand_in(box):
    in_mid_command(box).type("/quit", "Enter").shows("status=0")
    eventually(lambda: not presentations(box) and not box.workers())


def test_new_is_refused_where_it_would_pause_a_run(box):
    in_mid_command(box).type("/new", "Enter").shows("/new would pause this run", "begun-2")


def test_new_leaves_a_run_to_another_terminal(box):
    first = in_mid_command(box)
    opened(box).shows("begun-2").type("/new", "Enter").hides("begun-2")
    let_finish(box)
    first.shows("all through")


@needs_linux
def test_a_draft_comes_back_after_a_kill(box):
    box.connect()
    opened(box).type("half a thought")
    wait_for_draft(box, "half a thought")
    (terminal,) = presentations(box)
    os.kill(terminal, signal.SIGKILL)
    eventually(lambda: not presentations(box))
    opened(box).shows("> half a thought")


def test_a_draft_that_was_sent_leaves_no_file(box):
    pane = opened(box).type("a whole thought")
    wait_for_draft(box, "a whole thought")
    pane.type("Enter").shows("done")
    eventually(lambda: not list(box.state.glob("drafts/*")))


@needs_linux
def test_what_is_typed_into_a_dialog_is_not_saved(box):
    box.providers(groq={"baseUrl": box.model.url})
    box.connect()
    pane = box.pane().shows("Anthropic").type("groq", "Enter").shows("API key for Groq").type(KEY).shows("•" * len(KEY))
    hang_up(box, pane)
    assert not saved_drafts(box)


def test_text_saved_in_an_editor_that_exits_badly_is_kept(box):
    (box.root / "editor").write_text('echo "a careful request" > "$1"; exit 1')
    opened(box, EDITOR=f"sh {box.root}/editor").type("C-g").shows("> a careful request", "exited with status 1")


def test_a_prompt_on_the_command_line_is_sent_and_is_never_a_command(box):
    opened(box, "!touch made").shows("> !touch made", "done")
    assert last_prompt(box) == "!touch made"


def test_with_no_model_the_command_lines_prompt_waits_in_the_editor(box):
    box.providers()
    box.pane("fix it").shows("choose a provider", "[draft] fix it").type("Escape").shows("> fix it")


def test_a_shell_command_is_shown_in_every_terminal_and_reaches_the_model_later(box):
    first, second = opened(box), opened(box)
    first.type("!echo mine-$((6*7))").shows("enter runs this in the shell").type("Enter")
    second.shows("● ! echo", "mine-42").hides("running")
    assert not box.model.requests
    second.type("what was that?", "Enter")
    assert "mine-42" in box.requests(1)[0].text


def test_a_shell_command_that_is_refused_while_busy_can_be_sent_again(box):
    pane = in_mid_command(box).type("!echo mine-$((6*7))", "Enter").shows("✗", "> !echo mine")
    let_finish(box)
    pane.shows("all through", "enter runs this in the shell").type("Enter").shows("mine-42")


def test_a_pasted_bang_is_a_prompt(box):
    opened(box).paste("!touch made").shows("!touch made", "sends this to the model").type("Enter")
    assert last_prompt(box) == "!touch made"


def test_an_unknown_word_stays_in_the_editor_until_a_space_makes_it_a_prompt(box):
    pane = opened(box).type("/claer", "Enter").shows("There is no command /claer", "start it with a", "> /claer")
    pane.type("C-a", " ", "Enter")
    assert last_prompt(box) == " /claer"


def test_help_fits_a_terminal_of_80_by_24(box):
    pane = opened(box)
    pane.tmux("resize-window", "-x", 80, "-y", 24)
    pane.hides("─" * 80).type("/help", "Enter").shows("/model PROVIDER/ID", "!COMMAND", "Ctrl+O")


def test_the_escape_that_closes_the_help_does_not_abort_the_run_behind_it(box):
    pane = in_mid_command(box).type("/help", "Enter").shows("!COMMAND").type("Escape").hides("!COMMAND")
    (box.cwd / "go").touch()
    pane.shows("all through")


def test_quitting_in_mid_run_says_that_the_run_is_not_finished(box):
    in_mid_command(box).type("C-d").shows("The run is not finished. To continue:")


def test_a_draft_that_was_set_aside_for_the_history_is_left_on_exit(box):
    pane = opened(box).type("earlier", "Enter").shows("done").hides("working")
    pane.type("half a thought", "Up", "C-c", "C-d").shows("Not sent: half a thought")


def test_a_key_typed_after_login_is_neither_saved_nor_printed_on_exit(box):
    box.connect()
    pane = opened(box).type("earlier", "Enter").shows("done").type("/login sk-typed", "Enter").shows("Type it alone")
    (terminal,) = presentations(box)
    os.kill(terminal, signal.SIGTERM)
    assert "sk-typed" not in pane.shows("To continue").text()
    assert not list(box.state.glob("drafts/*"))


def test_new_waits_for_a_prompt_that_is_on_its_way(box):
    box.connect()
    box.script(Say(ending="hang"))
    pane = opened(box)
    (worker,) = box.workers()
    os.kill(worker, signal.SIGSTOP)
    pane.type("deploy").shows("> deploy").type("Enter").hides("> deploy")
    pane.type("/new").shows("> /new").type("Enter").hides("> /new")
    os.kill(worker, signal.SIGCONT)
    pane.shows("/new would pause this run")


def test_a_model_can_be_named_after_the_command(box):
    opened(box).type("/model scripted/other", "Enter").shows("other · ").type("hi", "Enter")
    assert box.requests(1)[0].body["model"] == "other"


def test_the_log_goes_to_the_pager_with_no_control_sequence(box):
    box.script(Say("one \x1b]2;title\x07" + "long " * 50 + "line"))
    pane = opened(box, PAGER="cat >../paged; echo paging; read key </dev/tty; :").type("go", "Enter").shows("long line")
    pane.hides("working").type("/log", "Enter").shows("paging").type("Enter").shows("> go")
    assert (box.root / "paged").read_text() == "## You\n\ngo\n\n## actor\n\none " + "long " * 50 + "line\n"


def test_a_pager_that_is_missing_is_named(box):
    pane = opened(box, PAGER="no-such-pager").type("go", "Enter").shows("done")
    pane.type("/log", "Enter").shows("no-such-pager exited with status 127")


def paging(box):
    """With a pager that outlives Ctrl+C, as less does."""
    script = "trap 'echo interrupted' INT; echo $$ > ../pid; echo paging; until [ -e go ]; do sleep .02; done; exit 0"
    (box.root / "pager").write_text(script)
    box.connect()
    pane = opened(box, PAGER=f"sh {box.root}/pager").type("go", "Enter").shows("done").hides("working")
    return pane.type("/log", "Enter").shows("paging")


def test_ctrl_c_inside_the_pager_is_the_pagers_alone(box):
    pane = paging(box).type("C-c").shows("interrupted")
    (box.cwd / "go").touch()
    assert "exited with status" not in pane.shows("context").type("typed").shows("> typed").text()


def test_the_pager_ends_with_mini(box):
    paging(box)
    (terminal,) = presentations(box)
    os.kill(terminal, signal.SIGTERM)
    eventually(lambda: not running(int((box.root / "pid").read_text())))


def test_the_last_answer_and_the_way_back_are_left_on_exit(box):
    box.script(Say("run make next"))
    pane = opened(box).type("go", "Enter").shows("run make next").hides("working").type("C-d")
    pane.shows("status=0", "run make next")
    assert f"--session {box.attach(latest=True).session}" in pane.tmux("capture-pane", "-pJ")


def test_tab_finds_a_file_by_part_of_its_name(box):
    (box.cwd / "src").mkdir()
    (box.cwd / "src/the_lexer.py").touch()
    opened(box).type("read lexer", "Tab").shows("> read src/the_lexer.py")


def test_tab_offers_a_choice_of_several_files(box):
    for name in ("the_lexer.py", "test_lexer.py"):
        (box.cwd / name).touch()
    opened(box).type("read lexer", "Tab").shows("files like lexer").type("test", "Enter").shows("> read test_lexer.py")


@pytest.mark.parametrize("typed", ["!cat not", "!cat it", "!cat it\\'s\\ m", '!cat "it'])
def test_a_name_that_tab_puts_in_a_shell_command_is_one_word(box, typed):
    (box.cwd / "it's my notes (2)").write_text("the contents")
    pane = opened(box).type(typed, "Tab").shows("(2")
    pane.type('"' * typed.count('"'), "Enter").shows("the contents")


def test_tab_completes_the_first_word_of_a_shell_command(box):
    (box.cwd / "build.sh").touch()
    opened(box).type("!./bu", "Tab").shows("> !./build.sh")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_tab_does_not_offer_a_file_that_was_deleted(box):
    script = "touch old_lexer.py new_lexer.py && git init && git add . && rm old_lexer.py"
    subprocess.run(script, shell=True, cwd=box.cwd, env=box.env, check=True, timeout=PATIENCE_S)
    opened(box).type("read lexer", "Tab").shows("> read new_lexer.py")


def test_a_second_terminal_says_that_it_joined(box):
    opened(box)
    opened(box).shows("another terminal", "/new")
