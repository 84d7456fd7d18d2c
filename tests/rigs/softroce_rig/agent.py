"""Runs in a guest, and runs there what remote.py asks for.

Both directions carry one JSON object per line, each with the "job" that it is about.
  to the guest:    "command" with "env", "cwd" and "as_user"; or "signal"
  from the guest:  "output" with its "stream", 1 or 2; and lastly "status"
"""
import json
import os
import selectors
import subprocess
import threading

NOBODY = 65534
CANNOT_RUN = 127

channel = os.open("/dev/" + next(name for name in os.listdir("/dev") if name.startswith("vport")),
                  os.O_RDWR)
replies = open(channel, "w", closefd=False)
replying = threading.Lock()
children: dict[int, subprocess.Popen[bytes]] = {}


def reply(job: int, **fields: object) -> None:
    with replying:
        print(json.dumps({"job": job, **fields}), file=replies, flush=True)


def follow(job: int, child: subprocess.Popen[bytes]) -> None:
    with child, selectors.DefaultSelector() as streams:
        streams.register(child.stdout, selectors.EVENT_READ, 1)
        streams.register(child.stderr, selectors.EVENT_READ, 2)
        while streams.get_map():
            for key, _ in streams.select():
                if data := os.read(key.fd, 16384):
                    reply(job, stream=key.data, output=data.decode("latin-1"))
                else:
                    streams.unregister(key.fileobj)
    del children[job]
    reply(job, status=child.returncode if child.returncode >= 0 else 128 - child.returncode)


def start(job: int, command: list[str], env: dict[str, str], cwd: str, as_user: bool) -> None:
    identity = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if as_user else {}
    try:
        children[job] = subprocess.Popen(
            command, env={"PATH": os.environ["PATH"], **env}, cwd=cwd, start_new_session=True,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **identity)
    except OSError as error:
        reply(job, stream=2, output=f"softroce: {error}\n")
        reply(job, status=CANNOT_RUN)
    else:
        threading.Thread(target=follow, args=(job, children[job])).start()


def main() -> None:
    print("softroce: ready", flush=True)
    for line in open(channel, closefd=False):
        request = json.loads(line)
        if "command" in request:
            start(**request)
        elif child := children.get(request["job"]):
            try:
                os.killpg(child.pid, request["signal"])
            except ProcessLookupError:
                pass


main()
