"""Times softdot beside a ceiling and the other libraries that are installed."""
