"""A stand-in for wandb's server on loopback, for the real client to talk to.

It answers the requests that the client was seen to make, and keeps what they send.
"""

import base64
import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789" * 4
ENTITY = "someone"


def wandb_variables(url, home):
    """Point every address and every file that the client uses at `url` and `home`."""
    addresses = ("BASE_URL", "APP_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL")
    return [
        *((f"WANDB_{name}", url) for name in addresses),
        *((f"WANDB_{name}_DIR", str(home / name)) for name in ("CONFIG", "CACHE", "DATA")),
        ("WANDB_ERROR_REPORTING", "false"),
        ("NETRC", str(home / "netrc")),
    ]


class Run:
    def __init__(self):
        self.fields, self.uploads, self.exit_codes = {}, {}, []
        self.stopped = False  # By the button.
        self.streams = defaultdict(dict)  # By file and by line: one sent again replaces the first.

    def lines(self, name):
        stream = self.streams[f"wandb-{name}.jsonl"]
        return [json.loads(stream[offset]) for offset in sorted(stream)]


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.views = defaultdict(Run), {}
        self.down, self.refused = False, 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def answer(self, query, variables):
        name = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        return getattr(self, f"on_{name}", lambda **_: {})(**variables)

    def on_Viewer(self, **_):
        return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY, "flags": "{}"}}

    on_GetDefaultEntity = on_Viewer

    def on_UpsertView2(self, **view):
        """Only its id says that a view is one that exists."""
        key = view.get("id") or f"view{len(self.views)}"
        self.views[key] = view | {"id": key, "updatedAt": "2026-01-01T00:00:00"}
        return {"upsertView": {"view": self.views[key], "inserted": "id" not in view}}

    def on_View(self, viewName, **_):
        edges = [{"node": view} for view in self.views.values() if view["name"] == viewName]
        return {"project": {"allViews": {"edges": edges}}}

    def on_UpsertBucket(self, **fields):
        name = fields.get("name") or fields["id"]
        kept = self.runs[name].fields
        kept |= {key: value for key, value in fields.items() if value is not None}
        project = {"name": kept.get("project"), "entity": {"name": kept.get("entity") or ENTITY}}
        bucket = {"id": name, "name": name, "displayName": kept.get("displayName")}
        return {"upsertBucket": {"bucket": bucket | {"project": project}}}

    def on_RunResumeStatus(self, name, **_):
        if name not in self.runs:
            return {"model": {"bucket": None}}
        run = self.runs[name]
        tails = {
            key: json.dumps([*map(json.dumps, run.lines(key)[-1:])])
            for key in ("history", "events")
        }
        bucket = {
            "id": name,
            "name": name,
            "config": run.fields.get("config", "{}"),
            "summaryMetrics": "{}",
            "wandbConfig": '{"t": 1}',
            "logLineCount": 0,
            **{f"{key}LineCount": len(run.lines(key)) for key in tails},
            **{f"{key}Tail": tail for key, tail in tails.items()},
        }
        return {"model": {"bucket": bucket}}

    def on_CreateRunFiles(self, run, files, **_):
        urls = [{"name": name, "uploadUrl": f"{self.url}/upload/{run}/{name}"} for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": urls}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self._body()
        if server.down:
            server.refused += self.path.endswith("file_stream")
            return self._reply({}, 503)
        if base64.b64encode(f"api:{KEY}".encode()).decode() not in self.headers["Authorization"]:
            return self._reply({"errors": [{"message": "user is not logged in"}]}, 401)
        request = json.loads(body)
        if self.path == "/graphql":
            variables = request.get("variables") or {}
            if (variables.get("entity") or variables.get("entityName") or ENTITY) != ENTITY:
                return self._reply({"errors": [{"message": "permission denied"}]}, 403)
            return self._reply({"data": server.answer(request["query"], variables)})
        run = server.runs[self.path.split("/")[-2]]
        for name, chunk in request.get("files", {}).items():
            run.streams[name].update(enumerate(chunk["content"], chunk["offset"]))
        if request.get("complete"):
            run.exit_codes.append(request["exitcode"])
        self._reply({"stopped": run.stopped})

    def do_PUT(self):
        _, _, run, name = self.path.split("/", 3)
        self.server.runs[run].uploads[name] = self._body()
        self._reply({})

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _reply(self, content, status=200):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
