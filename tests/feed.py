"""A generated feed log with several labels, weights, users, surfaces and a history."""

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

FEATURES = (
    "data.label=click",
    'data.numbers=["age"]',
    'data.categories=["item", "tab"]',
    "data.lists.seen=4",
)
LABELS = 'data.other_labels=["long", "bought"]'
MEASURED = ("data.weight=w", "data.group=user", 'data.segments=["tab"]')
SHARED = ('features.shared_tables={seen="item"}', 'features.pooling={seen="mean"}')


def feed(rows, seed=0):
    """``long`` is independent of the click, and ``bought`` is known only after one."""
    random = np.random.default_rng(seed)
    appeal = np.random.default_rng(0).normal(size=(3, 40))
    item, age = random.integers(40, size=rows), random.random(rows)
    seen = [random.integers(50, size=count) for count in random.integers(7, size=rows)]
    liking = np.array([(each[:4] < 10).mean() if len(each) else 0 for each in seen])
    logits = appeal[:, item] + [[-1], [-0.5], [0]] + age - 0.5 + 2 * liking
    click, long, bought = (random.random((3, rows)) < 1 / (1 + np.exp(-logits))).astype(int)
    tabs = random.choice(["home", "Zürich/7", None, "rare"], rows, p=[0.6, 0.25, 0.149, 0.001])
    return pd.DataFrame(
        {
            "click": click,
            "long": long,
            "bought": np.where(click, bought, np.nan),
            "w": random.choice([0, 0.5, 1, 3], rows, p=[0.05, 0.3, 0.5, 0.15]),
            "user": random.integers(rows // 100, size=rows),
            "tab": tabs,
            "item": item,
            "age": age,
            "seen": seen,
        }
    )


def by_sklearn(frame, label, column):
    """Needs the columns ``w`` and ``user``."""
    frame = frame[frame[label].notna()]
    given = frame[label], frame[column].astype(float)
    groups = [
        (roc_auc_score(own[label], own[column], sample_weight=own.w), own.w.sum())
        for _, own in frame[frame.w > 0].groupby("user")
        if own[label].nunique() == 2
    ]
    aucs, sizes = zip(*groups, strict=True)
    return {
        "auc": roc_auc_score(*given, sample_weight=frame.w),
        "logloss": log_loss(*given, sample_weight=frame.w),
        "calibration": (frame.w * given[1]).sum() / (frame.w * given[0]).sum(),
        "group_auc": np.average(aucs, weights=sizes),
        "groups": len(groups),
        "rows": len(frame),
    }


def largest_error(metrics, frame):
    """Over every label and segment. The frame has the scores under ``predict``'s names."""
    parts = [(metrics, frame)]
    for value, own in metrics["segments"]["tab"].items():
        parts.append((own, frame[frame.tab.fillna("(missing)") == value]))
    errors = []
    for own, rows in parts:
        labels = [(n, f"probability_{n}", each) for n, each in own["labels"].items()]
        for label, column, found in [("click", "probability", own), *labels]:
            expected = by_sklearn(rows, label, column)
            errors += [abs(found[key] - value) for key, value in expected.items()]
    return max(errors)
