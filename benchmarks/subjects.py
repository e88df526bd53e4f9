"""The subjects: workloads that each return named metrics, which the rows then compare."""

import inspect
import pkgutil


class Subject:
    """A call of `function`, given as "module:name" so that only its own imports are loaded.

    A subject with `repeat` runs once in each of the interleaved runs. The others measure counts,
    memory or medians of their own, and run only once.
    """

    def __init__(self, function, *, repeat=False, **arguments):
        self.repeat = repeat
        self._function = function
        self._arguments = arguments

    def run(self, options):
        """Return the metrics. The function gets those of `options` that it has parameters for."""
        function = pkgutil.resolve_name(f"benchmarks.{self._function}")
        names = inspect.signature(function).parameters.keys() & options.keys()
        return function(**{name: options[name] for name in names} | self._arguments)


SCALING_COUNTS = {
    "stall_from_small_files": (25, 256),
    "waiting_asks": (10, 100),
    "collectors": (50, 500),
    "new_agent": (500, 5000),
    "idle_handlers": (5, 50),
}
"""The usual size, and about ten times that, for each function of scaling.py."""

_JETSTREAM = "peers.nats_echo:measure_jetstream"
_A2A_SDK = "peers.a2a_echo:measure_a2a_sdk"
_LINK = "round_trips:measure_link"
_CPU = "round_trips:measure_cpu_per_message"

SUBJECTS = {
    "mqtt": Subject(_LINK, repeat=True, link="mqtt"),
    "jetstream_fsync": Subject(_JETSTREAM, repeat=True, fsync=True),
    "jetstream": Subject(_JETSTREAM, repeat=True, fsync=False),
    "mqtt_64kb": Subject(_LINK, repeat=True, link="mqtt", payload_bytes=64_000),
    "jetstream_fsync_64kb": Subject(_JETSTREAM, repeat=True, fsync=True, payload_bytes=64_000),
    "jetstream_64kb": Subject(_JETSTREAM, repeat=True, fsync=False, payload_bytes=64_000),
    "file_direct": Subject("bulk:measure_attachment", repeat=True, link="direct"),
    "pair": Subject(_CPU, repeat=True),
    "fan_out": Subject(_CPU, repeat=True, node_count=10, in_flight_counts=(100, 1000)),
    "open": Subject("round_trips:measure_open_mode", repeat=True),
    "counts": Subject("call_counts:count_calls"),
    "fsyncs": Subject("round_trips:count_fsyncs"),
    "fan_in": Subject(_CPU, sender_count=100),
    "a2a_memory": Subject(_A2A_SDK, store="memory"),
    "a2a_sqlite": Subject(_A2A_SDK, store="sqlite"),
    "local": Subject(_LINK, link="local"),
    "direct": Subject(_LINK, link="direct"),
    "automatic": Subject("round_trips:measure_automatic_direct_path"),
    "relay": Subject(_LINK, link="relay"),
    "delayed": Subject(_LINK, link="mqtt", delay_ms=20),
    "odd_size": Subject(_LINK, link="mqtt", payload_bytes=7_300),
    "blocking": Subject("round_trips:measure_blocking_sdk"),
    "socket": Subject("round_trips:measure_raw_socket"),
    "command": Subject("round_trips:measure_command_handler"),
    "mcp": Subject("front_ends:measure_mcp"),
    "a2a_local": Subject("front_ends:measure_a2a", link="local"),
    "a2a_mqtt": Subject("front_ends:measure_a2a", link="mqtt"),
    "ui": Subject("ui:measure_page"),
    "params": Subject("bulk:measure_large_params"),
    "file_mqtt": Subject("bulk:measure_attachment", link="mqtt"),
    "paho": Subject("bulk:measure_paho"),
    "start_up": Subject("commands:measure_start_up"),
    "store": Subject("commands:measure_large_store"),
    "directory": Subject("commands:measure_directory"),
    "propagation": Subject("commands:measure_card_propagation"),
    "pool": Subject("pools:measure_pool_utilization"),
    "pool_call": Subject("pools:measure_pool_call"),
    "idle": Subject("commands:measure_idle_node"),
    **{
        f"{name}_{count}": Subject(f"scaling:measure_{name}", count=count)
        for name, counts in SCALING_COUNTS.items()
        for count in counts
    },
}
