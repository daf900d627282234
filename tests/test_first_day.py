"""What mini sends, where it sends it, and what it does with a refusal. Each script keeps one provider's rule."""

import json
import select
import shutil
import socket
import threading
from contextlib import suppress

import pytest
from harness import APIS, CHAT, KEY, MESSAGES, PATIENCE_S, RESPONSES, SHORT_SLEEPS, certified, eventually, worker_after
from scripted import Http, Say, error, sse, use

import mini_worker as worker

OK = {"ok": True}


def limit_of(request):
    body = request.body
    return body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens")


def refuse_while(box, is_unwanted, refusal):
    box.model.policy = lambda request: refusal if is_unwanted(request) else Say("done")


def thinking_session(box, api, level="xhigh"):
    box.configure(api)
    wire = box.attach()
    wire.call("lane.setThinkingLevel", level)
    return wire


# --- Learning from a refusal ---


@pytest.mark.parametrize(
    ("api", "unwanted", "words", "instead"),
    [
        (CHAT, "stream_options", "body.stream_options: extra inputs are not permitted", '"max_tokens"'),
        (CHAT, '"max_tokens"', "'max_tokens' is not supported. Use 'max_completion_tokens'.", "max_completion_tokens"),
        (CHAT, "xhigh", "reasoning_effort must be one of low, medium, high", '"reasoning_effort":"high"'),
        (CHAT, "reasoning_effort", '"m" does not support thinking', '"max_tokens"'),
        (CHAT, "xhigh", "there is no level xhigh", '"reasoning_effort":"high"'),
        (CHAT, "reasoning_effort", "That thinking level is not available.", '"max_tokens"'),
        (CHAT, "_tokens", "maxOutputTokens is out of range for m-thinking", "xhigh"),
        (RESPONSES, "_tokens", "Ask for a lower maximum tokens value.", "xhigh"),
        (MESSAGES, "adaptive", "adaptive thinking is not supported on this model", "budget_tokens"),
        (MESSAGES, '"thinking"', "thinking: Extra inputs are not permitted", "cache_control"),
        (MESSAGES, "xhigh", "This model does not support effort level 'xhigh'.", '"effort":"high"'),
        (MESSAGES, "eager_input", "tools.0.custom.eager_input_streaming: Extra inputs are not permitted", "adaptive"),
        (MESSAGES, "cache_control", "cache_control is unknown", "eager_input_streaming"),
        (RESPONSES, '"summary"', "Your organization must be verified to generate reasoning summaries.", "xhigh"),
        (RESPONSES, '"include"', "Encrypted content is not supported with this model.", "max_output_tokens"),
        (RESPONSES, "max_output_tokens", "Unsupported parameter: max_output_tokens", "xhigh"),
    ],
)
def test_a_refused_option_gives_way_and_is_remembered(box, api, unwanted, words, instead):
    wire = thinking_session(box, api)
    refuse_while(box, lambda request: unwanted in request.text, error(400, words))
    assert wire.call("lane.prompt", "one") == OK
    learnt_by = len(box.model.requests)
    assert wire.call("lane.prompt", "two") == OK
    assert len(box.model.requests) == learnt_by + 1
    assert instead in box.model.requests[-1].text
    assert not wire.events("retry_scheduled")


def test_a_cache_marker_that_is_refused_at_the_top_moves_to_the_last_block_only(box):
    wire = thinking_session(box, MESSAGES)
    refuse_while(box, lambda request: "cache_control" in request.body, error(400, "cache_control: not permitted"))
    for text in ("one", "two"):
        wire.call("lane.prompt", text)
    marked = ["cache_control" in message["content"][-1] for message in box.model.requests[-1].body["messages"]]
    assert marked == [False, False, True]


