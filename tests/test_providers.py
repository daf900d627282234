"""The three APIs, providers' quirks and errors, the transport, and login."""

import base64
import hashlib
import itertools
import json
import random
import re
import shutil
import socket
import urllib.parse
import urllib.request

import pytest
from harness import APIS, CHAT, KEY, MESSAGES, PATIENCE_S, RESPONSES, certified, check_history, eventually
from scripted import EVENTS, Http, Model, Say, error, sse, use

import mini_worker as worker
from mini_proto import AssistantMessage, to_json, validator
from mini_worker import Accounts, EventStream, History, Lessons, Provider, Reply, Target, classify, error_in_stream

PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)


def target(provider="other", model="m", level="off", **declared):
    provider = Provider(provider, declared, {}, [])
    return Target(provider, provider.model(model), 1_000_000, level, "session", Lessons())


def fold(whom, *events):
    reply = Reply()
    for event in events:
        worker.APIS[whom.api].fold(reply, event)
    return worker.finished_message(whom, reply, set())


def request(whom, *messages):
    context = worker.Context()
    for number, message in enumerate([user("hi"), *messages]):
        context.add({"type": "message", "id": str(number), "message": message})
    asked = worker.Request("system", list(map(worker.description_of, worker.TOOLS)), context.exchanges)
    return worker.APIS[whom.api].body(whom, asked, History().items(whom, asked))


def user(text):
    return worker.user_message(text)


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def piece(name=None, arguments="", **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


# --- Folding and history, with no process ---


@pytest.mark.parametrize(
    ("events", "calls"),
    [
        ([piece("a", "{}", id="1"), piece("b", '{"x":1}', id="2")], [("a", {}), ("b", {"x": 1})]),
        ([piece("a", "{}", id="1", index=0), piece("a", "{}", id="2", index=0)], [("a", {}), ("a", {})]),
        ([piece("a", "{}", id=""), piece("b", "{}", id="")], [("a", {}), ("b", {})]),
        ([piece("a", '{"x"', id="1", index=0), piece(None, ":1}", id="", index=0)], [("a", {"x": 1})]),
        ([piece("a", "", id="0", index=0), piece("a", "{}", id="0", index=0)], [("a", {})]),
        ([piece("a", "{", index=0), piece("b", "", index=1), piece(None, "}", index=0)], [("a", {}), ("b", {})]),
        ([{"choices": []}, delta(tool_calls=None), piece("a", {"x": 1}, index=0)], [("a", {"x": 1})]),
    ],
    ids=["no index", "one index", "no ids", "empty later id", "repeated name", "interleaved", "object arguments"],
)
def test_chat_calls(events, calls):
    content = fold(target(), *events)["content"]
    assert [(block["name"], block["arguments"]) for block in content] == calls
    assert len({block["id"] for block in content} - {""}) == len(calls)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_goes_back_under_its_own_name_and_only_to_its_maker(field):
    message = fold(target(), delta(**{field: "hm"}), delta(content="yes"))
    assert request(target(), message)["messages"][2] == {"role": "assistant", "content": "yes", field: "hm"}
    assert request(target(model="another"), message)["messages"][2] == {"role": "assistant", "content": "yes"}


def test_reasoning_details_are_joined_and_encrypted_ones_kept_apart():
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "index": 0, "data": "z"}
    pieces = [text | {"text": "a"}, text | {"text": "b"}, text | {"signature": "s"}, sealed, sealed]
    message = fold(target(), *(delta(reasoning_details=[each]) for each in pieces), delta(content="yes"))
    expected = [text | {"text": "ab", "signature": "s"}, sealed, sealed]
    assert request(target(), message)["messages"][2]["reasoning_details"] == expected


def test_content_as_a_list():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    message = fold(
        target(), delta(content=[thought]), delta(content=[{"type": "text", "text": "a"}]), delta(content="b")
    )
    assert request(target(), message)["messages"][2]["content"] == [thought, {"type": "text", "text": "ab"}]


