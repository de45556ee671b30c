"""Guessing a column's meaning from its name, by the words that logs commonly use."""

import re

from clickmill.scorer.names import fold_name


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FILLERS = _set("is was has had did got if flag")
_LABELS = _set("label labels target y click clicks clicked clk")
_BESIDE_LABELS = _set("count counts cnt num n total true value class ad on user metrics")
_IDS = _set("id ids idx code zip key uid iid uuid guid hash sku")
_ITEMS = _set(
    "item product sku asin goods listing offer ad advert adgroup creative banner video movie film "
    "episode song track album artist book article news story post pin doc document content job "
    "hotel restaurant business game course recipe candidate"
)
_CODES = (_IDS | _ITEMS) | _set(
    "type kind category cat cate class genre group segment cluster status state mode level tier "
    "source channel campaign creative advertiser publisher brand model os browser app device site "
    "domain ip carrier network country region province city zipcode postcode geo language lang "
    "gender sex tab page placement slot pos position version user shop"
)
_QUANTITIES = _set(
    "count counts cnt num n total sum avg mean median min max len length size width height bytes "
    "price cost bid amount budget revenue value score rate ratio ctr age duration ms sec secs "
    "seconds minutes hours days weeks months years distance qty quantity views clicks impressions"
)
_VIEWERS = _set("user member customer visitor viewer session request query search")
_SURFACES = _set("tab surface placement scene platform os device country market channel page")
_RATINGS = _set("rating ratings stars star overall")
#: These words may stand beside an item, a position or a propensity of this very impression.
_SHOWN = _set("shown displayed display served recommended rec impression imp target current")
_POSITIONS = _set("position pos posn rank ranking slot")
_LISTS = _set("list feed sort result results serp carousel grid slate")
#: These words make a rank or a propensity one of something other than this impression.
_OTHER_RANKS = _set(
    "sales seller bestseller popularity popular chart alexa global category brand author user "
    "customer member player loyalty job company employee team time delivery start scroll cursor "
    "mouse x y lat lon is has tag type visibility format churn upsell fraud risk"
)
_PROPENSITIES = _set("propensity propensities pscore ipw")
_POLICIES = _set("action logging policy selection exposure examination behavior behaviour show")
_HISTORY = _set(
    "prev previous prior past last before ever recent hist history historical lifetime since "
    "avg average mean median"
)
_IMPRESSIONS = _set(
    "impressions impression imps imp impr imprs exposures exposure displays shows shown served "
    "trials"
)
_VIEWS = _set("views view pageviews pv pvs show display requests sends sent seen")
_COUNTS = _set("count counts cnt num n nb no number of total sum times")
_WEIGHTS = _set("weight weights wt w freq frequency rows")
_EXAMPLES = _set("sample sampling row example instance")
#: RecBole's files give each column's type after its name.
_TYPE = re.compile(r":(token|float)(_seq)?$")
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
_KNOWN_BEFORE = (_IDS - {"code"} | _HISTORY) | _set(
    "seq total count cnt num rate ctr pred predicted expected type category author can enabled "
    "auto button"
)

_TIMES = _set("time timestamp ts datetime date dt ds day hour when at epoch unixtime created")
_EVENTS = _set("event impression imp request req click log logged served shown view exposure")
_UNITS = _set("ms us ns s sec millis micros unix utc local of")
#: These words mark a date in the life of a user or an item, which is never the row's own time.
_BIOGRAPHY = _set(
    "upload uploaded publish published release released launch birth birthday born dob signup "
    "register registered registration join joined install expire expires expiry since first last "
    "prev previous account campaign"
)
_OWNERS = _ITEMS | {"user"}
#: These words mark the time of something other than the impression.
_OTHER_EVENTS = _OUTCOMES | _BIOGRAPHY | _OWNERS | _set("purchase order start end")
_PROCESSING = _set("updated modified ingest ingested ingestion load loaded etl processed inserted")

#: Words in the names of files that say nothing of what their rows are.
_FILE_WORDS = _set(
    "csv tsv txt json jsonl ndjson parquet pq orc arrow feather gz zip zst bz xz snappy dat data "
    "dim fact tbl table raw export dump snapshot info meta metadata feature features attribute "
    "attributes profile profiles detail details log logs all part chunk c ml m k"
)
_OUTCOME_TABLES = _set(
    "click clicked clk tap conversion purchase order install like positive label outcome reward "
    "feedback engagement"
)
_VALIDITY = _set("from since updated update modified changed effective asof as snapshot valid")
#: What a table of users or items may have summed up over the events.
_TOTALS = (_OUTCOMES | _IMPRESSIONS | _RATINGS) | _set(
    "click clicked clk ctr cvr like liked dislike view viewed play played watch watched show "
    "purchase purchased order ordered sale sold bought spent spend review vote share comment "
    "favorite favourite download install engagement popularity"
)
#: How well the names of two tables' columns agree: in what they identify, or at least in kind.
SAME, RELATED = 3, 2


