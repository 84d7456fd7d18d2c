"""The workload of a large process that has connections and starts other programs."""
from couple import couple_for
from support.workloads import Outcome
from trial import Trial

RESIDENT = 1 << 30


def spawn(way: str, connections: int, inherits: bool, trial: Trial) -> Outcome:
    """The figure is the median of the microseconds from a spawn until its child has been reaped."""
    with couple_for(trial) as couple:
        couple.client.do("grow", RESIDENT)
        couple.connect(connections)
        report = couple.while_echoing("spawn", way, inherits, trial.seconds)
    return Outcome(report["payload"], report["median_us"], {"p99_us": report["p99_us"]})
