"""Recorded conversations: message logs and OpenTelemetry traces, as episode results."""
