"""As much of a W&B server, on loopback, as the real client needs to make one run, fill it and resume it."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("file_stream"):
            history = (request.get("files") or {}).get("wandb-history.jsonl", {})
            self.server.rows += map(json.loads, history.get("content", ()))
        answer = json.dumps({"data": self._answer(request["query"], request) if "query" in request else {}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def _answer(self, query, request):
        server, given = self.server, request.get("variables") or {}
        project = {"id": "1", "name": "tests", "entity": {"id": "1", "name": "me"}}
        run = {"id": "1", "name": given.get("name"), "historyLineCount": len(server.rows), "project": project}
        if "upsertBucket" in query:
            server.ids |= {given.get("name")} - {None}
            server.names |= {given.get("displayName")} - {None}
            return {"upsertBucket": {"bucket": run}}
        if "RunResumeStatus" in query:
            run |= {
                "summaryMetrics": json.dumps({key: value for row in server.rows for key, value in row.items()}),
                "historyTail": json.dumps([json.dumps(row) for row in server.rows[-1:]]),
                "wandbConfig": '{"t": 1}',
                **{"config": "{}", "eventsTail": "[]", "eventsLineCount": 0, "logLineCount": 0},
            }
            return {"model": project | {"bucket": run if server.ids else None}}
        return {"viewer": {"id": "1", "entity": "me", "username": "me"}, "createRunFiles": {"files": []}}

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    """The server has the run's `rows`, and the `ids` and `names` that it was given."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.rows, server.ids, server.names = f"http://127.0.0.1:{server.server_port}", [], set(), set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
