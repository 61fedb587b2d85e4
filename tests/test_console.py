from metriclab.console import say_once, without_repeats


def test_a_note_is_said_once_in_a_sweep_and_every_time_outside_one(capsys):
    with without_repeats():
        for note in "aba":
            say_once(note)
    for note in "aa":
        say_once(note)
    assert capsys.readouterr().err.split() == list("abaa")
