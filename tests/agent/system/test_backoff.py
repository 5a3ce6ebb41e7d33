from skyweb.agent.system.backoff import Backoff


def test_delays_double_up_to_the_limit_and_start_again_after_a_reset(monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: high)
    backoff = Backoff()
    assert [backoff.next_delay() for _ in range(7)] == [0.1, 0.2, 0.4, 0.8, 1.6, 3, 3]
    assert {backoff.next_delay(limit=1) for _ in range(2000)} == {1}
    backoff.reset()
    assert backoff.next_delay() == 0.1
