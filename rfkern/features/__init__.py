"""What users call, built on the runtime."""