def test_a_lesson_is_for_one_model_and_the_level_stays_chosen(box):
    wire = thinking_session(box, CHAT, "high")
    is_unwanted = lambda request: request.body["model"] == "actor" and "reasoning_effort" in request.body  # noqa: E731
    refuse_while(box, is_unwanted, error(400, "actor does not support thinking"))
    wire.call("lane.prompt", "one")
    wire.call("lane.setModel", {"provider": "scripted", "modelId": "thinker"})
    wire.call("lane.prompt", "two")
    assert box.model.requests[-1].body["reasoning_effort"] == "high"


def test_what_did_not_help_is_not_remembered(box):
    wire = thinking_session(box, CHAT, "high")
    box.script(*[error(400, "the reasoning service is closed today")] * 2)
    assert "closed today" in wire.call("lane.prompt", "one")["error"]
    wire.call("lane.prompt", "two")
    assert box.model.requests[-1].body["reasoning_effort"] == "high"


def test_what_was_being_tried_at_an_abort_is_not_remembered(box):
    wire = thinking_session(box, CHAT, "high")
    box.script(error(400, "the reasoning service is closed today"), Say(ending="hang"))
    wire.call("lane.steer", "one")
    box.requests(2)
    wire.call("lane.abort")
    wire.call("lane.prompt", "two")
    assert box.model.requests[-1].body["reasoning_effort"] == "high"


def test_a_level_that_a_local_server_refuses_with_a_500_gives_way(box):
    wire = thinking_session(box, CHAT)
    refuse_while(
        box, lambda request: "xhigh" in request.text, error(500, "The template knows no such reasoning effort")
    )
    assert wire.call("lane.prompt", "one") == OK
    assert not wire.events("retry_scheduled")


def test_an_option_that_was_blamed_in_vain_comes_back_once_the_cause_is_found(box):
    wire = thinking_session(box, CHAT, "high")
    box.script(Say("one", thinking="hm"))
    wire.call("lane.prompt", "one")
    refuse_while(box, lambda request: '"hm"' in request.text, error(400, "messages.2 may not hold reasoning"))
    assert wire.call("lane.prompt", "two") == OK
    assert box.model.requests[-1].body["reasoning_effort"] == "high"


def test_stale_thinking_is_dropped_and_thinking_goes_on(box):
    wire = thinking_session(box, MESSAGES)
    box.script(Say("one", thinking="hm"))
    wire.call("lane.prompt", "one")
    refuse_while(box, lambda request: "signed-" in request.text, error(400, "Invalid `signature` in `thinking` block"))
    assert wire.call("lane.prompt", "two") == OK
    assert box.model.requests[-1].body["thinking"]["type"] == "adaptive"


def test_thinking_with_a_budget_pauses_for_a_turn_that_a_compaction_has_left_without_any(box):
    wire = thinking_session(box, MESSAGES)
    call = ("bash", {"command": "true"})
    turns = [Say("word " * 20_000), Say(calls=[call], thinking="hm", tokens=199_000), Say("done"), Say("again")]

    def older_claude(request):
        *_, before, last = [{}, *request.body["messages"]]
        if "adaptive" in request.text:
            return error(400, "adaptive thinking is not supported on this model")
        is_mid_turn = last["content"][0]["type"] == "tool_result"
        if is_mid_turn and "thinking" in request.body and before["content"][0]["type"] != "thinking":
            return error(400, "A final `assistant` message must start with a thinking block.")
        return Say("So far.") if request.is_summary else turns.pop(0)

    box.model.policy = older_claude
    assert [wire.call("lane.prompt", text) for text in ("one", "two", "three")] == [OK] * 3
    assert wire.events("compaction_end")
    assert ["thinking" in request.body for request in box.model.requests[-2:]] == [False, True]


# --- The output limit ---


@pytest.mark.parametrize("api", APIS)
def test_a_limit_is_always_sent_and_fits_the_room_left(box, api):
    box.configure(api, window=40_000)
    wire = box.attach()
    box.script(Say("one", tokens=25_000))
    for text in ("one", "two"):
        wire.call("lane.prompt", text)
    first, second = map(limit_of, box.model.requests)
    assert 16_000 < first < 40_000
    assert 4096 < second < 15_000


