"""A server on loopback that answers as a test tells it to, and episodes to put before it."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from thinkrl.data.records import Episode, Row, Task, Trace


class StandIn(ThreadingHTTPServer):
    """Gives the `script` in order, then `respond(body)`: a body, or (status, body[, headers])."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.bodies, self.headers, self.paths = [], [], [], []
        self.respond = lambda body: said("fine")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def questions(self):
        return [body["messages"][-1]["content"] for body in self.bodies]

    def judge_with(self, decide):
        """Reply with `decide(field, lines)`, where `lines` are the question's labelled values."""

        def respond(body):
            (field,) = body["response_format"]["json_schema"]["schema"]["required"]
            value = decide(field, lines_of(body["messages"][-1]["content"]))
            return value if isinstance(value, tuple) else said(json.dumps({field: value}))

        self.respond = respond


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(body)
        server.headers.append(self.headers)
        server.paths.append(self.path)
        reply = server.script.pop(0) if server.script else server.respond(body)
        with suppress(OSError):
            if callable(reply):
                reply(self)
                return
            status, content, headers = (
                (*reply, {})[:3] if type(reply) is tuple else (200, reply, {})
            )
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )

    def log_message(self, *arguments):
        pass


def said(content, finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 11, "completion_tokens": 3}}


def fault(code, message="no", **fields):
    return {"error": {"code": code, "message": message, **fields}}


def lines_of(question):
    labelled = (line.partition(": ") for line in question.split("\n\n")[1].splitlines())
    return {label: json.loads(value) for label, _, value in labelled}


def episode(prompt, answer, **columns):
    messages = ({"role": "user", "content": prompt},)
    task = Task(Row({"prompt": prompt, **columns}, "row 1"), messages, (4,))
    trace = Trace((4, 5), (False, True), finish_reason="stop_token")
    return Episode(task, (*messages, {"role": "assistant", "content": answer}), (trace,))


def items(count, about="it"):
    return [{"category": "important", "description": f"{about} {n}"} for n in range(count)]
