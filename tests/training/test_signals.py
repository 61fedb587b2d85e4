import signal

import pytest

from metriclab.training import signals
from metriclab.training.signals import HeldSignals


@pytest.mark.posix
def test_signals_wait_in_order_and_one_left_over_is_not_lost():
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"), HeldSignals() as held:
        signal.raise_signal(signal.SIGUSR2)
        signal.raise_signal(signal.SIGTERM)
        assert held.take() == [signal.SIGUSR2, signal.SIGTERM] and held.take() == []
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_second_ctrl_c_leaves_at_once_but_an_echo_of_the_first_does_not(monkeypatch):
    survived = []
    with pytest.raises(SystemExit, match="130"), HeldSignals():
        for now in (100.0, 100.1, 105.0):
            monkeypatch.setattr(signals.time, "monotonic", lambda now=now: now)
            signal.raise_signal(signal.SIGINT)
            survived.append(now)
    assert survived == [100.0, 100.1]
