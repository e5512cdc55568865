"""64 KiB on shaped rails, with every contender's shaper rested before each call.

That size fits the shaper's burst. Back to back, a contender with a slow barrier finds the burst
refilled, while a quick one is held to the line rate.
"""

from benchmarks import matrix, network

#: Long enough for 1 Gbit/s to refill twice what a call takes.
REST_SECONDS = 0.002


def main():
    results = {}
    for setting, (hosts, rails, loss, names) in network.SETTINGS.items():
        if rails[0]:
            cases = matrix.cases_of([64 * matrix.KIB], ["float32"], names)
            rested = [(*case, REST_SECONDS) for case in cases if case[0] != "barrier"]
            results[setting] = network.measure(hosts, rails, loss, rested)
    matrix.summary(results)
