"""Trials that an earlier release stored are still used."""

import sqlite3
from contextlib import closing

import precadvisor


def test_a_stored_trial_may_hold_a_field_that_was_dropped(store_folder):
    question = {"shape": "8x8x8", "device": "cpu", "libraries": "numpy", "precisions": "fp32"}
    precadvisor.recommend("gemm", **question)
    edit = "json_set(value, '$.searched', json('true'), '$.seconds', 7.0, '$.disturbance', null)"
    with closing(sqlite3.connect(store_folder / "store.sqlite", isolation_level=None)) as store:
        store.execute(f"UPDATE entries SET kind = 'trial', value = {edit} WHERE kind LIKE '%trial'")
    assert precadvisor.recommend("gemm", **question).best.seconds == 7
