"""The rows of the report: which metrics are compared, and their targets."""

from dataclasses import KW_ONLY, dataclass

from benchmarks.subjects import SCALING_COUNTS


@dataclass
class Row:
    """A metric, named "subject.metric", and the sum of `baselines` that it is divided by.

    A baseline is a metric or a constant. The targets apply to the ratio if there is a baseline.
    """

    name: str
    title: str
    metric: str
    baselines: str | float | tuple[str, ...] = ()
    _: KW_ONLY
    minimum: float | None = None
    maximum: float | None = None

    def __post_init__(self):
        if not isinstance(self.baselines, tuple):
            self.baselines = (self.baselines,)

    @property
    def subjects(self):
        metrics = [self.metric, *self.baselines]
        return [metric.partition(".")[0] for metric in metrics if isinstance(metric, str)]

    def format_markdown(self, medians):
        value = medians[self.metric]
        baseline = sum(medians[name] if isinstance(name, str) else name for name in self.baselines)
        compared, unit = (value / baseline, "x") if self.baselines else (value, "")
        target, is_met = "", True
        if self.minimum:
            target, is_met = f"at least {self.minimum}{unit}", round(compared, 2) >= self.minimum
        if self.maximum:
            target, is_met = f"at most {self.maximum}{unit}", round(compared, 2) <= self.maximum
        comparison = [_format_number(baseline), f"{compared:.2f}x"] if self.baselines else ["", ""]
        verdict = target if is_met else f"{target}, **missed**"
        return f"| {' | '.join([self.title, _format_number(value), *comparison, verdict])} |"


def _format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


_RATE, _LATENCY = "mqtt.per_second", "mqtt.p50_ms"
_PAIR_CPU = "pair.cpu_us_100"


def _build_jetstream_rows(name, title, metric, suffix="", **target):
    """Compare with JetStream with fsync, to which `target` applies, and without."""
    value = f"mqtt{suffix}.{metric}"
    with_fsync, without_fsync = (f"jetstream{mode}{suffix}.{metric}" for mode in ("_fsync", ""))
    return [
        Row(name, f"{title}, against JetStream with fsync", value, with_fsync, **target),
        Row(f"{name}-no-fsync", f"{title}, against JetStream without fsync", value, without_fsync),
    ]


def _build_count_rows(kind, title, processes):
    return [
        Row(
            kind,
            f"{title} per round trip, {in_flight} in flight: {process}",
            f"counts.{kind}_{process}_{in_flight}",
        )
        for in_flight in (64, 1)
        for process in ("total", *processes)
    ]


def _build_path_rows(subject, title):
    name = subject.replace("_", "-")
    return [
        Row(name, f"{title}: round trips/s, against the main path", f"{subject}.per_second", _RATE),
        Row(name, f"{title}: median ms, against the main path", f"{subject}.p50_ms", _LATENCY),
    ]


def _build_scaling_rows(name, function, title, metric, *, max_value=None, max_ratio=None):
    """Report the usual size, and ten times that against it. `title` has a field for the size."""
    usual, large = SCALING_COUNTS[function]
    usual_metric, large_metric = (f"{function}_{count}.{metric}" for count in (usual, large))
    baselines = usual_metric if max_ratio else ()
    return [
        Row(name, title.format(usual), usual_metric, maximum=max_value),
        Row(name, title.format(large), large_metric, baselines, maximum=max_ratio or max_value),
    ]


