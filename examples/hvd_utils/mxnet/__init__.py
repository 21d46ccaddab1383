"""The parts that are particular to MXNet."""
