"""What each string `format` demands."""

from spanwise.json_schemas.keywords import Part

_HEX, _OCTET = "[0-9a-fA-F]", "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_PATH = "(?:[A-Za-z0-9._~!$&'()*+,;=@-]|%[0-9a-fA-F]{2})"


def _uuid(version: str, variant: str) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}$"


_BUILT_IN = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ALIASES = {"url": "uri", "iri": "uri", "multi-host-uri": "uri", "idn-email": "email", "idn-hostname": "hostname"}
_FREE = ("path", "file-path", "directory-path", "binary", "password", "textarea", "unknown")
"""The formats that any string has. They only tell a program what to do with it."""
_REFERENCE = (
    rf"^(?:[A-Za-z][A-Za-z0-9+.-]*://[A-Za-z0-9.-]+(?::[0-9]+)?|{_PATH}*)(?:/(?:{_PATH}|:)+)*/?"
    rf"(?:\?(?:{_PATH}|[:/?])*)?(?:#(?:{_PATH}|[:/?])*)?$"
)
_BASE64 = "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_PATTERNS = {f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)} | {
    "byte": _BASE64,
    "base64": _BASE64,
    "base64url": _BASE64.replace("+/", "_-"),
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(?:0|[1-9][0-9]*)(?:#|{_POINTER})$",
    "uri-reference": _REFERENCE,
    "iri-reference": _REFERENCE,
    "int64": "^-?(?:0|[1-9][0-9]{0,17})$",
    "uint64": "^(?:0|[1-9][0-9]{0,18})$",
    "jwt": r"^[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]*$",
    "ipv4interface": f"^{_IPV4}/(?:3[0-2]|[12]?[0-9])$",
}

FORMATS: dict[str, Part] = (
    {name: {"format": _ALIASES.get(name, name)} for name in (*_BUILT_IN, *_ALIASES)}
    | {name: {} for name in _FREE}
    | {name: {"pattern": pattern} for name, pattern in _PATTERNS.items()}
)
"""The keywords that enforce each format in llguidance."""

KEY_PATTERNS = {
    "uuid": _uuid(_HEX, _HEX),
    "ipv4": f"^{_IPV4}$",
    "date": (
        "^[0-9]{4}-(?:(?:0[13578]|1[02])-(?:0[1-9]|[12][0-9]|3[01])|(?:0[469]|11)-(?:0[1-9]|[12][0-9]|30)"
        "|02-(?:0[1-9]|[12][0-9]))$"
    ),
}
"""Built-in formats as patterns, for an object's keys, which llguidance constrains by a pattern alone."""
