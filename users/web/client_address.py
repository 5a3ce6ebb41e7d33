"""Clients' network addresses."""

import ipaddress

from django.http import HttpRequest


def origin_of(request: HttpRequest) -> str:
    """For the audit log."""
    return f"from {request.META.get('REMOTE_ADDR') or 'an unknown address'}"


def throttled_address(request: HttpRequest) -> str | None:
    address = address_in(request.META.get("REMOTE_ADDR", ""))
    if isinstance(address, ipaddress.IPv6Address):  # One machine usually has a whole /64 to choose from.
        address = ipaddress.IPv6Network((address, 64), strict=False).network_address
    return str(address) if address else None


def address_in(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Some proxies add the port, and a dual-stack socket spells IPv4 as IPv6."""
    text = text.strip()
    host = text[1:].partition("]")[0] if text.startswith("[") else text.split(":")[0] if text.count(":") == 1 else text
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
