"""Where the core's events come from. A source that cannot get an answer sends none."""
