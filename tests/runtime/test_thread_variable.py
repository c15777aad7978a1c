"""A child process finds the user's OMP_NUM_THREADS, though Paddle has overwritten it."""

import os

import pytest

from paddle_bridge.runtime import threads


@pytest.fixture
def start_process(monkeypatch):
    """Gives a function that does to the environment what importing Paddle with the flag does."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(threads, "_users_count", None)

    def start_process(**variables):
        os.environ.update(variables)
        value = os.environ.get("OMP_NUM_THREADS")
        os.environ["OMP_NUM_THREADS"] = str(int(value)) if value and value.isdecimal() else "1"
        for_paddle = int(os.environ["OMP_NUM_THREADS"])
        threads.note_users_variable(value)
        assert int(os.environ["OMP_NUM_THREADS"]) == for_paddle
        return threads.users_thread_count()

    return start_process


@pytest.mark.parametrize(("value", "count"), [("", None), ("1", 1), ("3", 3), ("4,2", 4)])
def test_each_generation_gets_the_same_count(start_process, value, count):
    assert [start_process(OMP_NUM_THREADS=value), start_process(), start_process()] == [count] * 3


def test_a_parent_can_give_its_child_one_thread(start_process):
    assert [start_process(), start_process(OMP_NUM_THREADS="1"), start_process()] == [None, 1, 1]
