"""What the demo, the benchmark driver, the rigs and the system tests share."""
