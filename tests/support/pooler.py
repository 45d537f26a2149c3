"""A real PgBouncer in front of a PostgreSQL."""

import os
import shutil
from urllib.parse import urlsplit

from tests.support.processes import ROOT, UNPACKED_LIBRARIES, Process, free_port


def find_pgbouncer():
    places = [os.environ["PATH"], "/usr/sbin", str(ROOT / ".tools/usr/sbin")]
    return shutil.which("pgbouncer", path=os.pathsep.join(places))


class PgBouncer(Process):
    """In transaction mode, and taking its few sessions in turn, so that a client never keeps one."""

    def __init__(self, folder, postgres):
        program, self._postgres, self.port = find_pgbouncer(), postgres, free_port()
        if program is None:
            raise RuntimeError("PgBouncer is not installed; `make test` installs it")
        (folder / "pgbouncer.ini").write_text(f"""
[databases]
* = host=127.0.0.1 port={urlsplit(postgres.url).port} user=rollq
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_idle_timeout = 5
server_round_robin = 1
""")
        # It refuses to run as root.
        user = ["--user", "nobody"] if os.geteuid() == 0 else []
        command = [program, *user, folder / "pgbouncer.ini"]
        super().__init__(command, "process up", env={"LD_LIBRARY_PATH": UNPACKED_LIBRARIES})

    def create_database(self):
        return f"postgresql://rollq@127.0.0.1:{self.port}{urlsplit(self._postgres.create_database()).path}"