def test_usage_counts_cached_and_hidden_tokens_once():
    counts = {"prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 130}
    usage = fold(target(), delta(content="x") | {"usage": counts | {"prompt_tokens_details": {"cached_tokens": 60}}})
    assert usage["usage"] == {"input": 40, "output": 30, "cacheRead": 60, "cacheWrite": 0, "totalTokens": 130}
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 1, "cache_creation_input_tokens": 20}}}
    end = {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 3, "input_tokens": None}}
    assert fold(target("anthropic"), start, end)["usage"]["totalTokens"] == 24


def test_anthropic_replays_signed_and_redacted_thinking_but_no_blank_text():
    blocks = [
        {"type": "text", "text": "\n"},
        {"type": "thinking", "thinking": "", "signature": "s"},
        {"type": "thinking", "thinking": "unsigned"},
        {"type": "redacted_thinking", "data": "d"},
        {"type": "text", "text": "yes"},
    ]
    events = [{"type": "content_block_start", "index": n, "content_block": block} for n, block in enumerate(blocks)]
    sent = request(target("anthropic"), fold(target("anthropic"), *events))
    assert sent["messages"][1]["content"] == [blocks[1], *blocks[3:]] and "cache_control" in sent


@pytest.mark.parametrize("sealed", [True, False])
def test_responses_items_go_back_whole_or_without_their_ids(sealed):
    thought = {"type": "reasoning", "id": "rs_1", "summary": []} | ({"encrypted_content": "e"} if sealed else {})
    said = {"type": "message", "id": "msg_1", "phase": "commentary", "content": [{"type": "output_text", "text": "so"}]}
    call = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "read", "arguments": '{"path":"a"}'}
    done = {"type": "response.completed", "response": {"output": [thought, said, call]}}
    sent = request(target("openai"), fold(target("openai"), done))["input"][1:-1]
    assert sent == [thought, said, call] if sealed else len(sent) == 2 and not any("id" in item for item in sent)


def test_quirks_of_foreign_history():
    call = fold(target(), piece("read", "{}", id="toolu_" + "x" * 60))
    history = call, worker.result_message(call["content"][0], "text"), user("steer")
    google, deepseek, mistral = (request(target(name), *history) for name in ("google", "deepseek", "mistral"))
    assert "skip_thought" in google["messages"][2]["tool_calls"][0]["extra_content"]["google"]["thought_signature"]
    assert deepseek["messages"][2]["reasoning_content"] == ""
    assert [message["role"] for message in mistral["messages"][2:]] == ["assistant", "tool", "assistant", "user"]
    assert re.fullmatch("[A-Za-z0-9]{9}", mistral["messages"][3]["tool_call_id"])


@pytest.mark.parametrize(
    ("whom", "expected"),
    [
        (target("anthropic", "claude-opus-5-5", "xhigh"), {"output_config": {"effort": "xhigh"}, "max_tokens": 128000}),
        (target("anthropic", "claude-opus-5-5"), {"thinking": None}),
        (target("openai", "gpt-6.2-sol", "high"), {"reasoning": {"effort": "high", "summary": "auto"}, "store": False}),
        (target("openai", "m", "high", models=[{"id": "m", "reasoning": False}]), {"reasoning": None, "include": None}),
        (
            target("openrouter", "anthropic/claude-x", "low"),
            {"reasoning": {"effort": "low"}, "cache_control": {"type": "ephemeral"}},
        ),
        (
            target("groq", "m", "xhigh", models=[{"id": "m", "maxTokens": 99}]),
            {"reasoning_effort": "xhigh", "max_tokens": 99},
        ),
        (
            target(level="high", models=[{"id": "m", "maxTokens": 99, "reasoning": False}]),
            {"reasoning_effort": None, "max_tokens": 99},
        ),
    ],
)
def test_thinking_caching_and_limits(whom, expected):
    body = request(whom)
    assert {name: body.get(name) for name in expected} == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_stream_may_be_cut_at_any_byte(seed):
    rng = random.Random(seed)
    events = [{"text": "é\u2028漢\n"}, {"n": 1}, {"n": 2}]
    body = b": hello\r\n\r\nevent: x\ndata:%s\r\n\r\n" % json.dumps(events[0], ensure_ascii=False).encode()
    body += b'data: {"n":\ndata: 1}\n\ndata: ping\n\ndata: {"n": 2}\n'

    def sliced(data):
        cuts = [0, *sorted(rng.sample(range(1, len(data)), 15)), len(data)]
        return [data[a:b] for a, b in itertools.pairwise(cuts)]

    stream = EventStream()
    assert [event for data in sliced(body) for event in stream.feed(data)] == events


