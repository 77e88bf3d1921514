"""The plan of a stream: its sources and weights over time, and its changes at a resume."""
