"""kvferry-proxy between scripted servers. py/engine_tests has it between real ones."""

import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import LOOPBACK, PATIENCE, command, eventually, port_of, run

BODY = {"model": "m", "prompt": "hello", "max_tokens": 9, "stream": True, "stream_options": {}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.append(self.headers["Authorization"])
        status, answer = self.server.answer(body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data) + self.server.missing_bytes))
        self.end_headers()
        self.wfile.write(data)


class Server(ThreadingHTTPServer):
    """A decode server that answers with the parameters it was given, until `answer` is replaced."""

    def __init__(self):
        super().__init__((LOOPBACK, 0), Handler)
        self.url = f"http://{LOOPBACK}:{self.server_port}"
        self.bodies, self.keys, self.missing_bytes = [], [], 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def answer(self, body):
        return 200, body.get("kv_transfer_params")


@pytest.fixture
def serve(processes):
    def serve(workers=None):
        server = processes.enter_context(Server())
        processes.callback(server.shutdown)
        if workers:
            server.answer = prefilling(workers)
        return server

    return serve


def prefilling(workers, first=lambda: None):
    def answer(body):
        first()
        given = {"do_remote_prefill": True, "kvferry_id": body["kv_transfer_params"]["kvferry_id"]}
        return 200, {"kv_transfer_params": given | {"kvferry_workers": workers, "added by vLLM": 0}}

    return answer


def start(processes, prefill, decode, *options):
    return processes.listening(
        command("kvferry-proxy"), "--port", "0", "--prefill", *prefill, "--decode", *decode, *options
    )


def ask(proxy, body=BODY):
    connection = http.client.HTTPConnection(LOOPBACK, port_of(proxy.address), timeout=PATIENCE)
    try:
        data = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", "/v1/completions", data, {"Authorization": "Bearer key"})
        answer = connection.getresponse()
        return answer.status, json.load(answer)
    finally:
        connection.close()


def test_decode_is_asked_while_prefill_computes_once_its_workers_are_known(processes, serve):
    prefill, decode = serve(["worker"]), serve()
    proxy = start(processes, [prefill.url], [decode.url])
    ask(proxy)
    prefill.answer = prefilling(["worker"], lambda: eventually(lambda: len(decode.bodies) == 2))
    status, params = ask(proxy, BODY | {"kv_transfer_params": {"kvferry_workers": ["the client's"]}})
    assert (status, params["kvferry_workers"]) == (200, ["worker"])
    assert decode.bodies[1:] == [BODY | {"kv_transfer_params": params}]
    outgoing = {"do_remote_decode": True, "kvferry_id": params["kvferry_id"]}
    short = {"max_tokens": 1, "n": 1, "stream": False, "kv_transfer_params": outgoing}
    assert prefill.bodies[1] == {"model": "m", "prompt": "hello", **short}
    assert {*prefill.keys, *decode.keys} == {"Bearer key"}


def test_decode_is_asked_again_when_prefills_workers_have_changed(processes, serve):
    prefill = serve(["old"])
    proxy = start(processes, [prefill.url], [serve().url])
    ask(proxy)
    prefill.answer = prefilling(["new"])
    assert ask(proxy)[1]["kvferry_workers"] == ["new"]


def test_requests_are_spread_over_the_servers(processes, serve):
    prefills, decodes = [serve(["a"]), serve(["b"])], [serve(), serve(), serve()]
    proxy = start(processes, [it.url for it in prefills], [it.url for it in decodes])
    assert sorted(ask(proxy)[1]["kvferry_workers"][0] for _ in range(6)) == list("aaabbb")
    assert all(it.bodies for it in decodes)


@pytest.mark.parametrize("answer", [(500, {}), (400, {}), (200, {"kv_transfer_params": None}), None])
def test_without_a_prefill_decode_computes(processes, serve, refusing, answer):
    prefill = serve()
    prefill.answer = lambda body: answer
    proxy = start(processes, [prefill.url if answer else f"http://{refusing}"], [serve().url])
    assert ask(proxy) == (200, None)


def test_a_frozen_prefill_is_given_up_and_named(processes, serve, taken):
    proxy = start(processes, [f"http://{taken}"], [serve().url], "--prefill-timeout", "0.2")
    assert ask(proxy) == (200, None)
    eventually(lambda: f"{taken} failed: no answer within the --prefill-timeout of 0.2 s" in proxy.log)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": ["a", "b"]},
        {"prompt": "a", "n": 2},
        {"prompt_embeds": ["a", "b"]},
        {"prompt": [1, 2], "prompt_embeds": "b"},
    ],
)
def test_several_sequences_go_straight_to_decode(processes, serve, body):
    prefill = serve(["worker"])
    assert ask(start(processes, [prefill.url], [serve().url]), body) == (200, None)
    assert not prefill.bodies


def test_a_dead_decode_is_passed_over_and_named(processes, serve, refusing):
    prefill, dead = serve(["worker"]), f"http://{refusing}"
    assert ask(start(processes, [prefill.url], [dead, serve().url]))[1]["kvferry_workers"] == ["worker"]
    assert len(prefill.bodies) == 1
    status, answer = ask(start(processes, [prefill.url], [dead]))
    assert (status, answer["error"]["message"]) == (502, f"no decode server answers: {dead}")


def test_decodes_errors_reach_the_client(processes, serve):
    decode = serve()
    proxy = start(processes, [serve(["worker"]).url], [decode.url])
    decode.answer = lambda body: (404, {"error": "no such model"})
    assert ask(proxy) == (404, {"error": "no such model"})
    decode.missing_bytes = 1
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        ask(proxy)


def test_bad_input(processes, refusing, taken):
    url = f"http://{refusing}"
    proxy = start(processes, [url], [url])
    assert "not JSON" in ask(proxy, b"{")[1]["error"]["message"]
    assert ask(proxy, [])[0] == 400
    assert "is not a URL" in run(command("kvferry-proxy"), "--prefill", "host:1", "--decode", url).stderr
    assert "not a positive number" in run(command("kvferry-proxy"), "--prefill-timeout", "0").stderr
    clash = run(command("kvferry-proxy"), "--prefill", url, "--decode", url, "--port", str(port_of(taken)))
    assert (clash.returncode, f"cannot listen on {taken}" in clash.stderr) == (1, True)
