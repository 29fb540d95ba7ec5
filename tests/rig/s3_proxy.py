"""Stands between a client and an S3 server on loopback, logs each request, and spoils some.

    python s3_proxy.py PORT SERVER_PORT FOLDER

FOLDER/fault.json says what to do to the next requests that match: {method, name, action, times}.
"""

import http.client
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    lock = threading.Lock()

    def action(self):
        with self.lock:
            fault = json.loads((FOLDER / "fault.json").read_text())
            if not (fault and fault["times"] and self.command == fault["method"]):
                return None
            if fault["name"] not in self.path:
                return None
            (FOLDER / "fault.json").write_text(json.dumps(fault | {"times": fault["times"] - 1}))
            return fault["action"]

    def relay(self):
        body, action = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.action()
        status, headers, answer = 503, [("Content-Length", len(SLOW_DOWN))], SLOW_DOWN
        if action in (None, "cut the reply", "lose the reply"):
            status, headers, answer = self.ask_the_server(body)
        with self.lock, open(FOLDER / "requests.jsonl", "a") as log:
            line = {"method": self.command, "path": self.path, "action": action}
            print(json.dumps(line | {"sent": len(body), "received": len(answer)}), file=log)
        if action == "stall":
            time.sleep(3600)
        self.close_connection = action not in (None, "throttle")
        if action in ("drop", "lose the reply"):
            return
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer[: len(answer) // 2] if action == "cut the reply" else answer)

    def ask_the_server(self, body):
        server = http.client.HTTPConnection("127.0.0.1", SERVER_PORT)
        server.request(self.command, self.path, body, dict(self.headers))
        reply = server.getresponse()
        answer = reply.read()
        headers = [each for each in reply.getheaders() if each[0] != "Transfer-Encoding"]
        if reply.chunked:
            headers.append(("Content-Length", len(answer)))
        server.close()
        return reply.status, headers, answer

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


if __name__ == "__main__":
    SERVER_PORT, FOLDER = int(sys.argv[2]), Path(sys.argv[3])
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
