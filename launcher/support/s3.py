"""Access to `s3://` locations."""

from typing import Any

from launcher.support.errors import Refusal


def is_s3(location: str) -> bool:
    return location.startswith("s3://")


def split_uri(uri: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def s3_client() -> Any:
    try:
        import boto3
    except ImportError as error:
        raise Refusal("An s3:// location needs boto3. Run `pip install boto3`.") from error
    return boto3.session.Session().client("s3")
