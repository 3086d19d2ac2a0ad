"""Clients for rewards that AWS runs."""

from typing import Any

from launcher.support.errors import Refusal


def aws_client(service: str, timeout_seconds: float, attempts: int, connections: int, region: str | None = None) -> Any:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import NoRegionError

    retries = {"mode": "standard", "total_max_attempts": attempts}
    config = Config(
        read_timeout=timeout_seconds, connect_timeout=timeout_seconds, retries=retries, max_pool_connections=connections
    )
    try:
        return boto3.session.Session().client(service, region_name=region, config=config)
    except NoRegionError as error:
        raise Refusal(f"{service} needs a region. Add env_vars.AWS_DEFAULT_REGION=REGION.") from error