def words(name: str) -> list[str]:
    """Split a name, without its type, into lower-case words: ``userID_7d`` gives user, id, 7d."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^\x00-\x7f])(?=[A-Za-z])", " ", _TYPE.sub("", name))
    found = []
    for word in re.findall(r"[^\W_]+", spaced.lower()):
        is_joined = word.endswith("id") and word[:-2] in _ITEMS | _VIEWERS
        found += [word[:-2], "id"] if is_joined else [word]
    return found


def declared_type(name: str) -> str | None:
    """The type in a name such as ``item_id:token``: token, float, token_seq or float_seq."""
    return found[0][1:] if (found := _TYPE.search(name)) else None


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
    return is_viewer or found in (["uid"], ["qid"])


def is_person(name: str) -> bool:
    """Whether the name identifies the user, who unlike a session or a request comes back."""
    return is_user(name) and not {"session", "request", "query", "search", "qid"} & {*words(name)}


def is_item(name: str) -> bool:
    """Whether the name identifies the item that was shown."""
    found = {*words(name)} - _SHOWN
    own = found & (_ITEMS | {"iid"})
    return bool(own) and found - own <= _IDS | {"no", "number"}


def is_rating(name: str) -> bool:
    found = {*words(name)} - {"user", "review", "score", "value"}
    return bool(found) and found <= _RATINGS


def is_position(name: str) -> bool:
    """Whether the name is the item's place in a ranked list, unlike ``sales_rank``."""
    found = {*words(name)}
    # Avazu's banner_pos and a slot's id are places on the page, which the request has.
    if words(name) in (["page", "rank"], ["banner", "pos"]) or ("slot" in found and is_id(name)):
        return False
    is_order = (found & {"order"} and found & (_LISTS | _SHOWN - {"target", "current"})) or (
        found & {"index", "idx"} and found & _LISTS
    )
    other = _OTHER_RANKS | _QUANTITIES - {"num"}
    return bool(found & _POSITIONS or is_order) and not (found & other or _is_history(name))


def is_propensity(name: str) -> bool:
    """Whether the name is the chance that the item was shown, unlike ``churn_propensity``."""
    found = {*words(name)}
    is_chance = found & {"p", "prob", "probability"} and found & (_POLICIES | _SHOWN - {"target"})
    is_inverse = "ips" in found and found <= {"ips", "weight", "score"}
    other = _OTHER_RANKS | _OUTCOMES | _ACTIONS - {"view"}
    is_named = found & _PROPENSITIES or is_chance or is_inverse
    return bool(is_named) and not (found & other or _is_history(name))


def is_impressions(name: str) -> bool:
    """Whether the name is a number of impressions, and not a user's or an item's earlier ones."""
    found = {*words(name)}
    other = {"user", "item"} | _TIMES | _QUANTITIES - _COUNTS - _IMPRESSIONS
    return bool(found & _IMPRESSIONS) and may_count_rows(name) and not found & other


def may_count_rows(name: str) -> bool:
    """Whether the name could say how many impressions a row stands for."""
    found = {*words(name)}
    is_bare = found and found <= _COUNTS | _WEIGHTS | _set("ad page row event events records")
    is_other = _is_history(name) or is_code(name) or is_calendar(name) or is_position(name)
    return bool(found & (_IMPRESSIONS | _VIEWS) or is_bare) and not is_other


def is_total(name: str) -> bool:
    """Whether a label's name is that of a sum or a rate, such as ``clicks``."""
    plurals = {"clicks", "conversions", "installs", "purchases", "orders", "successes", "ctr"}
    return bool({*words(name)} & (plurals | _COUNTS - {"no", "of"}))


def is_weight(name: str) -> bool:
    """Whether the name is a row's weight. ``weight`` alone may be a product's."""
    found = words(name)
    return len(found) == 2 and found[0] in _EXAMPLES and found[1] in ("weight", "weights")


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


def may_follow_click(name: str) -> bool:
    """Whether a name hints at what users did next, as ``landing_page`` and ``item_ctr`` do."""
    later = _ACTIONS | _OUTCOMES | _set("next after exit landing chosen selected clicks ctr rate")
    return bool(later.intersection(words(name)))


