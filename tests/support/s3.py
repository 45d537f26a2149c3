"""A real S3 server on loopback: MinIO, with its console, update check and call-home turned off."""

import os
import shutil
from pathlib import Path

from obstore.store import S3Store

from tests.support.processes import ROOT, Process, free_port

BUCKET = "payloads"
_USER, _PASSWORD = "rollq", "only-for-tests"


def find_minio():
    return shutil.which("minio", path=os.pathsep.join([str(ROOT / ".tools/s3/bin"), *os.get_exec_path()]))


class S3(Process):
    """It has one bucket. Starting it again keeps its port and data."""

    def __init__(self, folder):
        if (minio := find_minio()) is None:
            raise RuntimeError("MinIO is not installed; `make dev` installs it")
        data, self.port = Path(folder) / "data", free_port()
        (data / BUCKET).mkdir(parents=True)
        self.endpoint = f"http://127.0.0.1:{self.port}"
        env = {f"MINIO_{name}": "off" for name in ("BROWSER", "UPDATE", "CALLHOME_ENABLE")}
        env |= {"MINIO_ROOT_USER": _USER, "MINIO_ROOT_PASSWORD": _PASSWORD, "HOME": str(folder)}
        super().__init__([minio, "server", "--address", f"127.0.0.1:{self.port}", data], "API: ", env=env)

    def credentials(self, endpoint=None):
        """A worker's environment. Without credentials, an S3 client would ask a cloud's metadata address."""
        return {
            "AWS_ENDPOINT_URL": endpoint or self.endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint or self.endpoint,
            "AWS_ENDPOINT": endpoint or self.endpoint,
            "AWS_ACCESS_KEY_ID": _USER,
            "AWS_SECRET_ACCESS_KEY": _PASSWORD,
        }

    def client(self, prefix):
        return S3Store(
            BUCKET,
            prefix=prefix,
            aws_endpoint_url_s3=self.endpoint,
            access_key_id=_USER,
            secret_access_key=_PASSWORD,
            client_options={"allow_http": True},
        )
