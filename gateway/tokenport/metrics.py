"""The Prometheus metrics. Every label value comes from the config or the code, never a client."""

from collections import Counter as Tally

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

_INFO = ("engine", "device", "precision", "weight_version", "checkpoint")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_SECONDS_PER_TOKEN = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 5)
_REPLICA = ("model", "replica")


class Metrics:
    """The metrics of one gateway, in a registry of their own."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._by_replica: list[Counter | Gauge | Histogram] = []
        self._references: Tally[tuple[str, str]] = Tally()

        self._requests = self._counter(
            "requests", "Requests that have ended.", (*_REPLICA, "route", "status")
        )
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, as usage counts them.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens sampled.")
        self.failovers = self._counter("failovers", "Sequences moved away from a failed replica.")
        self.cache_queries = self._counter(
            "prefix_cache_queried_tokens", "Tokens looked up in a prefix cache that reports hits."
        )
        self.cache_hits = self._counter("prefix_cache_hit_tokens", "Of those, the tokens found.")
        self.drafted = self._counter("draft_tokens", "Draft tokens that a model has checked.")
        self.accepted = self._counter("draft_accepted_tokens", "Of those, the tokens accepted.")
        self.affinity_hits = self._counter(
            "prefix_affinity_hits", "Requests sent to a replica that had seen their prefix."
        )
        self._duration = self._histogram(
            "request_duration", "From a request's arrival to its end.", ("model", "route")
        )
        self.first_token = self._histogram(
            "time_to_first_token", "From a request's arrival to a sequence's first token."
        )
        self.per_token = self._histogram(
            "time_per_output_token",
            "A sequence's mean time for each token after its first.",
            buckets=_SECONDS_PER_TOKEN,
        )
        self.queue_wait = self._histogram("queue_wait", "From admission until an engine starts.")
        self.running = self._gauge("sequences_running", "Sequences that an engine works on.")
        self.waiting = self._gauge("sequences_waiting", "Sequences in the queue.", ("model",))
        self.waiting_by_model: Tally[str] = Tally()
        """The queue lengths. They change six times a sequence, so only a scrape sets the gauge."""
        self.replica_up = self._gauge("replica_up", "1 while the replica takes new requests.")
        self.replica_info = self._gauge(
            "replica_info", "1, with what the replica runs, and where.", (*_REPLICA, *_INFO)
        )
        self.model_up = self._gauge("model_up", "1 while some replica of it is up.", ("model",))
        self.config_applied = self._gauge(
            "config_last_reload_successful", "0 while the last reload stands refused.", ()
        )
        self.config_applied.set(1)
        self.shared_limits_down = self._gauge(
            "shared_limits_down", "1 while Redis or Valkey is configured and does not answer.", ()
        )
        self.event_loop_lag = self._gauge(
            "event_loop_lag_seconds", "How long ready work waits for the gateway's CPU.", ()
        )
        self._workers = self._gauge("workers", "Gateway processes that run.", ())
        self._workers.set(1)
        self._request_series: dict[tuple[str, str, str, int], tuple[Counter, Histogram]] = {}

    def count_request(self, labels: tuple[str, str, str, int], seconds: float) -> None:
        """Count a request that has ended. The labels are its model, replica, route and status."""
        if not (series := self._request_series.get(labels)):
            model, _, route, _ = labels
            series = self._requests.labels(*labels), self._duration.labels(model, route)
            self._request_series[labels] = series
        series[0].inc()
        series[1].observe(seconds)

    def register_replica(self, model: str, replica: str) -> "ReplicaMetrics":
        """Return a replica's series. During a reload, two replicas of one name share them."""
        self._references[model, replica] += 1
        return ReplicaMetrics(self, model, replica)

    def unregister_replica(self, model: str, replica: str) -> None:
        """Drop a replica's series with their last user, since discovered replicas come and go."""
        self._references[model, replica] -= 1
        if not self._references[model, replica]:
            del self._references[model, replica]
            self._request_series.clear()
            for metric in self._by_replica:
                metric.remove_by_labels({"model": model, "replica": replica})

    def _counter(self, name: str, text: str, labels: tuple[str, ...] = _REPLICA) -> Counter:
        counter = Counter(f"tokenport_{name}_total", text, labels, registry=self.registry)
        self._track_if_by_replica(counter, labels)
        return counter

    def _gauge(self, name: str, text: str, labels: tuple[str, ...] = _REPLICA) -> Gauge:
        gauge = Gauge(f"tokenport_{name}", text, labels, registry=self.registry)
        self._track_if_by_replica(gauge, labels)
        return gauge

    def _histogram(
        self,
        name: str,
        text: str,
        labels: tuple[str, ...] = _REPLICA,
        buckets: tuple[float, ...] = _SECONDS,
    ) -> Histogram:
        name = f"tokenport_{name}_seconds"
        histogram = Histogram(name, text, labels, registry=self.registry, buckets=buckets)
        self._track_if_by_replica(histogram, labels)
        return histogram

    def _track_if_by_replica(
        self, metric: Counter | Gauge | Histogram, labels: tuple[str, ...]
    ) -> None:
        if "replica" in labels:
            self._by_replica.append(metric)


class ReplicaMetrics:
    """One replica's series, looked up once. They start at zero, so that no first event is lost."""

    def __init__(self, metrics: Metrics, *labels: str) -> None:
        self.prompt_tokens = metrics.prompt_tokens.labels(*labels)
        self.generated_tokens = metrics.generated_tokens.labels(*labels)
        self.failovers = metrics.failovers.labels(*labels)
        self.cache_queries = metrics.cache_queries.labels(*labels)
        self.cache_hits = metrics.cache_hits.labels(*labels)
        self.drafted = metrics.drafted.labels(*labels)
        self.accepted = metrics.accepted.labels(*labels)
        self.affinity_hits = metrics.affinity_hits.labels(*labels)
        self.first_token = metrics.first_token.labels(*labels)
        self.per_token = metrics.per_token.labels(*labels)
        self.queue_wait = metrics.queue_wait.labels(*labels)
        self.running = metrics.running.labels(*labels)
