"""What an admin does with running filters: report, change, reload."""
