"""What jobs need beyond delivery: pools, delays, timeouts, output and deadlock detection."""
