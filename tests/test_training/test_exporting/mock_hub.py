"""The part of the Hugging Face hub's API that a push uses, on loopback."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_" + "t" * 30


class MockHub(ThreadingHTTPServer):
    """`repos` has whether each is `private`, and its `files`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.repos, self.is_full = f"http://127.0.0.1:{self.server_port}", {}, False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, path, body):
        if path == "/api/whoami-v2":
            return 200, {"name": "someone", "auth": {"accessToken": {"role": "write"}}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'someone'}/{asked['name']}"
            is_private = asked.get("private") or asked.get("visibility") == "private"
            self.repos.setdefault(name, {"private": is_private, "files": {}})
            return 200, {"url": f"{self.url}/{name}"}
        name, action = re.match(r"/api/models/([^/]+/[^/?]+)/?(\w*)", path).groups()
        if (repo := self.repos.get(name)) is None:
            return 404, {"error": "Repository not found"}
        if action == "tree":
            return 200, [{"type": "file", "path": p, "size": 1, "oid": "0"} for p in repo["files"]]
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [file | mode for file in json.loads(body)["files"]]}
        if action == "commit":
            return self._commit(repo["files"], map(json.loads, body.splitlines()), name)
        return 200, {"id": name, "private": repo["private"], "sha": "0" * 40}

    def _commit(self, files, lines, name):
        if self.is_full:
            return 403, {"error": "Private repository storage limit reached"}
        for line in lines:
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{'1' * 40}", "commitOid": "1" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        status, reply = self.server.answer(self.path, body) if is_known else (401, {"error": "No"})
        content = json.dumps(reply).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass
