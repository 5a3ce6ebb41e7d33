"""Reads the client's IP address, for the audit log and for throttling sign-ins."""

import ipaddress

from django.http import HttpRequest


def describe_origin(request: HttpRequest) -> str:
    """Returns "from ADDRESS", for the audit log."""
    return f"from {request.META.get('REMOTE_ADDR') or 'an unknown address'}"


def throttled_address(request: HttpRequest) -> str | None:
    """Returns the address that failed sign-ins are counted against."""
    address = parse_address(request.META.get("REMOTE_ADDR", ""))
    # Count a whole IPv6 /64 as one address. A machine usually has a /64, and could change address to evade a lockout.
    if isinstance(address, ipaddress.IPv6Address):
        address = ipaddress.IPv6Network((address, 64), strict=False).network_address
    return str(address) if address else None


def parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parses an IP address, or returns None. Accepts a port, which some proxies add, and unmaps `::ffff:a.b.c.d`."""
    text = text.strip()
    host = text[1:].partition("]")[0] if text.startswith("[") else text.split(":")[0] if text.count(":") == 1 else text
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
