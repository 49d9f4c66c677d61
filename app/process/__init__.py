"""`headrace serve` as a process: start-up, signals, the watchdog and the exit."""
