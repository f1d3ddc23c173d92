"""Raw tables, whose columns may hold categories, dates and durations as well as numbers."""
