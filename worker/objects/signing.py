"""Where a bucket is and who asks, found as AWS's own tools find it: from variables, a profile or a role."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence

import botocore.session
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import NoCredentialsError

from rollq.core.errors import InvalidInput

_ENCRYPTIONS = "AES256", "aws:kms", "aws:kms:dsse"
_HEADER = "x-amz-server-side-encryption"


def encryption_headers() -> dict[str, str]:
    key = os.environ.get("AWS_SSE_KMS_KEY_ID", "")
    kind = os.environ.get("AWS_SERVER_SIDE_ENCRYPTION") or (key and "aws:kms")
    if os.environ.get("AWS_SSE_CUSTOMER_KEY_BASE64"):
        raise InvalidInput("AWS_SSE_CUSTOMER_KEY_BASE64 cannot be used, as every client would need that key")
    if kind and kind not in _ENCRYPTIONS:
        raise InvalidInput(
            f"AWS_SERVER_SIDE_ENCRYPTION must be one of {', '.join(_ENCRYPTIONS)}, not {kind!r}"
        )
    if key and kind == "AES256":
        raise InvalidInput("AWS_SSE_KMS_KEY_ID needs AWS_SERVER_SIDE_ENCRYPTION=aws:kms, not AES256")
    bucket_key = os.environ.get("AWS_SSE_BUCKET_KEY_ENABLED", "").lower() in ("true", "1", "yes", "on")
    headers = {
        _HEADER: kind,
        f"{_HEADER}-aws-kms-key-id": key,
        f"{_HEADER}-bucket-key-enabled": "true" if bucket_key else "",
    }
    return {name: value for name, value in headers.items() if value}


class Signer:
    """Every call may block, since a role's credentials come from a server and have to be renewed."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket, self._prefix = bucket, prefix
        session = botocore.session.get_session()
        self._credentials = session.get_credentials()
        if self._credentials is None:
            raise NoCredentialsError
        # botocore reads only AWS_DEFAULT_REGION.
        self._region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
        self.authorities: str | None = session.get_config_variable("ca_bundle") or None
        # By default URLs would name Amazon's global endpoint, which does not know a new bucket yet.
        style = {"addressing_style": "path"} | (session.get_config_variable("s3") or {})
        config = Config(
            signature_version="s3v4", s3=style, proxies={}, read_timeout=20, retries={"mode": "standard"}
        )
        self._client = session.create_client("s3", self._region, config=config, verify=self.authorities)
        # The client takes three times as long to sign, because it works out the endpoint anew for each URL.
        sample = self._client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": f"{prefix}-"})
        self._stem: str = sample.partition("?")[0].removesuffix("-")

    def sign(
        self, method: str, names: Sequence[str], seconds: float, headers: Mapping[str, str]
    ) -> list[str]:
        """A request that lacks one of these headers is refused."""
        credentials = self._credentials.get_frozen_credentials()
        signature = S3SigV4QueryAuth(credentials, "s3", self._region, math.ceil(seconds))
        requests = [AWSRequest(method, self._stem + name, headers) for name in names]
        for request in requests:
            signature.add_auth(request)
        return [request.url for request in requests]

    def pages(self) -> Iterator[list[str]]:
        listing = self._client.get_paginator("list_objects_v2")
        for page in listing.paginate(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/"):
            yield [one["Key"].removeprefix(self._prefix) for one in page.get("Contents", ())]
