"""What a column's name says of its cells, where those could be read in several ways."""

import re

_QUANTITY = re.compile(
    r"\b(amount|amt|spend|spent|price|cost|revenue|sales|income|salary|pay|balance|value|fee|total|sum|count|cnt|num"
    r"|qty|quantity|volume|score|points|rate|age|tenure|duration|distance|weight|size|bytes|cents|usd|eur|gbp"
    r"|(second|minute|hour|day|week|month|year)s|ago|until|diff|delta|gap|lag|elapsed|recency|betrag|umsatz|anzahl)\b"
    r"|\b(since \w|(number|no) of\b|to date\b)"
)
_CODE = re.compile(
    r"\b(zip|zip ?code|post ?code|postal|plz|postleitzahl|cep|fips)\d?\b"
    r"|\b(code|id|no|nr|number|nummer|key|ref|sku|phone)$"
)
_DATE = re.compile(
    r"\b(date(time)?|dt|timestamp|dob|birthday|\w*datum|fecha|yyyymm(dd)?)\b|\b\w+ed (at|on)$"
    r"|\b\w*(order|birth|start|end|join|signup|purchase|visit|login|expiry|due|ship)date\b"
)
_TIME = re.compile(
    r"\b(last|first|latest|since|created|updated|joined|registered|signup|born|birth|start|end|expiry|expires"
    r"|month|yearmonth|period|cohort|day|time|ts|epoch)\b"
)


def name_in_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower().strip()


def names_a_date(name: str) -> bool:
    """Returns True for `order_date` and `created_at`, but not for `days_since_order_date` or `spend_to_date`."""
    return _has(name, _DATE) and not _has(name, _QUANTITY)


def hints_at_a_date(name: str) -> bool:
    """Returns True for a name such as `last_order` or `month`, which a date may have, and so may a number."""
    return _has(name, _TIME) and not _has(name, _QUANTITY) and not _has(name, _CODE)


def names_a_code(name: str) -> bool:
    return _has(name, _CODE) and not _has(name, _QUANTITY) and not _has(name, _DATE)


def names_a_quantity(name: str) -> bool:
    return _has(name, _QUANTITY) and not _has(name, _CODE)


def _has(name: str, words: re.Pattern[str]) -> bool:
    return bool(words.search(name_in_words(name)))
