"""Chooses among replicas that could all serve a request: by prefix, then by load and weight."""

import math
from hashlib import blake2b

from tokenport.routing.replica import Replica

# A replica keeps its prefix until its load is this far above the least.
_LOAD_FACTOR, _LOAD_SLACK = 1.25, 4
# Less than this share of a prompt, such as a template's opening, is not worth following.
_LEAST_SHARE = 0.25


def choose(replicas: list[Replica], hashes: list[int]) -> Replica:
    unit = min(replica.config.weight for replica in replicas)
    loads = {replica: replica.in_flight * unit // replica.config.weight for replica in replicas}
    bearable = min(loads.values()) * _LOAD_FACTOR + _LOAD_SLACK
    matches = {each: each.prefixes.match(hashes) for each in replicas if loads[each] <= bearable}
    longest = max(matches.values())
    if follows_prefix := longest > 0 and longest >= _LEAST_SHARE * len(hashes):
        replicas = [replica for replica, match in matches.items() if match == longest]
    least = min(loads[replica] for replica in replicas)
    chosen = _take_turns([replica for replica in replicas if loads[replica] == least])
    if follows_prefix:
        chosen.meters.affinity_hits.inc()
    return chosen


def home_of(session: str, replicas: list[Replica]) -> Replica:
    """Weighted rendezvous hashing: every gateway picks the same one, with nothing stored."""

    def claim(replica: Replica) -> float:
        digest = blake2b(f"{replica.name}@{session}".encode(), digest_size=6).digest()
        return math.log((int.from_bytes(digest) + 0.5) / 2**48) / replica.config.weight

    return max(replicas, key=claim)


def _take_turns(replicas: list[Replica]) -> Replica:
    """Smooth weighted round robin, so that weights hold even when nothing is in flight."""
    for replica in replicas:
        replica.credit += replica.config.weight
    chosen = max(replicas, key=lambda replica: replica.credit)
    chosen.credit -= sum(replica.config.weight for replica in replicas)
    return chosen
