"""Folder layouts as warehouses write them, with each file's true day and hour."""

import uuid
from itertools import product

_DATED_FOLDERS = [
    "dt={d}",
    "event_date={d:%Y%m%d}",
    "p={d}",
    "ts={d} 00%3A00%3A00",
    "year={d.year}/month={d.month}/day={d.day}",
    "y={d:%Y}/m={d:%m}/d={d:%d}",
    "{d:%Y/%m/%d}",
    "{d.year}/{d.month}/{d.day}",
    "{d}",
    "export_{d:%Y_%m_%d}",
]
_DATED_NAMES = ["clicks-{d}T{h:02d}-{p:012d}.csv", "clicks_{d:%Y%m%d}{h:02d}_{p}.csv.gz"]
_NAMES = ["part-{p:05d}-{u}-c000.parquet", "clicks-{p:012d}.csv", "{p:06d}_0"]


def layout(chance, days):
    """The day and the hour of each file, by its path."""
    if dated_names := chance.random() < 0.2:
        folders, name = [], chance.choice(_DATED_NAMES)
    else:
        folders, name = [chance.choice(_DATED_FOLDERS)], chance.choice(_NAMES)
    hours, regions = chance.choice([[0], [2, 11]]), chance.choice([[""], ["eu", "us"]])
    if hours[1:] and not dated_names:
        folders.insert(*chance.choice([(0, "hour={h}"), (1, "hr={h:02d}"), (1, "{h:02d}")]))
    if regions[1:]:
        folders.insert(chance.choice([0, len(folders)]), chance.choice(["region={r}", "{r}"]))
    form, files = "/".join([*folders, name]), {}
    for day, hour, region, part in product(days, hours, regions, range(chance.randint(1, 2))):
        mark = uuid.UUID(int=chance.getrandbits(128))
        files[form.format(d=day, h=hour, r=region, p=part, u=mark)] = day, hour
    return files