@pytest.mark.parametrize(
    ("status", "body", "kind", "words"),
    [
        (400, {"error": {"message": "The input token count (9) exceeds the maximum"}}, "overflow", "input token"),
        (413, {"error": {"type": "request_too_large", "message": "big"}}, "overflow", "big"),
        (413, {"error": {"code": "rate_limit_exceeded", "message": "per minute"}}, "overflow", "per minute"),
        (429, {"error": {"message": "Request too large for m on tokens per min (TPM)"}}, "overflow", "TPM"),
        (400, {"error": {"message": "Prompt exceeds max length"}}, "overflow", "max length"),
        (422, {"error": "`inputs` tokens + `max_new_tokens` must be <= 8192"}, "overflow", "8192"),
        (400, {"error": "Requested tokens (9000) exceed context window of 8192"}, "overflow", "8192"),
        (400, {"error": "Input length (9000 tokens) exceeds what is allowed"}, "overflow", "9000"),
        (400, {"error": {"code": "context_length_exceeded", "message": "no"}}, "overflow", "no"),
        (400, {"error": {"code": "model_context_window_exceeded", "message": "no"}}, "overflow", "no"),
        (504, {"error": "context deadline exceeded"}, "passing", "deadline"),
        (407, "", "fatal", "proxy"),
        (429, {"error": {"code": "insufficient_quota", "message": "pay"}}, "fatal", "Add credit"),
        (429, [{"error": {"message": "quota, see billing; limit: 0, model"}}], "fatal", "see billing"),
        (429, [{"error": {"message": "quota, see billing; limit: 10"}}], "passing", "see billing"),
        (400, {"error": "Incorrect API key given"}, "unauthorised", "/login"),
        (422, {"message": {"detail": [{"msg": "extra"}]}}, "refused", "extra"),
        (502, {"error": {"message": "upstream", "metadata": {"raw": "the cause"}}}, "passing", "the cause"),
        (500, {"error": "this model is missing data required for image input"}, "refused", "image"),
        (400, {"error": "Trying to keep the first 9 tokens when context the overflows."}, "overflow", "keep"),
        (408, "<html>slow</html>", "passing", "slow"),
    ],
)
def test_errors_are_classified(status, body, kind, words):
    failure = classify(status, body if isinstance(body, str) else json.dumps(body), {})
    assert failure.kind == kind and words in str(failure)


def test_errors_inside_a_stream_go_by_their_code():
    kinds = [
        ({"type": "overloaded_error"}, "passing"),
        ({"message": "no code at all"}, "passing"),
        ({"code": 400}, "refused"),
        ({"type": "invalid_request_error"}, "refused"),
        ({"code": "tool_use_failed", "status_code": 400, "failed_generation": 'print("Invalid API key")'}, "passing"),
    ]
    assert [(each, error_in_stream({"error": each}).kind) for each, _ in kinds] == kinds