@pytest.mark.parametrize(
    ("status", "words", "most"),
    [
        (402, "Use fewer max_tokens. You requested up to 32000 tokens, but can only afford 612.", 612),
        (400, "Error 400: max_tokens is too large for m-2024-08-06. It supports at most 16384.", 16384),
        (400, "The maximum tokens asked for are above this model's 8192.", 8192),
        (400, "the valid range of max_tokens is [1, 8192]", 8192),
    ],
)
def test_a_limit_that_the_refusal_names_is_used(box, status, words, most):
    refuse_while(box, lambda request: (limit_of(request) or 1e9) > most, error(status, words))
    assert box.mini("-p", "hi")[1] == "done\n"
    assert list(map(limit_of, box.model.requests)) == [32_000, most]


def test_a_field_that_a_refusal_objects_to_is_not_tried_next(box):
    box.script(error(422, "max_completion_tokens is not permitted"))
    assert box.mini("-p", "hi")[0] == 1
    assert len(box.model.requests) == 1


def test_an_empty_balance_is_not_asked_again(box):
    box.script(error(402, "Use fewer max_tokens. You requested up to 32000 tokens, but can only afford 3."))
    assert "Add credit" in box.mini("-p", "hi")[2]
    assert len(box.model.requests) == 1


def test_on_an_overflow_a_large_limit_is_halved_before_anything_is_compacted(box):
    refuse_while(box, lambda request: limit_of(request) > 6000, error(413, "Request too large (TPM): Limit 8000"))
    assert box.mini("-p", "hi")[1] == "done\n"
    assert list(map(limit_of, box.model.requests)) == [32_000, 16_000, 8000, 4096]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("room", [4096, 6000])
def test_work_goes_on_where_prompt_and_limit_must_share_very_little_room(box, api, room):
    box.configure(api)
    turns = [use("bash", command=f"seq {number}00000 {number}02000") for number in range(1, 5)]

    def metered(request):
        if len(request.raw) // 4 + limit_of(request) > room:
            return error(413, "Request too large")
        return turns.pop() if turns and not request.is_summary else Say("done")

    box.model.policy = metered
    assert box.mini("-p", "hi")[:2] == (0, "done\n")


def test_an_overflow_that_nothing_mends_ends_the_run(box):
    box.model.policy = lambda request: error(400, "prompt is too long")
    assert box.mini("-p", "hi")[0] == 1
    assert list(map(limit_of, box.model.requests)) == [32_000, 16_000, 8000, 4096, 2048, 1024]


# --- Ollama ---


