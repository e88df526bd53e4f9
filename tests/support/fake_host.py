"""A fake agent host. It runs under that host's name, as the parent of the commands that it runs.

Commands arrive on the socket $COMMAND_SOCKET. Arguments after `--` are an MCP server, which gets
the host's stdio and few of its variables, as from a real host.
"""

import json
import os
import socketserver
import subprocess
import sys
import threading


class CommandHandler(socketserver.StreamRequestHandler):
    def handle(self):
        request = json.loads(self.rfile.readline())
        result = subprocess.run(
            request["command"],
            shell=True,
            input=request["input"],
            env=os.environ | request["env"],
            capture_output=True,
            text=True,
        )
        self.wfile.write(json.dumps([result.returncode, result.stdout, result.stderr]).encode())


if "COMMAND_SOCKET" in os.environ:
    server = socketserver.ThreadingUnixStreamServer(os.environ["COMMAND_SOCKET"], CommandHandler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
if "--" in sys.argv:
    server_environment = {name: os.environ[name] for name in ("HOME", "PATH")}
    subprocess.run(sys.argv[sys.argv.index("--") + 1 :], env=server_environment)
else:
    threading.Event().wait()
