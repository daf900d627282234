"""A scripted model on loopback. It speaks all three APIs, and picks one by the request's path."""

import itertools
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

serial = itertools.count(1)


@dataclass
class Say:
    """A streamed reply. `text` is one delta or a list of them; a call is (name, arguments as a dict or as raw text)."""

    text: str | list = ""
    calls: list = field(default_factory=list)
    thinking: str = ""
    tokens: int = 50
    pace: float = 0
    ending: str = "whole"  # or "length", "cut" (the stream just stops), "hang" (until the model is released)

    def deltas(self):
        return [self.text] * bool(self.text) if isinstance(self.text, str) else self.text

    def numbered_calls(self):
        for name, arguments in self.calls:
            yield f"call_{next(serial)}", name, arguments if isinstance(arguments, str) else json.dumps(arguments)


@dataclass
class Http:
    """A response that is not streamed."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


def use(name, **arguments):
    return Say(calls=[(name, arguments)])


def error(status, message, **headers):
    return Http(status, {"error": {"message": message}}, {k.replace("_", "-"): v for k, v in headers.items()})


def chat_events(say):
    def delta(finish=None, **fields):
        return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}

    if say.thinking:
        yield delta(reasoning_content=say.thinking)
    for text in say.deltas():
        yield delta(content=text)
    for index, (call_id, name, arguments) in enumerate(say.numbered_calls()):
        yield delta(tool_calls=[{"index": index, "id": call_id, "function": {"name": name, "arguments": ""}}])
        for at in range(0, len(arguments), 40):
            yield delta(tool_calls=[{"index": index, "function": {"arguments": arguments[at : at + 40]}}])
    if say.ending in ("whole", "length"):
        usage = {"prompt_tokens": say.tokens, "completion_tokens": 5}
        yield delta("length" if say.ending == "length" else "stop") | {"usage": usage}
        yield "[DONE]"


def messages_events(say):
    blocks = []
    if say.thinking:
        blocks.append(({"type": "thinking"}, [{"thinking": say.thinking}, {"signature": f"signed-{next(serial)}"}]))
    if say.text:
        blocks.append(({"type": "text"}, [{"text": text} for text in say.deltas()]))
    for call_id, name, arguments in say.numbered_calls():
        blocks.append(({"type": "tool_use", "id": call_id, "name": name}, [{"partial_json": arguments}]))
    yield {"type": "message_start", "message": {"usage": {"input_tokens": say.tokens}}}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    if say.ending in ("whole", "length"):
        reason = "max_tokens" if say.ending == "length" else "end_turn"
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 5}}
        yield {"type": "message_stop"}


def responses_events(say):
    items = []
    if say.thinking:
        summary, n = [{"type": "summary_text", "text": say.thinking}], next(serial)
        items.append({"type": "reasoning", "id": f"rs_{n}", "summary": summary, "encrypted_content": f"signed-{n}"})
    if say.text:
        content = [{"type": "output_text", "text": "".join(say.deltas()), "annotations": []}]
        message = {"type": "message", "id": f"msg_{next(serial)}", "role": "assistant", "status": "completed"}
        items.append(message | {"content": content})
    for call_id, name, arguments in say.numbered_calls():
        items.append({"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id})
        items[-1] |= {"name": name, "arguments": arguments}
    for index, item in enumerate(items):
        for text in say.deltas() if item["type"] == "message" else ():
            yield {"type": "response.output_text.delta", "output_index": index, "delta": text}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    if say.ending in ("whole", "length"):
        kind = "response.incomplete" if say.ending == "length" else "response.completed"
        yield {"type": kind, "response": {"usage": {"input_tokens": say.tokens, "output_tokens": 5}}}


EVENTS = {"completions": chat_events, "messages": messages_events, "responses": responses_events}


def sse(*events):
    return b"".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n".encode() for e in events)


@dataclass
class Request:
    path: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def text(self):
        return self.raw.decode()

    @property
    def is_summary(self):
        return b'"tools"' not in self.raw


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def do_GET(self):
        self.server.lookups.append(Request(self.path, dict(self.headers), b""))
        page = self.server.pages.get(self.path.partition("?")[0], Http(404, "no such page"))
        self.send_whole(page(self.server.lookups[-1]) if callable(page) else page)

    def do_POST(self):
        request = Request(self.path, dict(self.headers), self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.reply_to(request)
        self.send_whole(reply) if isinstance(reply, Http) else self.send_stream(reply)

    def send_whole(self, reply):
        body = reply.body if isinstance(reply.body, str | bytes) else json.dumps(reply.body)
        body = body.encode() if isinstance(body, str) else body
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(body), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def send_stream(self, say):
        if say.ending == "hang" and not say.text:
            return self.server.released.wait(60)  # Not even headers.
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        events = EVENTS[self.path.partition("?")[0].rpartition("/")[2]](say)
        chunks = (b"%x\r\n%s\r\n" % (len(d), d) for d in map(sse, events))
        for chunk in chunks if say.pace else [b"".join(chunks)]:
            self.wfile.write(chunk)
            time.sleep(say.pace)
        if say.ending == "hang":
            self.server.released.wait(60)
        self.wfile.write(b"0\r\n\r\n")


class Model(ThreadingHTTPServer):
    """Answers from `script`, in order, and then by `policy`. A reply may be a function of the request."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/v1"
        self.script, self.requests, self.lookups, self.connections = [], [], [], []
        self.policy = lambda request: Say("THE SUMMARY" if request.is_summary else "done")
        self.pages = {"/v1/models": Http(200, {"data": [{"id": "listed", "context_length": 12345}]})}
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reply_to(self, request):
        reply = self.script.pop(0) if self.script else self.policy
        self.requests.append(request)
        return reply(request) if callable(reply) else reply

    def handle_error(self, *_):
        pass  # Workers hang up, and are killed, in mid-request.

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()
