"""One rank's share of a job: its engine, lanes and control channel."""