def test_hints_about_retrying():
    assert classify(429, "", {"retry-after-ms": "1500", "retry-after": "9"}).delay == 1.5
    assert classify(429, "", {"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}).kind == "fatal"
    assert (
        classify(400, "", {"x-should-retry": "true"}).kind
        == "passing"
        != classify(500, "", {"x-should-retry": "false"}).kind
    )


@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ("Please retry in 33.8s.", 33.8),
        ("Please try again in 1m26s. Need more?", 86),
        ("Please try again in 250ms.", 0.25),
        ("Retry after 20 seconds", 20),
        ("Try again later; 5 models are busy.", 0),
    ],
)
def test_a_wait_that_is_named_in_words_is_obeyed(words, seconds):
    assert error_in_stream({"error": {"message": words}}).delay == seconds


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("api", APIS)
def test_a_value_of_the_wrong_type_never_breaks_a_fold(api, seed):
    rng = random.Random(seed)

    def spoilt(value):
        if rng.random() < 0.08:
            return rng.choice([None, 7, -1, "x", [], [1], {}, {"a": []}, True, float("nan"), float("inf")])
        if isinstance(value, dict):
            return {name: spoilt(field) for name, field in value.items()}
        return list(map(spoilt, value)) if isinstance(value, list) else value

    whom = target(api=api)
    say = Say(["a", "b"], [("read", {"path": "f"})], "hm")
    events = [event for event in EVENTS[worker.APIS[api].path.rpartition("/")[2]](say) if event != "[DONE]"]
    for _ in range(100):
        message = fold(whom, *(each for each in map(spoilt, events) if isinstance(each, dict)))
        assert validator(AssistantMessage)(message) == ""
        assert to_json(request(whom, message))


def test_reasoning_that_is_sealed_only_at_the_end_goes_back():
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    said = {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": "so"}]}
    events = [{"type": "response.output_item.done", "item": item} for item in (thought, said)]
    output = [thought | {"encrypted_content": "e"}, said]
    message = fold(target("openai"), *events, {"type": "response.completed", "response": {"output": output}})
    assert request(target("openai"), message)["input"][1:] == output


def test_where_keys_and_the_default_model_come_from(home, monkeypatch):
    for row in worker.BUILT_IN.values():
        monkeypatch.delenv(row.key_variable, raising=False)
    accounts = Accounts()
    assert accounts.default_model() == worker.NO_MODEL and len(accounts.providers()) == 12
    monkeypatch.setenv("GROQ_API_KEY", " from-env\n")
    assert accounts.default_model()["provider"] == "groq" and accounts.provider("groq").find_key()[0] == "from-env"
    monkeypatch.setenv("MINE", "from-file")
    accounts.declared.put("providers", {"groq": {"apiKey": "$MINE"}, "own": {"models": [{"id": "first"}]}})
    assert accounts.default_model()["modelId"] == "first" and accounts.provider("groq").find_key()[0] == "from-file"
    accounts.auth.put("groq", {"key": "from-login"})
    accounts.settings.put("model", chosen := {"provider": "xai", "modelId": "any"})
    assert accounts.default_model() == chosen and accounts.provider("groq").find_key()[0] == "from-login"


# --- Through a worker ---


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(APIS, 2)))
def test_switching_api_in_mid_conversation(box, first, second):
    box.providers(**{api: {"baseUrl": box.model.url, "api": api, "apiKey": KEY} for api in APIS})
    (box.cwd / "pic").write_bytes(PNG)
    wire = box.attach()
    for api in (first, second, first):
        wire.call("lane.setModel", {"provider": api, "modelId": "m"})
        box.script(
            Say("look", [("read", {"path": "pic"}), ("bash", {"command": "true"})], f"thought of {api}"), Say("ok")
        )
        assert wire.call("lane.prompt", "go") == {"ok": True}
        sent = box.model.requests[-1]
        check_history(sent)
        assert set(re.findall(r"thought of ([\w-]+)", sent.text)) == {api} and base64.b64encode(PNG) in sent.raw
        assert sent.headers.get("X-Api-Key" if api == MESSAGES else "Authorization").endswith(KEY)
    assert not re.search(r"signed-|iVBOR", json.dumps(wire.frames))


