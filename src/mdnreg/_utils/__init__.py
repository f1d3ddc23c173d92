"""Parameter checks, threads, progress, summaries and types, which every layer shares."""