def is_attribute_time(name: str) -> bool:
    """Whether the name is a date of the user or the item, such as a signup or an upload."""
    found = {*words(name)}
    is_owned = found & _OWNERS and found <= _OWNERS | _TIMES | _PROCESSING | {"creation", "create"}
    return bool(found & _BIOGRAPHY or (is_owned and found & {"created", "creation", "create"}))


def event_time_rank(name: str) -> int:
    """Rate a name: 3 for the event time, 2 for some time, 1 for no sign, 0 for another event's."""
    found = {*words(name)}
    if (found & _OTHER_EVENTS and not found & _EVENTS) or found & {"last", "prev", "first"}:
        return 0
    if not is_time(name) or found & _PROCESSING:
        return 1
    return 3 if found <= _TIMES | _EVENTS | _UNITS else 2


def is_timestamp(name: str) -> bool:
    """Whether the name can only be the event's moment. ``time`` alone may be a duration."""
    return event_time_rank(name) == 3 and bool({"timestamp", "ts", "epoch"} & {*words(name)})


def is_time(name: str) -> bool:
    return any(word in _TIMES or word.endswith(("time", "stamp")) for word in words(name))


def plain(name: str) -> str:
    """A column's name as the readers match it."""
    return fold_name(name)


def subject(table: str) -> list[str]:
    """What a table's rows are, in the singular: ``dim_users.csv`` gives user."""
    found = re.findall(r"[^\W\d_]+", " ".join(words(table)))
    return [_singular(word) for word in found if word not in _FILE_WORDS]


def is_part(file: str) -> bool:
    """Whether a file's name, such as ``part-0.parquet``, leaves it to its folder to name it."""
    return not {*subject(re.sub(r"[0-9a-f]{8}[-0-9a-f]*", "", file))} - {"day", "dt", "date"}


def are_clicks(table: str) -> bool:
    """Whether a table is named for what follows an impression, such as ``clicks.csv``."""
    found = {*subject(table)}
    other = _QUANTITIES | _set("stat statistic history impression")
    return bool(found & _OUTCOME_TABLES) and not found & other


def are_impressions(table: str) -> bool:
    found = {*subject(table)}
    return bool(found & _set("impression imp exposure shown")) and not found & _OUTCOME_TABLES


def is_identifier(name: str) -> bool:
    return is_id(name) or is_user(name) or is_item(name)


def affinity(ours: str, our_table: str, theirs: str, their_table: str) -> int:
    """Rate two tables' columns as a key: ``SAME``, ``RELATED``, 1 if both are just ``id``, or 0.

    A column called ``id`` identifies what its table is named for.
    """
    own = [{*words(name)} - _IDS - {"no", "number"} for name in (ours, theirs)]
    if own[0] and {*words(ours)} == {*words(theirs)}:
        return SAME
    meant = [
        each or ({*subject(table)} if _is_bare(name) else {*words(name)})
        for each, name, table in zip(own, (ours, theirs), (our_table, their_table), strict=True)
    ]
    if meant[0] and meant[0] == meant[1]:
        return SAME
    if all(is_identifier(name) or is_code(name) for name in (ours, theirs)):
        kinds = (_set("user member customer visitor viewer uid"), _ITEMS | {"iid", "catalog"})
        if meant[0] & meant[1] or any(meant[0] & kind and meant[1] & kind for kind in kinds):
            return RELATED
    return int(words(ours) == words(theirs))


def validity_rank(name: str) -> int:
    """Rate a side table's time: 2 for since when a row holds, 1 for any time, 0 for another."""
    found = {*words(name)}
    if found & _set("to until till end expire expires expiry deleted"):
        return 0
    return 2 if found & _VALIDITY else int(not found & (_BIOGRAPHY - {"last"}))


def is_running_total(name: str) -> bool:
    """Whether a user's or an item's number sums up events, as ``total_clicks`` or ``ctr`` does."""
    found = {*map(_singular, words(name))}
    other = _IDS | _set("price pred predicted expected age type limit before prior")
    return bool(found & _TOTALS) and not found & other


def _is_bare(name: str) -> bool:
    return {*words(name)} <= _IDS - {"uid", "iid", "zip", "sku"}


def _singular(word: str) -> str:
    if word.endswith("ies") and word != "movies":
        return f"{word[:-3]}y"
    return word if word.endswith("ss") else word.removesuffix("s") or word


def _stems(name: str) -> list[str]:
    return [stem for word in words(name) if (stem := word.rstrip("0123456789"))]


def _is_history(name: str) -> bool:
    return bool(_HISTORY.intersection(words(name))) or _has_window(name)


def _has_window(name: str) -> bool:
    """Whether the name has a time window, like ``clicks_7d``."""
    return any(re.fullmatch(r"\d+(h|d|w|m|days?)", word) for word in words(name))