@pytest.mark.parametrize("api", APIS)
def test_a_cut_stream_is_retried_and_its_calls_never_run(box, api):
    box.configure(api)
    wire = box.attach()
    box.script(Say("par", [("bash", {"command": "touch ran"})], ending="cut"), Say("whole"))
    assert wire.call("lane.prompt", "go")["ok"] and wire.texts("assistant") == ["whole"]
    assert not (box.cwd / "ran").exists() and wire.events("retry_scheduled")[0]["attempt"] == 2


def test_silence_is_retried_after_the_providers_timeout(box):
    box.configure(timeoutSeconds=1)
    box.script(Say("par", ending="hang"), Say("whole"))
    assert box.mini("-p", "go")[1] == "whole\n"


def test_the_end_marker_ends_a_stream_that_stays_open(box):
    body = sse(delta(content="all"), "[DONE]")
    box.script(Http(200, body, {"Content-Length": len(body) + 99, "Connection": "keep-alive"}))
    assert box.mini("-p", "go")[1] == "all\n" and len(box.model.requests) == 1


def test_a_page_that_is_not_a_stream_is_explained(box):
    box.script(Http(200, "<html>Sign in to the Wi-Fi</html>"))
    assert "Sign in to the Wi-Fi" in box.mini("-p", "go")[2]


@pytest.mark.parametrize(
    "ending",
    [sse({"choices": [{"finish_reason": "function_call_filter: MALFORMED"}]}), b'error: {"code": 500}\n\n'],
    ids=["finish reason", "error field"],
)
def test_a_broken_reply_does_not_pass_for_an_answer(box, ending):
    box.script(Http(200, sse(delta(content="frag")) + ending + sse("[DONE]")))
    assert box.mini("-p", "go")[1] == "done\n"


def test_a_refusal_that_comes_before_the_upload_ends_is_heard(box):
    with socket.create_server(("127.0.0.1", 0)) as gateway:
        gateway.settimeout(PATIENCE_S)
        box.configure(window=10**8, baseUrl=f"http://127.0.0.1:{gateway.getsockname()[1]}/v1")
        wire = box.attach()
        prompt = wire.start("lane.prompt", "x" * 12_000_000)
        with gateway.accept()[0] as visitor:
            visitor.recv(100)
            visitor.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 7\r\n\r\nnot you")
        assert "not you" in wire.finish(prompt)["result"]["error"]


def test_repeated_call_ids_are_made_unique(box):
    same = Http(200, sse(piece("bash", '{"command": "echo x >> log"}', id="0", index=0), "[DONE]"))
    box.script(same, same)
    assert box.mini("-p", "go")[0] == 0 and (box.cwd / "log").read_text() == "x\nx\n"
    check_history(box.model.requests[-1])


@pytest.mark.parametrize("culprit", ["iVBOR", "signed-"])
def test_an_image_or_old_thinking_cannot_block_a_session(box, culprit):
    box.configure(RESPONSES)
    (box.cwd / "pic").write_bytes(PNG)
    wire = box.attach()
    box.script(Say(calls=[("read", {"path": "pic"})], thinking="hm"))
    wire.call("lane.prompt", "one")
    box.model.policy = lambda sent: error(400, "unacceptable") if culprit in sent.text else Say("fine")
    assert wire.call("lane.prompt", "two")["ok"] and wire.call("lane.prompt", "three")["ok"]
    assert len(box.model.requests) == 5


