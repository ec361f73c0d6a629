"""Returns and advantages, all from one recurrence."""