class Ollama:
    """It drops the oldest messages without a word, and tells its window only once the model is loaded."""

    def __init__(self, box, window, reads):
        self.window, self.reads, self.loaded, self.lost_the_task = window, reads, False, False
        box.providers(ollama={"baseUrl": box.model.url})
        box.model.pages["/api/ps"] = self.running
        box.model.policy = self.answer
        (box.cwd / "code").write_text("total = add(total, 1)\n" * 250)

    def running(self, _):
        return Http(200, {"models": [{"name": "m:latest", "context_length": self.window}] * self.loaded})

    def answer(self, request):
        self.loaded = True
        if request.path == "/api/generate":
            return Http(200, {"done": True})
        if request.is_summary:
            return Say("Some reading was done.")
        kept = request.body["messages"][1:]
        while len(json.dumps(kept)) // 3 + 500 > self.window:
            kept.pop(0)
        self.lost_the_task |= "THE TASK" not in json.dumps(kept)
        self.reads -= 1
        calls = [("read", {"path": "code", "offset": self.reads + 1})] * (self.reads >= 0)
        return Say("so", calls, tokens=len(json.dumps(kept)) // 3 + 500)


def test_a_small_ollama_keeps_the_task_and_is_mentioned_once(box):
    ollama = Ollama(box, 4096, reads=8)
    status, _, err = box.mini("--model", "ollama/m", "-p", "THE TASK")
    assert (status, ollama.lost_the_task) == (0, False)
    assert err.count("OLLAMA_CONTEXT_LENGTH") == 1


def test_if_no_summary_can_be_had_ollama_is_not_sent_what_it_would_cut(box):
    ollama = Ollama(box, 4096, reads=8)
    box.model.policy = lambda request: Say("and", ending="length") if request.is_summary else ollama.answer(request)
    status, _, err = box.mini("--model", "ollama/m", "-p", "THE TASK")
    assert (status, "would drop the start" in err) == (1, True)
    assert max(len(request.raw) for request in box.model.requests) // 4 < 4096 * 1.1


def test_a_large_ollama_is_not_compacted_at_the_guessed_size(box):
    Ollama(box, 131_072, reads=25)
    assert box.mini("--model", "ollama/m", "-p", "THE TASK") == (0, "so\n", "")
    assert not any(request.is_summary for request in box.model.requests)


def test_an_ollama_that_does_not_name_its_window_is_taken_to_have_the_usual_one(box):
    ollama = Ollama(box, 4096, reads=8)
    box.model.pages["/api/ps"] = Http(200, {"models": [{"name": "m"}]})
    assert "OLLAMA_CONTEXT_LENGTH" in box.mini("--model", "ollama/m", "-p", "THE TASK")[2]
    assert not ollama.lost_the_task


def test_ollama_is_made_to_load_its_model_before_it_gets_a_long_history(box):
    ollama = Ollama(box, 131_072, reads=6)
    box.mini("--model", "ollama/m", "-p", "THE TASK")
    ollama.window, ollama.loaded = 4096, False
    box.stop_server()
    assert box.mini("-c", "-p", "go on")[0] == 0
    assert not ollama.lost_the_task


# --- Where a request goes ---


def test_an_address_from_the_environment_takes_only_the_environments_key(box):
    box.providers(openai={"apiKey": "sk-declared", "headers": {"X-Api-Token": "sk-header"}})
    (box.state / "auth.json").write_text(json.dumps({"openai": {"key": "sk-stored"}}))
    gateway = {"OPENAI_BASE_URL": box.model.url}
    assert "OPENAI_API_KEY" in box.mini("--model", "openai/m", "-p", "hi", **gateway)[2]
    assert not box.model.requests
    assert box.mini("-p", "hi", OPENAI_API_KEY="sk-gateway", **gateway)[1] == "done\n"
    assert [value for value in box.model.requests[0].headers.values() if "sk-" in value] == ["Bearer sk-gateway"]


def test_models_json_is_above_the_environment(box):
    box.providers(anthropic={"baseUrl": box.model.url, "apiKey": KEY})
    assert box.mini("-p", "hi", ANTHROPIC_BASE_URL=f"{box.model.url}/elsewhere")[1] == "done\n"
    assert box.model.requests[0].path == "/v1/messages"


@pytest.mark.parametrize(
    ("value", "address"),
    [
        ("0.0.0.0", "http://0.0.0.0:11434/v1"),
        (":9", "http://localhost:9/v1"),
        ("box:9", "http://box:9/v1"),
        ("[::1]", "http://[::1]:11434/v1"),
        ("https://box/llm/", "https://box/llm/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, value, address):
    monkeypatch.setenv("OLLAMA_HOST", value)
    assert worker.Provider("ollama", {}, {}, []).address == address


def test_a_models_own_route_and_its_overrides_are_obeyed(box):
    model = {"id": "m", "baseUrl": f"{box.model.url}/${{PLACE}}?version=1", "api": MESSAGES}
    overrides = {"m": {"maxTokens": 77, "headers": {"X-Team": "a-${PLACE} $PLACE pa$$"}}}
    box.configure(models=[model], modelOverrides=overrides, authHeader=True)
    assert box.mini("-p", "hi", PLACE="own")[1] == "done\n"
    sent = box.model.requests[0]
    assert (sent.path, limit_of(sent)) == ("/v1/own/v1/messages?version=1", 77)
    assert [sent.headers[name] for name in ("X-Team", "X-Api-Key", "Authorization")] == [
        "a-own own pa$$",
        KEY,
        f"Bearer {KEY}",
    ]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"apiKey": "!pass show key"}, "apiKey"),
        ({"apiKey": "sk-${UNSET}"}, "UNSET"),
        ({"headers": {"X-Key": "!pass show key"}}, "headers.X-Key"),
        ({"headers": {"X-Key": "${UNSET}"}}, "UNSET"),
        ({"baseUrl": "http://127.0.0.1:${UNSET}/v1"}, "UNSET"),
        ({"baseUrl": "http://127.0.0.1:PORT/v1"}, "baseUrl"),
        ({"baseUrl": "http://127.0.0.1:65536/v1"}, "baseUrl"),
        ({"baseUrl": "http://[::1/v1"}, "baseUrl"),
        ({"oauth": "radius"}, "oauth"),
        ({"compat": {"openRouterRouting": {"only": ["one"]}}}, "openRouterRouting"),
        ({"models": [{"id": "m", "contextWindow": -1}]}, "models[0].contextWindow"),
        ({"models": [{"name": "m"}]}, "models[0] needs id"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused_by_name(box, fields, named):
    box.configure(**fields)
    status, _, err = box.mini("-p", "hi")
    assert (status, box.model.requests) == (1, [])
    assert named in err


@pytest.mark.parametrize(
    "fields",
    [
        {"maxTokens": -1, "oauth": False},
        {"models": [{"id": "m", "timeoutSeconds": 0, "compat": {"maxTokens": 0}}]},
        {"models": [{"id": "m", "cost": "free"}]},
        {"models": [{"id": "m", "cost": {"input": "0.1", "output": 1e308}}]},
        {"headers": {"X-Budget": "up to $5"}},
    ],
)
def test_a_field_that_decides_nothing_stops_nothing(box, fields):
    box.configure(**fields)
    assert box.mini("-p", "hi")[:2] == (0, "done\n")


def test_an_empty_header_replaces_the_one_with_the_key(box):
    box.configure(headers={"Authorization": ""})
    box.mini("-p", "hi")
    assert box.model.requests[0].headers["Authorization"] == ""


def test_models_json_may_have_comments_and_last_commas(box):
    text = '// mine\r\n{"providers": /* all\n */ {"own": {"baseUrl": "%s", "models": [{"id": "a/*,]"},],}}} // end'
    (box.state / "models.json").write_text(text % box.model.url, encoding="utf-8-sig")
    assert box.mini("-p", "hi")[1] == "done\n"
    assert box.model.requests[0].body["model"] == "a/*,]"


def test_the_cost_is_the_providers_own_or_else_comes_from_the_price(box):
    box.configure(models=[{"id": "m", "cost": {"input": 2, "output": 100}}])
    charged = {"choices": [{"delta": {"content": "two"}}], "usage": {"prompt_tokens": 9, "cost": 0.25}}
    box.script(Say("one", tokens=1000), Http(200, sse(charged, "[DONE]")))
    wire = box.attach()
    for text in ("one", "two"):
        wire.call("lane.prompt", text)
    assert wire.lane()["stats"]["usage"]["cost"] == pytest.approx(0.0025 + 0.25)


# --- The connection ---


def test_a_connection_is_opened_before_the_first_prompt_and_kept(box):
    wire = box.attach()
    eventually(lambda: box.model.connections)
    box.script(*(use("bash", command=f"echo {number}") for number in range(20)))
    assert wire.call("lane.prompt", "go") == OK
    assert len(box.model.connections) < 5  # Another is opened only if the end of a body is late.


def test_choosing_a_model_at_another_address_connects_to_it_before_the_next_prompt(box):
    here = {"baseUrl": box.model.url, "api": CHAT, "models": [{"id": "actor"}]}
    box.providers(here=here, there=here | {"baseUrl": box.model.url.replace("127.0.0.1", "localhost")})
    wire = box.attach()
    eventually(lambda: len(box.model.connections) == 1)
    assert wire.call("lane.setModel", {"provider": "there", "modelId": "actor"}) == OK
    eventually(lambda: len(box.model.connections) == 2)


@pytest.mark.parametrize("how", ["closed", "408", "400"])
def test_a_kept_connection_that_has_died_costs_no_retry(box, how):
    wire = box.attach()
    eventually(lambda: box.model.connections)
    if how != "closed":
        box.model.connections[0].sendall(f"HTTP/1.1 {how} Goodbye\r\nContent-Length: 0\r\n\r\n".encode())
    box.model.connections[0].shutdown(socket.SHUT_RDWR)
    assert wire.call("lane.prompt", "go") == OK
    assert (len(box.model.requests), wire.events("retry_scheduled")) == (1, [])


def test_an_interim_response_is_not_taken_for_the_answer(box):
    def hinting(_):
        box.model.connections[-1].sendall(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
        return Say("the answer")

    box.script(hinting)
    assert box.mini("-p", "hi") == (0, "the answer\n", "")


def test_a_connection_asks_for_keepalive(box):
    link = worker.Link()
    link.open_ahead(worker.Fetch(box.model.url, {}, None, PATIENCE_S))
    assert link._handle.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    link._close()


class Proxy:
    """Answers each CONNECT with `status`, and joins it to the scripted model, whatever host it names."""

    def __init__(self, port, status):
        self.heads = []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://me:hunter22@127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.serve, args=(port, status), daemon=True).start()

    def serve(self, port, status):
        with suppress(OSError):
            while True:
                threading.Thread(target=self.join, args=(self.listener.accept()[0], port, status), daemon=True).start()

    def join(self, near, port, status):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", port)) as far:
            self.heads.append(near.recv(4096).decode())
            near.sendall(f"HTTP/1.1 {status} So\r\n\r\n".encode())
            while status == 200:
                source = select.select([near, far], [], [])[0][0]
                data = source.recv(1 << 16)
                if not data:
                    return
                (far if source is near else near).sendall(data)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_tunnel_is_kept_and_the_proxys_password_stays_with_the_proxy(box):
    pem = certified(box, "DNS:model.invalid")
    box.configure(baseUrl="https://model.invalid/v1")
    box.script(*(use("bash", command=f"echo {number}") for number in range(10)))
    proxy = Proxy(box.model.server_port, 200)
    with proxy.listener:
        assert box.mini("-p", "hi", https_proxy=proxy.url, SSL_CERT_FILE=str(pem))[1] == "done\n"
    assert len(proxy.heads) < 5
    assert proxy.heads[0].startswith("CONNECT model.invalid:443")
    assert "Proxy-Authorization: Basic" in proxy.heads[0]
    assert "Proxy-Authorization" not in box.model.requests[0].headers


@pytest.mark.parametrize(("status", "is_retried"), [(407, False), (502, True)])
def test_a_proxys_failure_is_named_as_the_proxys(box, status, is_retried):
    box.configure(baseUrl="https://model.invalid/v1")
    proxy = Proxy(box.model.server_port, status)
    with proxy.listener:
        wire = box.attach(env=box.env | {"https_proxy": proxy.url}, command=worker_after(SHORT_SLEEPS))
        complaint = wire.call("lane.prompt", "hi")["error"]
    assert "the proxy 127.0.0.1" in complaint
    assert "hunter22" not in complaint
    assert bool(wire.events("retry_scheduled")) == is_retried
