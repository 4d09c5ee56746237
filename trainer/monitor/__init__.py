"""What a run reports: metrics, logs and warnings."""
