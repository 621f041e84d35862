"""Two prefill and two decode workers lose processes and state. No reply is wrong, and nothing stays held."""

import itertools

import pytest

from relay import Relay
from rig import CHAT, V4, Rig, answer, chat, events, lasting, together, total, wait_for

SEEDS = itertools.count()


class Cluster(Rig):
    def __init__(self, folder):
        super().__init__(V4, folder)
        self.traps = []
        self.prefill = [self.worker("--hold-time=4") for _ in range(2)]
        relays = [self.enter_context(Relay(worker, self.traps)) for worker in self.prefill]
        self.decode = [self.worker("--peer-timeout=3", peers=relays) for _ in range(2)]
        self.front = self.router(relays, self.decode)

    def ask(self, clients=1):
        bodies = [chat(next(SEEDS)) for _ in range(clients)]
        got = together(lambda body: answer(self.front, CHAT, body), bodies)
        assert got == [answer(self.alone, CHAT, body) for body in bodies]

    def recover(self, victim):
        """New requests succeed without the victim, and then it is started again and takes its part."""
        assert victim.process.poll() is not None
        self.ask(8)
        victim.start()
        counter = "handoffs_sent_total" if victim in self.prefill else "handoffs_received_total"
        wait_for(lambda: self.ask(4) or victim.metrics()[counter] > 0)
        self.check_nothing_is_held()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("faults")) as cluster:
        yield cluster


def busy(workers, metric):
    return wait_for(lambda: [worker for worker in workers if worker.metrics()[metric] > 0])[0]


def fails_over(cluster, trap, cause):
    def counts():
        logged = sum(worker.log.read_text().count(cause) for worker in cluster.decode)
        return total(cluster.decode, "handoff_failures_total"), logged

    failures, logged = counts()
    cluster.traps.append(trap)
    cluster.ask()
    assert counts() == (failures + 1, logged + 1)


@pytest.mark.parametrize(
    "trap, cause",
    [
        (lambda _, data: None, "cut short"),
        (lambda _, data: bytes([data[0] ^ 1]) + data[1:], "checksum is wrong"),
        (lambda _, data: b"", "stalled"),
    ],
    ids=["cut", "damaged", "stalled"],
)
def test_state_that_arrives(cluster, trap, cause):
    fails_over(cluster, trap, cause)
    cluster.ask(4)
    cluster.check_nothing_is_held()


def test_a_prefill_worker_is_killed_before_a_hand_off(cluster):
    body = chat(next(SEEDS), 2000)

    def kill():
        victim = busy(cluster.prefill, "replies_running")
        victim.kill()
        return victim

    got, victim = together(lambda work: work(), [lambda: answer(cluster.front, CHAT, body), kill])
    assert got == answer(cluster.alone, CHAT, body)
    cluster.recover(victim)


def test_a_decode_worker_is_killed_before_a_hand_off(cluster):
    expired = total(cluster.prefill, "handoffs_expired_total")
    cluster.decode[0].kill()
    cluster.recover(cluster.decode[0])
    assert total(cluster.prefill, "handoffs_expired_total") > expired, "no state was left unclaimed"


def test_a_prefill_worker_is_killed_during_a_hand_off(cluster):
    victims = []
    fails_over(cluster, lambda worker, _: victims.append(worker) or worker.kill(), "cut short")
    cluster.recover(*victims)


def test_a_decode_worker_is_killed_during_a_hand_off(cluster):
    victims = []

    def trap(_, data):
        victims.append(busy(cluster.decode, "handoffs_arriving"))
        victims[0].kill()
        return data

    cluster.traps.append(trap)
    cluster.ask()
    cluster.recover(*victims)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_is_killed_after_a_hand_off(cluster, role):
    workers = getattr(cluster, role)
    counter = "handoffs_sent_total" if role == "prefill" else "handoffs_received_total"
    before = [worker.metrics()[counter] for worker in workers]
    body = chat(next(SEEDS), max_tokens=200 if role == "prefill" else 3000, ignore_eos=True)
    stream = events(cluster.front, CHAT, body)
    got = list(itertools.islice(stream, 3))
    [victim] = wait_for(lambda: [it for it, old in zip(workers, before) if it.metrics()[counter] > old])
    victim.kill()
    got = lasting(got + list(stream))
    if role == "decode":
        assert "error" in got.pop() and len(got) >= 3
        assert got == lasting(list(itertools.islice(events(cluster.alone, CHAT, body), len(got))))
    else:
        assert got == answer(cluster.alone, CHAT, body | {"stream": True})
    cluster.recover(victim)
