"""Tells from the name of a column, or of a table, that it identifies people."""

import re

from hetero_mmoe.tables.column_names import name_in_words

_PERSON = (
    "customer|cust|client|user|member|subscriber|account|acct|person|individual|patient|donor|student|employee|guest"
    "|visitor|player|shopper|buyer|contact|lead|prospect|applicant|borrower|policy ?holder|kunden?|klant|cliente"
    "|household"
)
_ID = "id|no|nr|num|number|nummer|key|code|ref|uuid|guid|hash|name"
_NAMES_A_PERSON = re.compile(
    rf"({_PERSON})( ?({_ID}))?|({_ID}) ({_PERSON})|uid|msisdn"
    rf"|(({_PERSON}) )?(e ?mail( address| hash)?|phone number)"
    rf"|.+ ({_PERSON}) ?(id|key|sk|uuid|guid|hash)|({_PERSON}) (sk|id hash)"
)
_NAMES_PEOPLE = re.compile(
    rf"(dim )?(({_PERSON})s?|people|crm)( (profiles?|features|attributes|data|export))?( [\d ]+)?"
)


def names_a_person(column: str) -> bool:
    """Returns whether it is a name such as `customer_id` or `email`. A bare `id` may be that of anything."""
    return bool(_NAMES_A_PERSON.fullmatch(name_in_words(column)))


def names_people(table: str) -> bool:
    """Returns whether it is a name such as `customers` or `user_profiles`."""
    return bool(_NAMES_PEOPLE.fullmatch(name_in_words(table)))
