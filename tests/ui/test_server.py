import http.client
from urllib.parse import urlencode

import psutil
import pytest

from rollq import InvalidInput
from rollq.transport.settings import ConnectionSettings
from rollq.ui.server import needs_token
from tests.cli.invoke import invoke
from tests.support.service import experience
from tests.ui.support import on_both_databases, strict_json


def ask(viewer, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", viewer.port)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def api(viewer, path):
    return strict_json(ask(viewer, f"/api/buffers/{path}").text)


def test_listens_on_loopback_only(viewer):
    sockets = psutil.Process(viewer.pid).net_connections()
    assert [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_credentials_or_an_address_beyond_loopback_need_a_token():
    nothing, file = ConnectionSettings(), __file__
    assert [needs_token(one, nothing) for one in ("127.0.0.1", "::1", "0.0.0.0", "::")] == [0, 0, 1, 1]
    for held in (
        {"token": "t"},
        {"user": "u", "password": "p"},
        {"url": "nats://127.0.0.1:1,nats://u:p@127.0.0.1:2"},
        *({name: file} for name in ("nkey_file", "credentials_file", "tls_cert")),
    ):
        assert needs_token("127.0.0.1", ConnectionSettings(**held))


@pytest.mark.parametrize("path", ["/", "/static/app.js", "/api/buffers"])
def test_other_host_headers_are_refused(viewer, path):
    for host in ("localhost:9000", "127.0.0.1", "[::1]:9000"):
        assert ask(viewer, path, Host=host).status == 200
    for host in ("other.test", f"other.test:{viewer.port}", "localhost.other.test", "127.0.0.1.test", ""):
        assert ask(viewer, path, Host=host).status == 403


def test_it_only_reads_and_only_for_its_own_page(rq, viewer):
    path = f"/api/buffers/{rq.buffer()}"
    assert {ask(viewer, path, method).status for method in ("POST", "PUT", "DELETE")} == {405}
    assert ask(viewer, path, **{"Sec-Fetch-Site": "cross-site"}).status == 403
    assert ask(viewer, "/static/../server.py").status in (403, 404)
    assert "default-src 'none'" in ask(viewer, "/").getheader("Content-Security-Policy")


def test_bad_requests_name_their_cause(rq, viewer):
    name = rq.buffer()
    rq.producer(name).write([experience()])
    for path, cause in {
        f"{name}-not": "-not",
        "a.b/items": "buffer name",
        f"{name}/items?reward_min=nan": "NaN",
        f"{name}/items?rewrd_min=1": "did you mean 'reward_min'",
        f"{name}/items?self=1": "unknown key 'self'",
        f"{name}/items?before=x": "before",
        f"{name}/items?sort=size": "sort",
        f"{name}/items?batch=1": "both its consumer and its number",
        f"{name}/batch?consumer=nobody&batch=1": "no consumer with the name or id 'nobody'",
        f"{name}/task": "say which task",
        f"{name}/states?rows=1,x": "rows",
        f"{name}/items/2": "no item at position 2: positions go from 1 to 1 so far",
        f"{name}/items/{2**64}": "position",
        f"{name}/groups/2": "no such group",
        f"{name}/items/1/tokens/chosen": "no 'chosen' tokens",
    }.items():
        assert cause in api(viewer, path)["message"]


@on_both_databases
def test_large_buffers_are_sampled_but_their_few_unread_items_are_not(rq, viewer):
    name = rq.buffer()
    producer = rq.producer(name)
    producer.write([experience(0, reward=0.0)] * 3000 + [experience(1, reward=1.0)] * 3000)
    rq.consumer(name, batch_size=6000).read().ack()
    producer.write([experience(3), experience(5), experience(5)])

    stored = api(viewer, f"{name}/charts")
    assert (stored["sampled"], stored["total"]) == (5000, 6003)
    [line] = stored["reward"]
    assert [(one["mean"], round(one["count"], -2)) for one in line["points"]] == [(0, 2500), (1, 2500)]
    for filters, total, sampled in [("position_min=104", 5900, 5000), ("reward_min=1", 3000, 3000)]:
        some = api(viewer, f"{name}/charts?{filters}")
        assert (some["total"], some["sampled"]) == (total, sampled)
    assert [bar["counts"] for bar in stored["tokens"]] == [{"all": 6003}]
    ages = api(viewer, f"{name}/staleness")["staleness"]
    assert [(bar["low"], bar["counts"]["ready"]) for bar in ages] == [(0, 2), (1, 0), (2, 1)]


@on_both_databases
def test_a_search_pages_and_counts_across_many_listings(rq, viewer):
    name, found = rq.buffer(), range(7, 1200, 20)
    items = [experience(reward=n % 7, response_text="Found" * (n in found)) for n in range(1, 1200)]
    rq.producer(name).write(items)
    assert api(viewer, f"{name}/count?contains=found") == len(found)
    for sort, expected in {"": found[::-1], "&sort=reward": sorted(found, key=lambda n: n % 7)}.items():
        listed, place = [], {}
        while place is not None:
            page = api(viewer, f"{name}/items?contains=found{sort}&{urlencode(place)}")
            listed, place = listed + [one["position"] for one in page["items"]], page["pages"][2]
        assert listed == list(expected)
    # What was searched is remembered, but not past a change.
    rq.producer(name).write([experience(task="late")])
    assert api(viewer, f"{name}/count?contains=later") == 0
    rq.consumer(name, reader="judge", batch_size=1200).read().set(prompt_text=[""] * 1199 + ["later"])
    assert api(viewer, f"{name}/count?contains=later") == 1


def test_a_taken_port_and_a_missing_tokenizer_are_explained(rq, viewer, tmp_path):
    with pytest.raises(InvalidInput, match=r"already in use.*--port"):
        invoke(rq, "ui", "--port", viewer.port)
    with pytest.raises(InvalidInput, match=r"cannot load a tokenizer\.json"):
        invoke(rq, "ui", "--tokenizer", tmp_path / "missing")