def test_a_key_reaches_no_message_and_no_other_host(box):
    elsewhere, wire = Model(), box.attach()
    box.script(error(401, f"{KEY} is wrong"), error(307, "", location=f"{elsewhere.url}/chat/completions"))
    assert "is wrong" in wire.call("lane.prompt", "a")["error"] and "redirect" in wire.call("lane.prompt", "b")["error"]
    box.configure(apiKey=None, headers={"Authorization": f"Bearer {KEY}"})
    box.script(error(401, f"{KEY} is wrong"))
    assert "[key withheld] is wrong" in wire.call("lane.prompt", "by header")["error"]
    box.configure(apiKey=f"{KEY}\nmore")
    assert "line break" in wire.call("lane.prompt", "c")["error"]
    elsewhere.close()
    assert KEY not in json.dumps(wire.frames) + wire.journal.read_text() and not elsewhere.requests


def test_a_proxy_is_used_but_never_for_loopback(box):
    proxy = Model()
    env = {"http_proxy": proxy.url.removesuffix("/v1")}
    assert box.mini("-p", "hi", **env)[0] == 0 and not proxy.requests
    box.configure(baseUrl="http://model.invalid/v1")
    assert box.mini("-p", "hi", **env)[0] == 0
    proxy.close()
    assert proxy.requests[0].path == "http://model.invalid/v1/chat/completions"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_is_verified(box):
    pem = certified(box, "IP:127.0.0.1")
    box.configure()
    assert "not trusted" in box.mini("-p", "hi")[2] and not box.model.requests
    assert box.mini("-p", "hi", SSL_CERT_FILE=str(pem))[1] == "done\n"


def test_a_key_in_the_environment_is_all_the_configuration_needed(box):
    box.providers(anthropic={"baseUrl": box.model.url.removesuffix("/v1")})
    box.script(use("bash", command="true"))
    assert box.mini("-p", "hi", ANTHROPIC_API_KEY=KEY)[1] == "done\n" and not box.model.lookups
    sent = box.model.requests[0]
    assert (sent.path, sent.body["model"], sent.body["thinking"]["type"]) == (
        "/v1/messages",
        "claude-opus-5-5",
        "adaptive",
    )


def test_lists_are_fetched_on_request_and_their_sizes_kept(box):
    wire = box.attach()
    assert not box.model.lookups and wire.call("models.refresh")["ok"]
    windows = {model["modelId"]: model["contextWindow"] for model in box.attach().snapshot()["models"]["models"]}
    assert windows == {"actor": 200_000, "listed": 12345} and len(box.model.lookups) == 1


def prompted(wire, count=1):
    found = eventually(lambda: [p for p in wire.payloads("models") if p["type"] == "prompt"][count - 1 :])
    return found[0]["requestId"]


def test_login_and_logout(box):
    box.providers(groq={"baseUrl": box.model.url})
    wire = box.attach()
    other = box.attach(wire.session)
    login = wire.start("models.login", "groq", "api_key")
    other.call("models.authReply", prompted(wire), "not theirs to give")
    wire.call("models.authReply", prompted(wire), f" {KEY}\n")
    assert wire.finish(login)["result"]["ok"] and wire.call("lane.prompt", "hi")["ok"]
    assert box.model.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert {payload["type"] for payload in other.payloads("models")} == {"state"}
    assert wire.call("models.logout", "groq")["ok"] and "No API key" in wire.call("lane.prompt", "hi")["error"]


def test_logins_at_once_lose_no_key_and_a_broken_file_is_kept(box):
    names = ["anthropic", "openai", "google", "groq", "xai"]
    wires = [box.attach() for _ in names]
    logins = [wire.start("models.login", name, "api_key") for wire, name in zip(wires, names, strict=True)]
    late = wires[0].start("models.login", "mistral", "api_key")
    for wire, question in [(wire, prompted(wire)) for wire in wires]:
        wire.start("models.authReply", question, "key")
    assert all(wire.finish(login)["result"]["ok"] for wire, login in zip(wires, logins, strict=True))
    assert json.loads((box.state / "auth.json").read_text()).keys() == set(names)
    (box.state / "auth.json").write_text("{oops")
    wires[0].call("models.authReply", prompted(wires[0], 2), "key")
    assert (
        "not valid JSON" in wires[0].finish(late)["result"]["error"]
        and (box.state / "auth.json").read_text() == "{oops"
    )


