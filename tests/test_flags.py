import pytest

from paddle_bridge import flags


@pytest.mark.parametrize("name", ["FLAGS_use_bridge", "FLAGS_use_ngraph"])
def test_booleans_as_people_type_them(name):
    for text in ("1", "true", "True", "ON", " on\r"):
        assert flags.from_environment({name: text}).enabled
    for text in ("0", "FALSE", "Off", ""):
        assert not flags.from_environment({name: text}).enabled


def test_lists_and_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = flags.from_environment(
        {"FLAGS_bridge_deny": "relu, conv2d,", "FLAGS_bridge_report": "my résumé.JSON"}
    )
    assert settings.deny == {"relu", "conv2d"}
    assert settings.report == tmp_path / "my résumé.JSON"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("FLAGS_use_bridge", "yes please", "FLAGS_use_bridge must be 1, 0, true"),
        ("FLAGS_bridge_threads", "0", "FLAGS_bridge_threads must be a whole number"),
        ("FLAGS_bridge_threads", "two", "not 'two'"),
        ("FLAGS_bridge_report", "report.txt", r"\.json"),
        ("FLAGS_bridge_thread", "2", "no setting FLAGS_bridge_thread. .*FLAGS_bridge_threads"),
        ("FLAGS_BRIDGE_STRICT", "1", "no setting FLAGS_BRIDGE_STRICT"),
    ],
)
def test_a_mistake_is_named(name, value, message):
    with pytest.raises(ValueError, match=message):
        flags.from_environment({name: value})
