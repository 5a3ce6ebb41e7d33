from skyweb.durations import format_duration


def test_a_duration_shows_two_adjacent_units_and_leaves_out_a_zero():
    expected = {-1: "0s", 0: "0s", 0.4: "<1s", 59.9: "59s", 200: "3m 20s", 3600: "1h", 3601: "1h", 187_259: "2d 4h"}
    assert {seconds: format_duration(seconds) for seconds in expected} == expected