def test_a_local_server_needs_only_its_address(box):
    box.providers()
    wire = box.attach()
    login = wire.start("models.login", "ollama", "api_key")
    wire.call("models.authReply", prompted(wire), f"127.0.0.1:{box.model.server_port}")
    assert wire.finish(login)["result"]["ok"] and box.mini("-p", "hi")[1] == "done\n"
    assert box.model.requests[0].body["model"] == "listed" and "Authorization" not in box.model.requests[0].headers


def test_an_address_that_was_only_accepted_at_login_does_not_overrule_a_later_one(box):
    box.providers()
    wire = box.attach(env=box.env | {"OLLAMA_HOST": box.model.url})
    login = wire.start("models.login", "ollama", "api_key")
    wire.call("models.authReply", prompted(wire), "")
    assert wire.finish(login)["result"]["ok"]
    assert box.mini("-p", "hi", OLLAMA_HOST=f"localhost:{box.model.server_port}")[1] == "done\n"
    assert box.model.requests[0].headers["Host"].startswith("localhost")


def test_a_model_can_be_chosen_though_the_default_cannot_be_saved(box):
    wire = box.attach()
    (box.state / "settings.json").write_text("{oops")
    assert wire.call("lane.setModel", {"provider": "scripted", "modelId": "other"}) == {"ok": True}
    assert "not saved" in wire.events("notice")[0]["message"]


def test_a_local_login_asks_again_after_a_wrong_address_and_then_for_a_key(box):
    listed = box.model.pages["/v1/models"]
    box.model.pages["/v1/models"] = lambda sent: listed if sent.headers.get("Authorization") else error(401, "who?")
    box.providers()
    wire = box.attach()
    login = wire.start("models.login", "vllm", "api_key")
    for count, answer in enumerate([f"{box.model.url}/wrong", box.model.url, KEY], 1):
        wire.call("models.authReply", prompted(wire, count), answer)
    assert wire.finish(login)["result"] == {"ok": True}
    assert box.mini("-p", "hi")[1] == "done\n"
    assert box.model.requests[0].headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("how", ["callback", "pasted code", "cancel at the prompt", "cancel in the exchange"])
def test_openrouter_login(box, how):
    box.providers(openrouter={"baseUrl": box.model.url, "api": CHAT})
    box.script(Say(ending="hang") if "exchange" in how else Http(200, {"key": KEY}))
    wire = box.attach()
    login, question = wire.start("models.login", "openrouter", "oauth"), prompted(wire)
    url = next(p["notice"]["url"] for p in wire.payloads("models") if "url" in p.get("notice", ""))
    query = dict(urllib.parse.parse_qsl(url.partition("?")[2]))
    visit = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with pytest.raises(OSError, match="404"):
        visit(query["callback_url"].rpartition("/")[0] + "/guess?code=forged")
    if how == "callback":
        assert b"close this tab" in visit(query["callback_url"] + "?code=abc").read()
    elif how != "cancel at the prompt":
        wire.call("models.authReply", question, "abc")
        box.requests(1)
    if "cancel" in how:
        wire.send({"kind": "cancel", "id": login})
        assert wire.finish(login)["kind"] == "error" and wire.lane() and not (box.state / "auth.json").exists()
    else:
        assert wire.finish(login)["result"]["ok"] and KEY in (box.state / "auth.json").read_text()
        sent = box.model.requests[0].body
        proof = base64.urlsafe_b64encode(hashlib.sha256(sent["code_verifier"].encode()).digest()).decode()
        assert sent["code"] == "abc" and proof.rstrip("=") == query["code_challenge"]
    with pytest.raises(OSError, match=r"refused|assign"):
        visit(query["callback_url"] + "?code=late")
