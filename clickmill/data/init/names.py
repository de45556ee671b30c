"""Guessing a column's meaning from its name, by the words that logs commonly use."""

import re


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FILLERS = _set("is was has had did got if flag")
_LABELS = _set("label labels target y click clicks clicked clk")
_BESIDE_LABELS = _set("count counts cnt num n total true value class ad on user")
_IDS = _set("id ids idx code zip key uid uuid guid hash sku")
_CODES = _IDS | _set(
    "type kind category cat cate class genre group segment cluster status state mode level tier "
    "source channel campaign creative advertiser publisher brand model os browser app device site "
    "domain ip carrier network country region province city zipcode postcode geo language lang "
    "gender sex tab page placement slot pos position version user item ad shop"
)
_QUANTITIES = _set(
    "count counts cnt num n total sum avg mean median min max len length size width height bytes "
    "price cost bid amount budget revenue value score rate ratio ctr age duration ms sec secs "
    "seconds minutes hours days weeks months years distance qty quantity views clicks impressions"
)
_VIEWERS = _set("user member customer visitor viewer session request query search")
_SURFACES = _set("tab surface placement scene platform os device country market channel page")
_CALENDAR = _set("hour hourmin hhmm minute day weekday dow dayofweek weekend week month holiday")

#: What a user does after an impression.
_ACTIONS = _set(
    "click clicked clk like liked dislike disliked hate hated follow followed unfollow comment "
    "commented reply replied forward forwarded share shared retweet repost favorite favorited "
    "favourite save saved collect subscribe skip skipped hide report reported dismiss dismissed "
    "finish finished complete completed completion view viewed watch watched play played read "
    "listen stay spent scroll enter entered bounce bounced engaged engagement cart buy bought "
    "order ordered purchase purchased checkout convert install download downloaded signup label"
)
_ACTION_MEASURES = _set(
    "time ms sec secs seconds minutes duration ratio percent pct progress depth value amount"
)
_OUTCOMES = _set("dwell revenue gmv conversion converted attributed reward outcome")
#: These words mark a history, a prediction or an attribute, all known before the impression.
_KNOWN_BEFORE = (_IDS - {"code"}) | _set(
    "prev previous prior past last before ever recent hist history historical lifetime since seq "
    "avg mean median total count cnt num rate ctr pred predicted expected type category author "
    "can enabled auto button"
)

_TIMES = _set("time timestamp ts datetime date dt ds day hour when at epoch unixtime")
_EVENTS = _set("event impression imp request req click log logged served shown view exposure")
_UNITS = _set("ms us ns s sec millis micros unix utc local of")
#: These words mark the time of something other than the impression.
_OTHER_EVENTS = _OUTCOMES | _set(
    "upload uploaded publish published release launch birth dob signup register registered "
    "registration join joined install purchase order start end expire expires expiry first last "
    "prev previous user item video account campaign"
)
_PROCESSING = _set("updated modified ingest ingested ingestion load loaded etl processed inserted")


def words(name: str) -> list[str]:
    """Split a name into lower-case words: ``userID_7d`` gives user, id and 7d."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^\x00-\x7f])(?=[A-Za-z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def is_label(name: str) -> bool:
    """Whether the name says "the label", and nothing else."""
    found = "".join(word for word in words(name) if word not in _FILLERS)
    return re.sub("^(is|was|has)", "", found) in _LABELS


def may_be_label(name: str) -> bool:
    """Whether the name could be a label's or a feature's, like ``click_count`` or ``y_true``."""
    found = {*words(name)} - _FILLERS - _BESIDE_LABELS
    return bool(found) and found <= _LABELS


def is_user(name: str) -> bool:
    """Whether the name identifies the user, session or request."""
    found = words(name)
    is_viewer = bool(found) and found[0] in _VIEWERS and {*found[1:]} <= _IDS - {"code", "zip"}
    return is_viewer or found in (["uid"], ["userid"], ["qid"])


def is_surface(name: str) -> bool:
    """Whether the name says where the impression was shown, such as a page or a device."""
    return bool(_SURFACES.intersection(words(name)))


def is_id(name: str) -> bool:
    return bool(_IDS.intersection(words(name)[-1:]))


def is_code(name: str) -> bool:
    # Criteo and Avazu call their anonymous categories C1, C2 and so on.
    numbered = re.fullmatch(r"(c|cat|sparse)_?\d+|(onehot|enum)_.*", name.lower())
    return bool(numbered or _CODES.intersection(_stems(name)[-1:]))


def is_quantity(name: str) -> bool:
    numbered = re.fullmatch(r"(i|int|dense)_?\d+", name.lower())
    return bool(numbered or _QUANTITIES.intersection(_stems(name)) or _has_window(name))


def is_calendar(name: str) -> bool:
    """Whether the name is a part of the date or time, such as ``day_of_week``."""
    found = {*words(name)} - _FILLERS - _EVENTS - _UNITS
    return bool(found) and found <= _CALENDAR


def is_outcome(name: str, is_flag: bool) -> bool:
    """Whether the name describes something that happened after the impression."""
    found = {*words(name)}
    if found & _KNOWN_BEFORE or _has_window(name):
        return False
    return bool(found & _OUTCOMES or (found & _ACTIONS and (is_flag or found & _ACTION_MEASURES)))


def event_time_rank(name: str) -> int:
    """Rate a name: 3 for the event time, 2 for some time, 1 for no sign, 0 for another event's."""
    found = {*words(name)}
    if (found & _OTHER_EVENTS and not found & _EVENTS) or found & {"last", "prev", "first"}:
        return 0
    if not is_time(name) or found & _PROCESSING:
        return 1
    return 3 if found <= _TIMES | _EVENTS | _UNITS else 2


def is_time(name: str) -> bool:
    return any(word in _TIMES or word.endswith(("time", "stamp")) for word in words(name))


def _stems(name: str) -> list[str]:
    return [stem for word in words(name) if (stem := word.rstrip("0123456789"))]


def _has_window(name: str) -> bool:
    """Whether the name has a time window, like ``clicks_7d``."""
    return any(re.fullmatch(r"\d+(h|d|w|m|days?)", word) for word in words(name))
