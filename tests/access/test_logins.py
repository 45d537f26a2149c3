"""Every way of logging in, for workers and clients, and what becomes of secrets."""

import logging
import re
import traceback

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from rollq import Admin, InvalidInput, NotAuthorized, RollqError
from rollq.transport.settings import ConnectionSettings
from tests.access.keys import Operator, user_key
from tests.support.processes import Nats, Worker, free_port
from tests.support.service import Service

# Every password and token here has this in it, right or wrong.
SECRET = "hunter2"


def save(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


# Each method gives the server's configuration, a login that it accepts, and one that it does not.
def token(folder):
    return f'authorization {{ token: "{SECRET}" }}', {"token": SECRET}, {"token": f"{SECRET}x"}


def password(folder):
    right = {"user": "some.one", "password": f"{SECRET} @/,:#%41"}
    config = f'authorization {{ user: "some.one", password: "{right["password"]}" }}'
    return config, right, right | {"password": SECRET}


def nkey(folder):
    key = user_key()
    # With the newline that an editor or `echo` leaves.
    right, wrong = save(folder, "right.nk", f"{key.seed}\n"), save(folder, "wrong.nk", user_key().seed)
    return f"authorization {{ users: [{{nkey: {key.public}}}] }}", {"nkey_file": right}, {"nkey_file": wrong}


def credentials(folder):
    operator = Operator()
    right = save(folder, "right.creds", operator.credentials())
    wrong = save(folder, "wrong.creds", Operator().credentials())
    return operator.config, {"credentials_file": right}, {"credentials_file": wrong}


def certificate(folder):
    authority = trustme.CA()
    ca = save(folder, "ca.pem", authority.cert_pem.bytes().decode())

    def issue(by, name, identity):
        issued = by.issue_cert(identity)
        return {
            "tls_ca": ca,
            "tls_cert": save(folder, f"{name}.pem", issued.cert_chain_pems[0].bytes().decode()),
            "tls_key": save(folder, f"{name}.key", issued.private_key_pem.bytes().decode()),
        }

    server = issue(authority, "server", "127.0.0.1")
    files = f'cert_file: "{server["tls_cert"]}", key_file: "{server["tls_key"]}", ca_file: "{ca}"'
    config = f"tls {{ {files}, verify: true, timeout: 30 }}"
    return config, issue(authority, "right", "a@example.org"), issue(trustme.CA(), "wrong", "a@example.org")


def failure(expected, **options):
    """All that a client's failure shows, with the errors that caused it."""
    with pytest.raises(expected) as caught, Admin(**{"timeout": None} | options) as admin:
        admin.list_buffers()
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("method", [token, password, nkey, credentials, certificate])
def test_workers_and_clients_log_in(tmp_path, caplog, method):
    caplog.set_level(logging.DEBUG)
    config, right, wrong = method(tmp_path)
    with (
        Nats(tmp_path, config) as nats,
        Worker(nats.url, f"sqlite:///{tmp_path}/rollq.db", log_level="debug", **right) as worker,
        Service(url=nats.url, **right) as rq,
    ):
        name = rq.buffer(kind="task")
        rq.producer(name).publish([{"a": 1}])
        assert rq.consumer(name, wait=True).read(1)[0].raw_task == {"a": 1}
        shown = failure(NotAuthorized, url=nats.url, **wrong) + failure(NotAuthorized, url=nats.url)
    assert SECRET not in shown + caplog.text + worker.output


def test_a_refused_worker_says_so_and_exits(tmp_path):
    config, _, wrong = password(tmp_path)
    with Nats(tmp_path, config, jetstream=False) as nats:
        worker = Worker(nats.url, f"sqlite:///{tmp_path}/rollq.db", log_level="debug", **wrong)
        worker.ready = "refused the credentials"
        with worker:
            assert worker.wait() == 1
    assert worker.lines[-1] == f"rollq: NATS at {nats.url} refused the credentials\n"
    assert SECRET not in worker.output


@pytest.mark.parametrize(
    ("config", "login"), [(f"token: {SECRET}", SECRET), (f"user: me, password: {SECRET}", f"me:{SECRET}")]
)
def test_a_login_in_the_url_works_and_is_not_shown(tmp_path, postgres, config, login):
    # The server trusts everyone, so any password will do.
    db = postgres.create_database().replace("@", f":{SECRET}@")
    with Nats(tmp_path, f"authorization {{ {config} }}") as nats:
        url = nats.url.replace("//", f"//{login}@")
        with Worker(url, db, log_level="debug") as worker, Admin(url=url) as admin:
            assert admin.list_buffers() == []
        shown = failure(NotAuthorized, url=url.replace("@", "x@"))
    settings = ConnectionSettings.load(url=url, token=SECRET, user="me", password=SECRET)
    assert "nats://***@" in worker.output
    assert SECRET not in shown + worker.output + repr(settings) + ConnectionSettings.load(url=url).inbox


@pytest.mark.parametrize(
    "url",
    [
        "http://me:{0}@127.0.0.1",
        "nats://me:{0}@127.0.0.1:port",
        "nats://me:{0}@[127.0.0.1",
        "nats://me:{0},{0}@127.0.0.1",
        "nats://{0},{0}@127.0.0.1",
        "nats://{0}/{0}@127.0.0.1",
        "nats://{0}#{0}@127.0.0.1",
        "nats://{0}?{0}@127.0.0.1",
    ],
)
def test_a_malformed_url_is_refused_without_its_secret(url):
    with pytest.raises(InvalidInput, match="is not like nats://") as caught:
        ConnectionSettings.load(url=url.format(SECRET))
    assert SECRET not in str(caught.value)


def test_servers_that_are_down_are_named_without_their_secrets():
    nowhere = f"me:{SECRET}@127.0.0.1:{free_port()}"
    worker = Worker(f"nats://{nowhere}", f"postgresql://{nowhere}/rollq?password={SECRET}", log_level="debug")
    worker.ready = "waiting for the database"
    with worker:
        shown = failure(RollqError, url=f"nats://{nowhere},nats://{nowhere}", timeout=0)
    assert "cannot reach NATS at nats://***@" in shown
    assert SECRET not in shown + worker.output


@pytest.mark.parametrize("setting", ["nkey_file", "credentials_file", "tls_cert", "tls_ca"])
def test_a_malformed_file_is_refused_without_its_content(tmp_path, setting):
    with Nats(tmp_path, nkey(tmp_path)[0], jetstream=False) as nats:
        shown = failure(InvalidInput, url=nats.url, **{setting: save(tmp_path, "malformed", SECRET)})
    assert SECRET not in shown


def test_an_encrypted_key_is_refused_rather_than_asked_about(tmp_path, nats):
    _, right, _ = certificate(tmp_path)
    key = serialization.load_pem_private_key(right["tls_key"].read_bytes(), None)
    encryption = serialization.BestAvailableEncryption(SECRET.encode())
    right["tls_key"].write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    assert "cannot load" in failure(InvalidInput, url=nats.url, **right)


def test_tls_is_not_given_up_and_the_server_is_verified(tmp_path, nats):
    config, right, _ = certificate(tmp_path)
    assert "TLS with" in failure(NotAuthorized, url=nats.url.replace("nats://", "tls://"))
    assert "TLS with" in failure(NotAuthorized, url=nats.url, **right)
    stranger = save(tmp_path, "stranger.pem", trustme.CA().cert_pem.bytes().decode())
    with Nats(tmp_path, config, jetstream=False) as secure:
        assert "verify failed" in failure(NotAuthorized, url=secure.url, **right | {"tls_ca": stranger})
        assert "TLS with" in failure(NotAuthorized, url=secure.url, tls_ca=right["tls_ca"])


def test_a_server_that_starts_with_the_handshake(tmp_path):
    config, right, _ = certificate(tmp_path)
    with Nats(tmp_path, config, jetstream=False) as nats:
        # The handshake fails or hangs, depending on whether the server's greeting comes before it.
        shown = failure(RollqError, url=nats.url, tls_handshake_first=True, timeout=0, **right)
        assert "turn tls_handshake_first off" in shown
    if re.search(r"Version: +2\.9\.", nats.output):
        pytest.skip("NATS 2.9 has no handshake_first")
    with Nats(tmp_path, config.replace("verify:", "handshake_first: true, verify:"), jetstream=False) as nats:
        assert "set tls_handshake_first" in failure(RollqError, url=nats.url, timeout=0, **right)
        with (
            Worker(nats.url, f"sqlite:///{tmp_path}/rollq.db", "--tls-handshake-first", **right),
            Admin(url=nats.url, tls_handshake_first=True, **right) as admin,
        ):
            assert admin.list_buffers() == []


def test_a_key_file_as_editors_save_it(tmp_path):
    key, operator = user_key(), Operator()
    (tmp_path / "seed").write_bytes(f"\ufeff{key.seed}\r\n".encode())
    assert ConnectionSettings.load(nkey_file=tmp_path / "seed").key().public == key.public
    (tmp_path / "creds").write_bytes(operator.credentials().replace("\n", "\r\n").encode())
    with Nats(tmp_path, operator.config, jetstream=False) as nats:
        shown = failure(RollqError, url=nats.url, credentials_file=tmp_path / "creds", timeout=0)
    assert "no rollq worker is running" in shown

    mistyped = key.seed[:10] + ("B" if key.seed[10] == "A" else "A") + key.seed[11:]
    with pytest.raises(InvalidInput, match="has no user's seed"):
        ConnectionSettings.load(nkey_file=save(tmp_path, "seed", mistyped)).key()