# fmt: off
GROUPS = {
    "speed": [
        *_build_jetstream_rows("rate", "Round trips/s", "per_second", minimum=5),
        *_build_jetstream_rows("latency", "Median ms", "p50_ms", maximum=1.8),
        Row("p99", "p99 ms, against the median", "mqtt.p99_ms", _LATENCY, maximum=4),
        *_build_jetstream_rows("64kb", "Round trips/s of 64 KB", "per_second", "_64kb", minimum=1),
        Row("attachment", "Seconds for 256 MiB on a direct link, against a hashed and synced copy",
            "file_direct.send_seconds", "file_direct.copy_seconds", maximum=2.2),
        Row("fan-out", "One sender to 10 nodes, 100 in flight: CPU µs, against one pair",
            "fan_out.cpu_us_100", _PAIR_CPU, maximum=1.5),
        Row("fan-out", "One sender to 10 nodes, 1,000 in flight: CPU µs, against one pair",
            "fan_out.cpu_us_1000", _PAIR_CPU, maximum=1.5),
        Row("open", "Open mode: round trips/s, against the main path",
            "open.per_second", _RATE, minimum=0.3),
        Row("open", "Open mode: median ms, against the main path", "open.p50_ms", _LATENCY),
    ],
    "counts": [
        *_build_count_rows("calls", "Python calls", ("caller", "source", "destination", "handler")),
        *_build_count_rows("statements", "SQL statements", ("source", "destination")),
        Row("fsyncs", "fsyncs per round trip, 1 in flight", "fsyncs.serial", maximum=4),
        Row("fsyncs", "fsyncs per round trip, 64 in flight", "fsyncs.concurrent", maximum=0.2),
    ],
    "scaling": [
        *_build_scaling_rows("small-files", "stall_from_small_files",
            "{} one-byte files, 20 ms fsyncs: longest stall in ms", "stall_ms", max_value=200),
        *_build_scaling_rows("waiting-asks", "waiting_asks",
            "{} waiting asks of 4 MiB: peak MB of a node", "peak_mb", max_value=150),
        *(Row("log", f"`log --limit {limit}`: peak MB of the node", f"store.log_{limit}_mb",
              maximum=150) for limit in (10_000, 100_000)),
        *_build_scaling_rows("collectors", "collectors",
            "{} collectors on one mailbox: CPU ms per message", "cpu_ms", max_ratio=1.5),
        *_build_scaling_rows("new-agent", "new_agent",
            "A new agent among {:,}: KiB that a node writes", "written_kib", max_ratio=1.5),
        *_build_scaling_rows("idle-handlers", "idle_handlers",
            "{} idle detached commands: MB with their node", "pss_mb", max_value=150),
        *(Row("store", f"A large store: `{operation}` ms, against 50 messages",
              f"store.large_{operation}", f"store.small_{operation}", maximum=1.2)
          for operation in ("send", "status", "inbox", "log")),
        Row("fan-in", "100 senders to one agent: CPU µs, against one pair",
            "fan_in.cpu_us_100", _PAIR_CPU, maximum=1.5),
    ],
    "peers": [
        Row("a2a-sdk", "Round trips/s, against a2a-sdk in memory",
            _RATE, "a2a_memory.per_second", minimum=8),
        Row("a2a-sdk", "Median ms, against a2a-sdk on SQLite",
            _LATENCY, "a2a_sqlite.p50_ms", maximum=0.5),
        Row("local", "One node: median ms, against JetStream with fsync",
            "local.p50_ms", "jetstream_fsync.p50_ms", maximum=1),
        *(Row("params", f"{size} params: MB/s, against paho alone", f"params.{size}",
              f"paho.{size}", minimum=0.5) for size in ("64KB", "4MB")),
        Row("attachment-mqtt", "256 MiB through a broker: MB/s, against paho alone",
            "file_mqtt.megabytes_per_second", "paho.file", minimum=0.5),
    ],
    "paths": [
        Row("delay", "20 ms each way: median ms, against one network round trip",
            "delayed.p50_ms", 40),
        Row("delay", "20 ms each way: round trips/s, against the limit for 64 in flight",
            "delayed.per_second", 1600),
        *_build_path_rows("direct", "Direct link"),
        Row("automatic", "Automatic direct path, broker 50 ms away: median ms, against `--listen`",
            "automatic.p50_ms", "direct.p50_ms", maximum=1.2),
        Row("automatic", "Automatic direct path: seconds from pairing until it is in use",
            "automatic.switch_seconds", maximum=5),
        *_build_path_rows("relay", "Relay"),
        *_build_path_rows("blocking", "Blocking SDK"),
        *_build_path_rows("socket", "Raw socket"),
        *_build_path_rows("command", "Command handler (`cat`)"),
        *_build_path_rows("odd_size", "7,300 bytes"),
    ],
    "front-ends": [
        Row("cli", "`conduit send` ms, against `python -c pass`",
            "start_up.send_ms", "start_up.python_ms", maximum=3.5),
        Row("cli", "`conduit send` ms with the node down, against `python -c pass`",
            "start_up.cold_ms", "start_up.python_ms", maximum=40),
        Row("mcp", "MCP `message_agent` ms, against an empty tool plus an SDK round trip",
            "mcp.conduit_ms", ("mcp.empty_ms", "mcp.sdk_ms"), maximum=1.5),
        *(Row("a2a", f"A2A to an agent on {location}: {title}, against a2a-sdk on SQLite",
              f"{subject}.{metric}", f"a2a_sqlite.{metric}", maximum=maximum)
          for location, subject in (("its node", "a2a_local"), ("another node", "a2a_mqtt"))
          for title, metric, maximum in (("median ms", "p50_ms", 1.5),
                                         ("round trips/s", "per_second", None))),
        *(Row("ui", f"Web page, {title}: ms with a large store, against an empty one",
              f"ui.large_{event}_ms", f"ui.empty_{event}_ms")
          for event, title in (("first_paint", "first paint"), ("data", "data drawn"),
                               ("message", "from a send to the screen"))),
    ],
    "team": [
        Row("pool", "1,000 jobs of 20 to 200 ms on 8 slots over 4 nodes: s, against the ideal",
            "pool.seconds", "pool.ideal_seconds", maximum=1.1),
        Row("pool-call", "A call to a pool: median ms, against a call to the same agent by name",
            "pool_call.pool_ms", "pool_call.direct_ms", maximum=1.5),
        Row("directory", "`conduit agents` ms: 1,000 agents, against 10",
            "directory.list_1000_ms", "directory.list_10_ms", maximum=3),
        Row("directory", "Frames per node, for a broadcast to 100 agents on each",
            "directory.frames_per_node", maximum=1),
        Row("room", "Frames per node, for a post to 100 members on 10 nodes",
            "directory.room_frames_per_node", maximum=1),
        Row("propagation", "A new agent is visible on another node: ms, against a round trip",
            "propagation.visible_ms", _LATENCY, maximum=2),
        Row("idle", "An idle node: MB", "idle.rss_mb", maximum=50),
        Row("idle", "An idle node: % of a core", "idle.cpu_percent", maximum=0.1),
    ],
}
# fmt: on
